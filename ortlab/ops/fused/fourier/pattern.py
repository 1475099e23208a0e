"""Matches a DFT or an STFT whose sizes and axis are constants."""

from collections.abc import Container

import onnx

from ortlab.errors import UnsupportedOperationError
from ortlab.graph import op_schemas
from ortlab.ops.fused.fourier.template import FourierTemplate, Framing
from ortlab.ops.fused.indexed.index_maps import INDEX_OPS
from ortlab.transforms.fusion.function_builder import FunctionBuilder, PatternMatch
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex

_COPYING_OPS = (*INDEX_OPS, "Cast", "Gather", "Identity", "Neg")


def match_pattern(
    graph: SymbolicShapeIndex, index: int, claimed: Container[int]
) -> PatternMatch | None:
    node = graph.nodes[index]
    if not op_schemas.is_standard(node, "DFT", "STFT"):
        return None
    x, attributes, names = node.input[0], op_schemas.get_attributes(node), [*node.input, *[""] * 3]
    shape, is_stft = graph.get_extents(x) or (), node.op_type == "STFT"
    part_count = 1 if is_stft and len(shape) == 2 else shape[-1] if shape else None
    is_float = graph.get_element_code(x) == onnx.TensorProto.FLOAT
    if not is_float or not isinstance(part_count, int) or part_count not in (1, 2):
        raise UnsupportedOperationError("a Fourier transform of another or an unknown type")
    if _is_divisor(graph, node.output[0]):
        raise UnsupportedOperationError("a Fourier transform whose phase is computed")
    builder, is_inverse = FunctionBuilder(graph), bool(attributes.get("inverse"))
    is_onesided = bool(attributes.get("onesided", is_stft))
    builder.add_input("x", x)
    if is_stft:
        size, window = _get_integer(graph, names[3]), names[2]
        if window:
            builder.add_input("window", window)
            (window_size,) = graph.get_extents(window) or [None]
            size = window_size if size is None and isinstance(window_size, int) else size
        axis, step = 1, _get_integer(graph, names[1]) or 0
        is_valid = len(shape) in (2, 3) and size is not None and step > 0
        framing = Framing(step, bool(window))
    else:
        default_axis = attributes.get("axis", 1 if graph.opsets[""] < 20 else -2)
        size, framing = _get_integer(graph, names[1]), None
        axis = (_get_integer(graph, names[2]) or 0) if names[2] else default_axis
        axis += len(shape) * (axis < 0)
        is_valid = 0 <= axis < len(shape) - 1
    if (
        not is_valid
        or (size is not None and size < 1)
        or (is_onesided and part_count != 1 + is_inverse)
    ):
        raise UnsupportedOperationError("a Fourier transform with invalid or unknown sizes")
    builder.copy_node(index)
    template = FourierTemplate(len(shape), axis, part_count, size, is_onesided, is_inverse, framing)
    return builder.finish(template, node.output)


def _is_divisor(graph: SymbolicShapeIndex, name: str) -> bool:
    """Whether a node divides by elements of `name`, as in `atan(imaginary / real)`.

    Where the exact result is 0, ONNX Runtime gives rounding noise and an FFT often gives 0. The
    phase would then change by pi, or become NaN.
    """
    names = {name}
    for node in graph.nodes[graph.producer[name] + 1 :]:
        if node.op_type in ("Div", "Reciprocal") and not names.isdisjoint(node.input[-1:]):
            return True
        if node.op_type in _COPYING_OPS and not names.isdisjoint(node.input):
            names.update(node.output)
    return False


def _get_integer(graph: SymbolicShapeIndex, name: str) -> int | None:
    """Return None if the input is absent."""
    if not name:
        return None
    if (constant := graph.get_small_constant(name, 1)) is None or not constant.size:
        raise UnsupportedOperationError("a Fourier transform with a computed size or axis")
    return int(constant.item())
