"""An installed ortlab runs the first notebook outside the checkout."""

import os
import shutil
import sys

from tests.support import require_module
from tests.wheel import ROOT, copy_checkout, install, run_command


def run_first_notebook(python, directory):
    shutil.copy(ROOT / "notebooks/01_first_op.ipynb", directory)
    env = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    module_path = run_command(
        python, "-c", "import ortlab; print(ortlab.__file__)", cwd=directory, env=env
    )
    assert module_path.startswith(str(python.parents[1]))
    command = "-m pytest --nbval --nbval-current-env 01_first_op.ipynb"
    assert " passed" in run_command(python, *command.split(), cwd=directory, env=env)


def test_install_from_wheel(installed, tmp_path):
    run_first_notebook(installed, tmp_path)


def test_install_from_git(wheel, tmp_path):
    require_module("pip")
    source, wheel_directory = tmp_path / "source", tmp_path / "built"
    copy_checkout(source)
    (source / "extension/node_modules").unlink(missing_ok=True)
    author = ["-c", "user.name=ortlab", "-c", "user.email=ortlab@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run_command("git", *command, cwd=source)
    # Equivalent to `pip install git+file://...`, without installing the dependencies.
    run_command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        wheel_directory,
        f"git+{source.as_uri()}",
    )
    run_first_notebook(
        install(next(wheel_directory.glob("*.whl")), tmp_path / "environment"), tmp_path
    )
