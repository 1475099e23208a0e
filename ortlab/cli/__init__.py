"""The `ortlab` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from ortlab.cli import commands
from ortlab.console import SafeStream, print_error
from ortlab.errors import OrtlabError

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130  # argparse exits with 2 on a usage error.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    # The redirection also covers the output of argparse and of user scripts.
    with redirect_stdout(SafeStream(sys.stdout)), redirect_stderr(SafeStream(sys.stderr)):
        options = _parse_arguments(list(sys.argv[1:] if arguments is None else arguments))
        try:
            return options.pop("command")(**options) or 0
        except OrtlabError as error:
            print_error(f"ortlab: {error}")
        except OSError as error:
            location = f": {error.filename}" if error.filename else ""
            print_error(f"ortlab: {error.strerror or error}{location}")
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
    return EXIT_FAILURE


def _parse_arguments(arguments: list[str]) -> dict[str, Any]:
    if "--" in arguments and arguments[0] in ("lab", "test"):
        index = arguments.index("--")
        return _parse_arguments(arguments[:index]) | {"extra_arguments": arguments[index + 1 :]}
    return vars(_create_parser().parse_args(arguments or ["--help"]))


def _parse_size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as batch=8, not {text!r}")
    return name, int(value)


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)


def _parse_trace_path(text: str) -> Path:
    if not text.lower().endswith(".json"):  # A typo must not overwrite the model.
        raise argparse.ArgumentTypeError(f"expected a .json path, not {text!r}")
    return Path(text)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ortlab", description="Custom ops for ONNX Runtime, from notebook to production."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(command: Callable[..., int | None]) -> Callable[..., object]:
        text = command.__doc__ or ""
        name = command.__name__.removeprefix("run_")
        subparser = subparsers.add_parser(name, help=text.split("\n")[0], description=text)
        subparser.set_defaults(command=command)
        return subparser.add_argument

    def add_model_options(add: Callable[..., object]) -> None:
        add("model", type=Path, metavar="MODEL")
        add("--ops", type=Path, action="append", default=[], help="a .py or .ipynb to run first")

    add = add_command(commands.run_lab)
    add("directory", type=Path, metavar="DIR", nargs="?", default=Path("ortlab-tutorial"))
    add("--copy-only", action="store_true", help="do not start JupyterLab")

    add = add_command(commands.run_view)
    add_model_options(add)
    add("-o", "--output", type=Path, required=True, help="an .html, .svg or .png to write")

    add = add_command(commands.run_profile)
    add_model_options(add)
    add("--inputs", type=Path, help="an .npz of the feeds, by name; else they are made up")
    add("--size", type=_parse_size, action="append", default=[], help="for made-up inputs: batch=8")
    add("--library", type=Path, action="append", default=[], help="a custom-op library to load")
    add("--runs", type=_parse_count, default=10, help="how many to time (default: 10)")
    add("--top", type=_parse_count, default=20, help="how many nodes to list (default: 20)")
    add("--trace", type=_parse_trace_path, help="a .json to write, for Perfetto")

    add = add_command(commands.run_build)
    add("source", type=Path, metavar="NOTEBOOK_OR_PY")
    add("-o", "--output", type=Path, required=True, help="the library, or the wheel's directory")
    add("--op", action="append", default=[], help="export this op, not all that are defined")
    add("--model", type=Path, action="append", default=[], help="export what this model needs")
    add("--target", help="linux-x86_64, linux-aarch64 or windows-x86_64 (default: this machine)")
    add("--package", help="write a wheel with this module name")
    add("--version", help="the wheel's version (default: 0.1.0)")
    add("--baseline", help="the oldest class of CPU to serve, as x86-64-v3")

    add = add_command(commands.run_test)
    add("paths", type=Path, metavar="PATH", nargs="+", help="notebooks, or folders of them")
    add("--lax", action="store_true", help="only run the cells; do not compare their outputs")
    return parser
