"""Runs a user's script or notebook in this process, to register the ops that it defines."""

import contextlib
import json
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from ortlab.errors import OrtlabError
from ortlab.magics import install_magics

# The tags that nbclient and nbval honor.
_SKIP_TAGS = {"skip-execution", "nbval-skip"}
_EXPECTED_FAILURE_TAGS = {"raises-exception", "nbval-raises-exception"}


def run_script(path: Path) -> None:
    runner = {".py": _run_python, ".ipynb": _run_notebook}.get(path.suffix.lower())
    if not runner or not path.is_file():
        suffix = "" if path.exists() else " that exists"
        raise OrtlabError(f"{path} is not a .py or .ipynb file{suffix}.")
    sys.path.insert(0, str(path.parent.absolute()))
    runner(path)


def get_working_directory(path: Path) -> Path:
    """The directory in which `path` runs, and later builds of its C kernels find headers."""
    return path.parent if path.suffix.lower() == ".ipynb" else Path()


def _run_python(path: Path) -> None:
    try:
        with contextlib.chdir(get_working_directory(path)):  # Undoes any chdir by the script.
            runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise OrtlabError(f"{path}{''.join(lines[-1:])}: {_format_error(error)}") from None


def _run_notebook(path: Path) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output
    from traitlets.config import Config

    cells = list(_read_code_cells(path))
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    # For %matplotlib: there is no event loop to join.
    shell.enable_gui = lambda gui=None: None  # type: ignore[method-assign]
    install_magics(shell)
    with contextlib.chdir(get_working_directory(path)):
        for number, source, tags in cells:
            if tags & _SKIP_TAGS:
                continue
            with capture_output():
                result = shell.run_cell(source, store_history=True)
            error = result.error_before_exec or result.error_in_exec
            if isinstance(error, KeyboardInterrupt):
                raise error
            if error and not tags & _EXPECTED_FAILURE_TAGS:
                raise OrtlabError(f"{path}, code cell {number}: {_format_error(error)}")


def _read_code_cells(path: Path) -> Iterator[tuple[int, str, set[str]]]:
    try:
        cells = json.loads(path.read_bytes())["cells"]
        cells = [cell for cell in cells if cell["cell_type"] == "code"]
        for number, cell in enumerate(cells, 1):
            yield number, "".join(cell["source"]), set(cell.get("metadata", {}).get("tags", ()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OrtlabError(f"{path} is not a Jupyter notebook: {_format_error(error)}") from None


def _format_error(error: BaseException) -> str:
    if isinstance(error, OrtlabError):
        return str(error)
    return "".join(traceback.format_exception_only(error)).strip()
