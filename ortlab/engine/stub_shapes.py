"""Subscripts for a stub, from the shapes that a model's nodes have.

They state what the model states and no more, so that every correct body satisfies them.
"""

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from ortlab.errors import SignatureError
from ortlab.graph.names import NameGenerator
from ortlab.schema import dims, parse

# One input or output: its type by the index of each node that has it, or None if that is unknown.
Column = Mapping[int, onnx.TypeProto.Tensor | None]

_UNKNOWN_NAME = re.compile(
    r"[\W_]*|\?.*|-\d+|unk__.*|unk(nown)?_*\d*|none|null|nan|n/a|any|dyn(amic)?", re.IGNORECASE
)


class _UnknownSize:
    """Equal only to itself."""


_Size = int | str | _UnknownSize
_Axis = dict[int, _Size]  # One dimension of a column, by node index.


@dataclass(frozen=True)
class _Shape:
    axes: list[_Axis]
    loops: dict[int, list[_Size]]  # The leading dimensions beyond the lowest rank, by node index.

    @property
    def has_loop(self) -> bool:
        return any(self.loops.values())


def is_valid_name(text: str) -> bool:
    """Whether `text` can name an op, an attribute or a dimension in generated source."""
    is_identifier = text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
    return is_identifier and text not in parse.RESERVED


def is_unknown_dimension(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.dim_value <= 0 and bool(_UNKNOWN_NAME.fullmatch(dim.dim_param.strip()))


def infer_subscripts(
    inputs: Sequence[Column], outputs: Sequence[Column], node_count: int, reserved: Iterable[str]
) -> tuple[list[str], list[str]]:
    """The subscript of each input and output; empty for one of any shape."""
    input_shapes, output_shapes = list(map(_read_shape, inputs)), list(map(_read_shape, outputs))
    looping = [shape for shape in input_shapes if shape and shape.has_loop]
    loops = next((shape.loops for shape in looping if len(shape.loops) == node_count), {})

    def match_loop(shape: _Shape | None) -> _Shape | None:
        return None if shape and shape.has_loop and not _is_subset(shape.loops, loops) else shape

    input_shapes = list(map(match_loop, input_shapes))
    # An output's shape may depend on that of an input about which the model says nothing.
    is_complete = all(shape or not c for shape, c in zip(input_shapes, inputs, strict=True))
    output_shapes = [match_loop(shape) if is_complete else None for shape in output_shapes]

    symbols = _Symbols([shape for shape in input_shapes if shape], node_count, reserved)
    input_subscripts = [symbols.format_subscript(shape, is_output=False) for shape in input_shapes]
    output_subscripts = [symbols.format_subscript(shape, is_output=True) for shape in output_shapes]
    if len(symbols.bound) + len(symbols.unbound) > parse.MAX_SYMBOLS:
        return [""] * len(inputs), [""] * len(outputs)
    return input_subscripts, output_subscripts


def _read_shape(column: Column) -> _Shape | None:
    shapes: dict[int, list[_Size]] = {}
    for index, tensor in column.items():
        if tensor is None or not tensor.HasField("shape"):
            return None
        shapes[index] = [
            _UnknownSize() if is_unknown_dimension(dim) else dim.dim_param or dim.dim_value
            for dim in tensor.shape.dim
        ]
    if not shapes:
        return None
    rank = min(map(len, shapes.values()))
    return _Shape(
        [{index: shape[axis] for index, shape in shapes.items()} for axis in range(-rank, 0)],
        {index: shape[: len(shape) - rank] for index, shape in shapes.items()},
    )


def _is_subset(part: Mapping[int, object], whole: Mapping[int, object]) -> bool:
    return all(whole.get(index) == value for index, value in part.items())


def _get_common_size(axis: _Axis) -> _Size | None:
    sizes = set(axis.values())
    return sizes.pop() if len(sizes) == 1 else None


class _Symbols:
    def __init__(self, inputs: Sequence[_Shape], node_count: int, reserved: Iterable[str]) -> None:
        self.bound: dict[str, _Axis] = {}  # By a required input.
        self.unbound: dict[str, _Axis] = {}
        self._names = NameGenerator(reserved)
        self._unknown_positions = {
            position
            for shape in inputs
            for position, axis in enumerate(shape.axes, -len(shape.axes))
            if any(isinstance(size, _UnknownSize) for size in axis.values())
        }
        axes = [axis for shape in inputs for axis in shape.axes if len(axis) == node_count]

        def get_sort_key(axis: _Axis) -> tuple[bool, int]:
            """A size must be bound before its multiples and the expressions that use it."""
            size = axis[0]
            is_expression = isinstance(size, str) and not size.isidentifier()
            return is_expression, size if isinstance(size, int) else 0

        for axis in sorted(axes, key=get_sort_key):
            if not self._find_expression(axis):
                self.bound[self._make_name(axis)] = axis

    def format_subscript(self, shape: _Shape | None, *, is_output: bool) -> str:
        if shape is None:
            return ""
        items = ["..."] * shape.has_loop
        for position, axis in enumerate(shape.axes, -len(shape.axes)):
            expression = self._find_expression(axis)
            # An input's unknown size at this position may broadcast against the symbol.
            if is_output and position in self._unknown_positions and expression in self.bound:
                expression = None
            expression = expression or self._get_unbound_name(axis, "?" * is_output)
            items.append(expression if expression.isdigit() else f'"{expression}"')
        return f"[{', '.join(items) or '()'}]"

    def _get_unbound_name(self, axis: _Axis, prefix: str) -> str:
        for name, other in self.unbound.items():
            if other == axis and name.startswith("?") == bool(prefix):
                return name
        name = prefix + self._make_name(axis)
        self.unbound[name] = axis
        return name

    def _make_name(self, axis: _Axis) -> str:
        size = _get_common_size(axis)
        name = size if isinstance(size, str) and is_valid_name(size) else "n"
        return self._names.make_unique_name(name)

    def _find_expression(self, axis: _Axis) -> str | None:
        """`axis` as a constant or in terms of bound symbols."""
        for name, other in self.bound.items():
            if _is_subset(axis, other):
                return name
        size = _get_common_size(axis)
        if isinstance(size, int):
            return str(size)
        if isinstance(size, str):
            return self._parse_expression(size)
        for name, other in self.bound.items():
            ratios = {
                multiple / base if isinstance(multiple, int) and isinstance(base, int) else 0.5
                for multiple, base in ((axis[index], other[index]) for index in axis)
            }
            if len(ratios) == 1 and (ratio := ratios.pop()).is_integer():
                return f"{int(ratio)} * {name}"
        return None

    def _parse_expression(self, text: str) -> str | None:
        """Exporters write derived sizes as expressions, such as `2*n`."""
        try:
            dim = dims.parse_dim(text)
        except (SignatureError, RecursionError):
            return None
        is_bound = all(_get_common_size(self.bound.get(name, {})) == name for name in dim.names)
        return dim.text if is_bound and not dim.is_data_dependent else None
