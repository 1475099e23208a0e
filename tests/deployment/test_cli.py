"""The command line."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np
import onnx
import pytest

from ortlab.cli import main
from tests.deployment import notebooks
from tests.deployment.support import parse_model, run_python
from tests.support import require_module

OPS = """
import ortlab
from ortlab import Float32

@ortlab.op(domain="cli")
def Twice(x: Float32[...]) -> Float32[...]:
    return 2 * x
"""
RUN = """
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./lib.so")
session = onnxruntime.InferenceSession("model.onnx", options)
print(session.run(None, {"x": np.ones((1, 1), np.float32), "at": np.array([0])})[0].item())
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = """g (float[batch, width] x, int64[1] at) => (y) {
        [doubling] a = cli.Twice(x)
        y = Gather<axis = 1>(a, at)
    }"""
    onnx.save(parse_model(text, "cli"), "model.onnx")
    (tmp_path / "ops.py").write_text(OPS)
    return tmp_path


def run_main(line):
    return main(line.split())


def run_subprocess(line):
    """Run the command in a new process, in which no other op is registered."""
    command = [sys.executable, "-m", "ortlab", *line.split()]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["", "lab", "view", "profile", "build", "test"])
def test_help_and_usage_errors(command, capsys):
    for extra, code in (("--help", 0), ("--no-such-thing", 2)):
        with pytest.raises(SystemExit) as exit_info:
            main([*command.split(), extra])
        assert exit_info.value.code == code
    assert capsys.readouterr().out.startswith(f"usage: ortlab {command}")


def test_no_command_prints_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert "Time a model" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--trace model.onnx", "--trace ops.py", "--top=-1", "--runs x"])
def test_invalid_option_exits_before_writing_files(directory, option):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(SystemExit, match="2"):
        run_main(f"profile model.onnx --ops ops.py {option}")
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("view absent.onnx -o page.html", "Cannot read 'absent.onnx'"),
        ("view ops.py -o page.html", "Cannot read 'ops.py'"),
        ("view model.onnx -o page.txt", "name it .html"),
        ("view model.onnx -o absent/page.html", "absent/page.html"),
        ("profile model.onnx --ops absent.py", "absent.py is not a .py or .ipynb file"),
        ("profile model.onnx --ops bad.py", "bad.py, line 2: ZeroDivisionError"),
        ("profile model.onnx --ops ops.py --inputs ops.py", "numpy.savez"),
        ("profile model.onnx --ops ops.py --inputs absent.npz", "absent.npz"),
        ("profile model.onnx --ops ops.py --inputs wrong.npz", "the feed 'at' is missing"),
        ("profile model.onnx --ops ops.py --inputs damaged.npz", "Cannot read damaged.npz"),
        ("profile model.onnx --ops ops.py --size bach=2", "there are: batch, width"),
        ("profile model.onnx --ops ops.py --size batch=99999999999", "give --inputs"),
        ("profile model.onnx --ops ops.py --runs 0", "runs must be"),
        ("profile model.onnx --library ops.py", "Cannot load the library"),
        ("build ops.py -o lib.so --op Twise", "does not define Twise"),
        ("build bad.ipynb -o lib.so", "not a Jupyter notebook"),
        ("lab ops.py --copy-only", "ops.py"),
        ("test .ipynb_checkpoints", "is not a notebook"),
        ("test ops.py", "is not a notebook"),
    ],
)
def test_user_errors_print_a_message_and_exit_with_1(directory, capsys, line, message):
    (directory / "bad.py").write_text("\n1 / 0")
    (directory / "bad.ipynb").write_text("[]")
    np.savez("wrong.npz", x=np.ones((1, 1), np.float32))
    np.savez_compressed("damaged.npz", x=np.arange(999))
    with open("damaged.npz", "r+b") as file:
        file.seek(55)  # The offset of the compressed stream.
        file.write(b"\xff" * 8)
    assert run_main(line) == 1
    assert message in capsys.readouterr().err


def test_missing_op_error_shows_a_stub_and_the_ops_option(capsys):
    onnx.save(parse_model("g (float[1] x) => (y) { y = cli.Absent(x) }", "cli"), "absent.onnx")
    assert run_main("profile absent.onnx") == 1
    message = capsys.readouterr().err
    assert "def Absent(" in message and "--ops" in message


def test_view_writes_html(directory):
    assert main(["view", "model.onnx", "-o", "page.html"]) == 0
    assert "data-ortlab-saved" in (directory / "page.html").read_text()


def test_profile_prints_nodes_and_writes_a_trace(directory, capsys):
    assert run_main("profile model.onnx --ops ops.py --size batch=3 --trace trace.json") == 0
    output = capsys.readouterr().out
    assert "x: float32[3, 224], at: int64[1]" in output
    assert any(line.split()[-2:] == ["Twice", "doubling"] for line in output.splitlines())
    assert json.loads((directory / "trace.json").read_text())
    np.savez("feeds.npz", x=np.ones((2, 5), np.float32), at=[4])
    assert run_main("profile model.onnx --ops ops.py --inputs feeds.npz --top 1") == 0
    output = capsys.readouterr().out
    assert "1 more" in output
    assert "Made-up" not in output


def test_build_from_a_script(directory):
    (directory / "elsewhere").mkdir()
    epilogue = (
        "import os\nos.chdir('elsewhere')\nif __name__ == '__main__':\n    raise SystemExit(3)"
    )
    (directory / "Saved.PY").write_text(OPS + epilogue, encoding="utf-8-sig", newline="\r\n")
    assert run_main("build Saved.PY -o lib.so --op cli::Twice") == 0
    assert (directory / "lib.so").exists()
    assert run_python(RUN) == "2.0\n"


def test_build_from_a_notebook(directory):
    (directory / "inner").mkdir()
    (directory / "inner" / "factor.h").write_text("#define FACTOR 3")
    cells = [OPS, '%%kernel Twice\n#include "factor.h"\nKERNEL { *out = FACTOR * x; }', "1 / 0"]
    notebooks.write_notebook(directory / "inner" / "ops.ipynb", *cells)
    result = run_subprocess("build inner/ops.ipynb -o lib.so")
    assert result.returncode == 1
    assert (
        result.stderr
        == "ortlab: inner/ops.ipynb, code cell 3: ZeroDivisionError: division by zero\n"
    )
    cells += ["%matplotlib inline\nortlab.show(Twice)"]
    notebooks.write_notebook(
        directory / "inner" / "ops.ipynb", *cells, tags={2: ["skip-execution"]}
    )
    result = run_subprocess("build inner/ops.ipynb -o lib.so --model model.onnx")
    assert result.stdout.startswith("lib.so, with"), result.stderr
    assert run_python(RUN) == "3.0\n"


def test_test_command_runs_nbval(directory, capfd, monkeypatch):
    require_module("nbval")
    # The other plugins of a developer's environment would dominate the run time.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "nbval.plugin")
    (directory / ".ipynb_checkpoints").mkdir()
    notebooks.write_notebook(directory / ".ipynb_checkpoints" / "old.ipynb", "1 / 0")
    notebooks.write_notebook(directory / "good.ipynb", "x = 1")
    assert main(["test", "."]) == 0
    notebooks.write_notebook(directory / "bad.ipynb", "assert 1 == 2")
    assert main(["test", "bad.ipynb", "--", "-q"]) == 1
    assert "1 failed" in capfd.readouterr().out


def test_lab_preserves_existing_files_and_starts_jupyterlab(directory):
    require_module("jupyterlab")
    assert main(["lab", "here", "--copy-only"]) == 0
    assert not list((directory / "here").rglob("*.py"))
    edited, deleted, *_ = sorted((directory / "here").glob("*.ipynb"))
    edited.write_text("my own work")
    deleted.unlink()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    line = f"lab here -- --no-browser --allow-root --ip=127.0.0.1 --port={port} --port-retries=0"
    settings = {
        f"JUPYTER_{suffix}_DIR": str(directory / suffix) for suffix in ("CONFIG", "RUNTIME")
    }
    server = subprocess.Popen(
        [sys.executable, "-m", "ortlab", *line.split()],
        env=os.environ | settings | {"JUPYTER_TOKEN": "word"},
    )
    try:
        listing = _fetch_json(f"http://127.0.0.1:{port}/api/contents?token=word", server)
        assert edited.name in next((directory / "RUNTIME").glob("jpserver-file-*.html")).read_text()
    finally:
        server.terminate()
        server.wait()
    assert deleted.name in [entry["name"] for entry in listing["content"]]
    assert edited.read_text() == "my own work"


def _fetch_json(url, server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None
        try:
            return json.load(opener.open(url))
        except OSError:
            time.sleep(0.1)
    raise TimeoutError


def test_wheel_includes_the_command_tutorial_and_export_sources(installed, directory):
    command = installed.with_name("ortlab")
    subprocess.run([command, "lab", "here", "--copy-only"], check=True)
    assert (directory / "here" / "07_shipping.ipynb").is_file()
    subprocess.run([command, "build", "ops.py", "-o", "lib.so"], check=True)
    assert run_python(RUN) == "2.0\n"
