"""The `%%kernel` cell magic, and the hook that runs after each cell."""

import argparse
import shlex
from typing import Any, NoReturn

from ortlab import registry
from ortlab.api.op import Op
from ortlab.binding import recheck_signals
from ortlab.errors import OrtlabError

USAGE = (
    '%%kernel OP [--name NAME] [--lang c|c++|cuda] [--flags "..."] [--over b,d] [--setup F] '
    "[--tile m=64 n=256,128] [--reduce sum|OUTPUT=max] [--mutates INPUT]"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def _parse_tile(items: list[str]) -> dict[str, tuple[int, ...]]:
    """Each name precedes its candidate sizes: "m=64,32,n=256"."""
    tile: dict[str, tuple[int, ...]] = {}
    name = ""
    for item in _split_items(items):
        new_name, _, size = item.rpartition("=")
        if not (name := new_name or name) or not size.isdecimal():
            raise ValueError(f"--tile takes NAME=SIZE, not {item!r}")
        tile[name] = *tile.get(name, ()), int(size)
    return tile


def _parse_reduce(items: list[str]) -> str | dict[str, str] | None:
    items = _split_items(items)
    if len(items) == 1 and "=" not in items[0]:
        return items[0]
    if not all("=" in item for item in items):
        raise ValueError(f"--reduce takes one reduction, or OUTPUT=REDUCTION items, not {items}")
    return dict(item.split("=", 1) for item in items) or None


def _split_items(arguments: list[str]) -> list[str]:
    return " ".join(arguments).replace(",", " ").split()


def _parse_options(line: str) -> argparse.Namespace:
    parser = _Parser(prog="%%kernel", add_help=False)
    parser.add_argument("op")
    parser.add_argument("--name")
    parser.add_argument("--lang", default="c")
    parser.add_argument("--flags", default="")
    for option in ("--over", "--tile", "--reduce", "--mutates"):
        parser.add_argument(option, nargs="+", default=[])
    parser.add_argument("--setup")
    arguments = shlex.split(line)
    # Flags begin with a dash, so argparse takes them only after an equals sign.
    for index in reversed(range(len(arguments) - 1)):
        if arguments[index] == "--flags":
            arguments[index : index + 2] = [f"--flags={arguments[index + 1]}"]
    return parser.parse_args(arguments)


def _resolve_name(shell: Any, dotted_name: str) -> Any:
    first, *rest = dotted_name.split(".")
    value = shell.user_ns.get(first)
    for name in rest:
        value = getattr(value, name, None)
    if value is None:
        raise OrtlabError(f"`{dotted_name}` is not defined; run the cell that defines it first")
    return value


def install_magics(shell: Any) -> None:
    def compile_cell(line: str, cell: str) -> None:
        """Compile the cell as a C, C++ or CUDA kernel of an op, and make it current.

            %%kernel RmsNorm --name simd --lang c --flags="-funroll-loops" --over b,d
            KERNEL { ... }

        The body is called once per slice. In scope are the inputs, outputs, sizes and attributes by
        name, `ctx`, the element type `x_t` of each tensor `x`, and `T`. See `Op.native`.

        --name: the kernel name; by default the language.
        --lang: c, which is the default, c++ or cuda.
        --flags: for the compiler and the linker.
        --over: named dimensions to loop over too.
        --tile: dimensions to cut into blocks, as m=64 n=256; m=64,32 gives `tune` candidates.
        --reduce: sum, prod, min or max; or one for each output, as out0=sum out1=max.
        --mutates: `inplace` inputs that the body modifies.
        --setup: a Python function of constant inputs and attributes; its result is `state`.
        """
        try:
            options = _parse_options(line)
            tile, reduce = _parse_tile(options.tile), _parse_reduce(options.reduce)
        except (argparse.ArgumentError, ValueError) as error:  # Without argparse's frames.
            raise OrtlabError(f"{error}\nusage: {USAGE}") from None
        op = _resolve_name(shell, options.op)
        if not isinstance(op, Op):
            raise OrtlabError(f"`{options.op}` is not an op; define it with @ortlab.op")
        over = _split_items(options.over)
        setup = options.setup and _resolve_name(shell, options.setup)
        op.native(
            cell,
            options.name,
            options.lang,
            options.flags,
            over,
            setup,
            tile=tile,
            reduce=reduce,
            mutates=_split_items(options.mutates),
            first_line=2,
        )

    compile_cell._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
    shell.register_magic_function(compile_cell, "cell", "kernel")
    if _refresh_after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _refresh_after_cell)


def _refresh_after_cell(result: Any) -> None:
    recheck_signals()
    registry.refresh_captures(thorough=True)
