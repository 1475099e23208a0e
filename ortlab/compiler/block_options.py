"""Parses and validates a kernel's `tile=`, `reduce=` and `mutates=` options."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ortlab.errors import SignatureError
from ortlab.schema.signature import Signature, TensorParameter

REDUCTIONS = ("sum", "prod", "min", "max")
MAX_TILE_SIZE = 2**40

TileOption = Mapping[str, int | Sequence[int]] | None
ReduceOption = str | Mapping[str, str] | None
TileSizes = tuple[tuple[str, int], ...]  # Pairs of a dimension and its block size.


@dataclass(frozen=True)
class BlockOptions:
    tile: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # The candidate sizes.
    reduce: Mapping[str, str] = field(default_factory=dict)  # By output name.
    mutates: Mapping[str, str] = field(default_factory=dict)  # The output of each such input.

    def __bool__(self) -> bool:
        return bool(self.tile or self.reduce or self.mutates)

    @property
    def tile_candidates(self) -> list[TileSizes]:
        """Each combination of candidate sizes. The first is the default."""
        combinations = itertools.product(*self.tile.values())
        return [tuple(zip(self.tile, sizes, strict=True)) for sizes in combinations]


def count_split_axes(port: TensorParameter, name: str, over: Sequence[str]) -> int:
    """The number of times that `name` is a dimension of `port`, or a factor that `over` splits."""
    factors = (dim.split_factors(over)[0] or [dim.symbol or ""] for dim in port.dims)
    return sum(names.count(name) for names in factors)


def has_dimension(port: TensorParameter, name: str) -> bool:
    return any(dim.symbol == name for dim in port.dims)


def parse_block_options(
    signature: Signature,
    over: Sequence[str],
    tile: TileOption = None,
    reduce: ReduceOption = None,
    mutates: str | Iterable[str] = (),
) -> BlockOptions:
    if not isinstance(tile, Mapping | None):
        raise SignatureError(f'`tile=` takes a dict such as {{"m": 64}}, not {tile!r}')
    tile_sizes = {name: _parse_tile_sizes(name, sizes) for name, sizes in (tile or {}).items()}
    for name in tile_sizes:
        _check_tiled_dimension(signature, over, name)
    mutated_names = [mutates] if isinstance(mutates, str) else mutates
    return BlockOptions(
        tile_sizes,
        _parse_reductions(signature, [*over, *tile_sizes], reduce),
        {name: _find_mutated_output(signature, name) for name in mutated_names},
    )


def _parse_tile_sizes(name: str, sizes: int | Sequence[int]) -> tuple[int, ...]:
    candidates = list(sizes) if isinstance(sizes, tuple | list | range) else [sizes]
    integers = [int(s) for s in candidates if s is not True and isinstance(s, numbers.Integral)]
    if not integers or integers != candidates or not all(0 < s <= MAX_TILE_SIZE for s in integers):
        expected = f"an int from 1 to {MAX_TILE_SIZE}, or a tuple of them"
        raise SignatureError(f'`tile=` has {sizes!r} for "{name}"; it takes {expected}')
    return tuple(dict.fromkeys(integers))


def _check_tiled_dimension(signature: Signature, over: Sequence[str], name: str) -> None:
    attributes = {attribute.name for attribute in signature.attributes}
    required = [port for port in signature.inputs if port.is_required]
    allowed = [
        symbol
        for symbol in signature.symbols
        if symbol in attributes or any(has_dimension(port, symbol) for port in required)
    ]
    if name not in allowed:
        names = ", ".join(f'"{symbol}"' for symbol in allowed) or "none, as the op names none"
        raise SignatureError(f'`tile=` has "{name}"; the dimensions that it takes are: {names}')
    if name in over:
        raise SignatureError(f'"{name}" is in both `over=` and `tile=`; remove one')
    ports = signature.inputs + signature.outputs
    if f"{name}_start" in {*signature.symbols, *attributes, *(port.name for port in ports)}:
        raise SignatureError(f'`tile=` has "{name}", so the op cannot use the name `{name}_start`')
    for port in ports:
        if [dim.symbol for dim in port.dims if name in dim.names] not in ([], [name]):
            raise SignatureError(
                f'`tile=` has "{name}", so no tensor may have it twice or inside an expression; '
                f"`{port.name}` is {port.type}"
            )


def _parse_reductions(
    signature: Signature, split_names: Sequence[str], reduce: ReduceOption
) -> dict[str, str]:
    if reduce is None or reduce == {}:
        return {}
    aliases = {index for _, index in signature.alias}
    outputs = {p.name: p for index, p in enumerate(signature.outputs) if index not in aliases}
    incomplete = [
        name
        for name, port in outputs.items()
        if not {symbol for dim in port.dims for symbol in dim.names}.issuperset(split_names)
    ]
    if not incomplete:
        raise SignatureError("`reduce=` needs an output that lacks a `tile=` or `over=` dimension")
    reductions = dict(reduce) if isinstance(reduce, Mapping) else dict.fromkeys(incomplete, reduce)
    for name, reduction in reductions.items():
        if name not in incomplete:
            names = ", ".join(f"`{output}`" for output in incomplete)
            raise SignatureError(f"`reduce=` has `{name}`; the outputs that it takes are: {names}")
        if reduction not in REDUCTIONS:
            raise SignatureError(f"`reduce=` takes {', '.join(REDUCTIONS)}, not {reduction!r}")
    return reductions


def _find_mutated_output(signature: Signature, name: str) -> str:
    pairs = [(signature.inputs[i], signature.outputs[o]) for i, o in signature.inplace]
    pairs = [pair for pair in pairs if pair[0].name == name]
    if len(pairs) != 1:
        raise SignatureError(f'`mutates=` has "{name}", so the op needs inplace="{name}"')
    ((source, output),) = pairs
    if any(p.variadic or p.type.optional or p.has_dynamic_shape for p in (source, output)):
        raise SignatureError(
            f'`mutates=` has "{name}", so neither it nor `{output.name}` may be optional or '
            "variadic, or have a `?` size or an unknown rank"
        )
    layouts = [(p.dims, p.type.loops, p.type.variable, p.type.elements) for p in (source, output)]
    if layouts[0] != layouts[1]:
        raise SignatureError(
            f'`mutates=` has "{name}", so it and `{output.name}` must have equal shape and type; '
            f"they are {source.type} and {output.type}"
        )
    return output.name
