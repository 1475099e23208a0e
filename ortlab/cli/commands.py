"""The subcommands: `run_NAME` implements NAME, and its docstring is the `--help` text."""

import contextlib
import importlib.util
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ortlab import registry
from ortlab.api.export import export
from ortlab.api.session import Session, missing
from ortlab.cli.feeds import generate_feeds, read_feeds
from ortlab.cli.scripts import get_working_directory, run_script
from ortlab.console import print_output
from ortlab.engine import Runner
from ortlab.errors import ModelError, OrtlabError

_PACKAGE = Path(__file__).parents[1]


def run_lab(directory: Path, copy_only: bool, extra_arguments: Sequence[str] = ()) -> None:
    """Put the tutorial in DIR, and open its first notebook in JupyterLab.

    Files that exist are left as they are. Arguments after -- go to JupyterLab.
    """
    if not copy_only:
        _require_module("jupyterlab")
    # A wheel has the notebooks inside the package, and a checkout beside it.
    tutorial = next(filter(Path.is_dir, [_PACKAGE / "tutorial", _PACKAGE.parent / "notebooks"]))
    files, copied_count = list(_find_notebooks(tutorial)), 0
    for file in files:
        target = directory / file.relative_to(tutorial)
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), target.open("xb") as copy:
            copied_count += bool(copy.write(file.read_bytes()))
    summary = f"{copied_count} files added, {len(files) - copied_count} left alone"
    print_output(f"The tutorial is in {directory}: {summary}.")
    if not copy_only:
        first_notebook = str(directory.absolute() / files[0].relative_to(tutorial))
        command = [sys.executable, "-P", "-m", "jupyterlab", first_notebook, *extra_arguments]
        os.execv(sys.executable, command)


def run_view(model: Path, ops: list[Path], output: Path) -> None:
    """Write a model's graph as a page that works offline."""
    from ortlab.widgets.graph import GraphView

    for script in ops:
        run_script(script)
    GraphView(model).save(output)
    print_output(f"Wrote {output}.")


def run_profile(
    model: Path,
    ops: list[Path],
    inputs: Path | None,
    size: list[tuple[str, int]],
    library: list[Path],
    runs: int,
    top: int,
    trace: Path | None,
) -> None:
    """Time a model, node by node, and rank where time could be saved."""
    from ortlab.cli.profile_report import print_profile

    if inputs and size:
        raise OrtlabError("--size applies to generated inputs, so it conflicts with --inputs.")
    for script in ops:
        run_script(script)
    try:
        session = Session(model, libraries=library)
    except ModelError as error:
        if ops or library or not missing(model):
            raise
        raise ModelError(f"{error}\nGive its ops with --ops or --library.") from None
    feeds = read_feeds(inputs) if inputs else generate_feeds(session, dict(size))
    if not inputs:
        summary = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in feeds.items())
        print_output(f"Made-up inputs (see --inputs and --size): {summary or 'none'}")
    with contextlib.chdir(get_working_directory(ops[-1]) if ops else "."):
        profile = session.profile(feeds, runs)
    print_profile(profile, top)
    if trace:
        profile.save(trace)
        print_output(f"\nWrote {trace}.")


def run_build(
    source: Path, output: Path, op: list[str], model: list[Path], **options: str | None
) -> None:
    """Run a notebook or a script, and export its ops as a library."""
    run_script(source)
    definitions = registry.get_definitions()
    latest = [d for d in definitions if d is registry.find_definition(d.domain, d.name)]
    if not latest:
        raise OrtlabError(f"{source} defines no op.")
    if unknown := sorted(set(op) - {name for d in latest for name in (d.name, str(d))}):
        defined = ", ".join(map(str, latest))
        raise OrtlabError(f"{source} does not define {', '.join(unknown)}; it has {defined}.")
    selected = [d for d in latest if d.name in op or str(d) in op] if op or model else latest
    sources, output = [*selected, *map(Runner, model)], output.absolute()
    with contextlib.chdir(get_working_directory(source)):
        print_output(export(sources, output, **options))


def run_test(paths: list[Path], lax: bool, extra_arguments: Sequence[str] = ()) -> int:
    """Run notebooks as tests, under nbval.

    Each cell must run, and give the output that is stored. Arguments after -- go to pytest.
    """
    _require_module("nbval")
    notebooks = []
    for path in paths:
        matches = list(_find_notebooks(path)) if path.is_dir() else [path]
        if not matches or not matches[0].is_file() or matches[0].suffix != ".ipynb":
            raise OrtlabError(f"{path} is not a notebook, or a directory that contains one.")
        notebooks += [str(notebook.absolute()) for notebook in matches]
    options = ["--nbval-lax" if lax else "--nbval", "--nbval-current-env", "-p", "no:cacheprovider"]
    command = [sys.executable, "-P", "-m", "pytest", *options, *extra_arguments, *notebooks]
    return 1 if subprocess.run(command).returncode else 0


def _find_notebooks(directory: Path) -> Iterator[Path]:
    for file in sorted(directory.rglob("*.ipynb")):
        parts = file.relative_to(directory).parts
        if file.is_file() and not any(part.startswith(".") for part in parts):
            yield file


def _require_module(module: str) -> None:
    if not importlib.util.find_spec(module):
        # This interpreter already has ortlab, so its pip installs only the extra's dependencies.
        command = shlex.join([sys.executable, "-m", "pip", "install", "ortlab[lab]"])
        raise OrtlabError(f"this needs {module}; run `{command}`.")
