"""Static inference of an op's output shapes, generic over the representation of sizes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ortlab.binding import compute_output_shapes
from ortlab.errors import SignatureError
from ortlab.registry.definition import SignatureBinding
from ortlab.schema.dims import Dim
from ortlab.schema.signature import TensorParameter, expand_variadic

Shape = Sequence[Any]


class SizeAlgebra(Protocol):
    """The operations on one representation of sizes."""

    @property
    def operations(self) -> Mapping[str, Callable[[Any, Any], Any]]: ...

    def broadcast_shapes(self, shapes: Sequence[Shape]) -> Shape:
        """Raises `ValueError` if `shapes` are incompatible."""

    def may_be_equal(self, first: Any, second: Any) -> bool: ...

    def create_unknown_size(self) -> Any: ...


def infer_shapes(
    binding: SignatureBinding,
    shapes: Sequence[Shape | None],
    attributes: Mapping[str, Any],
    algebra: SizeAlgebra,
) -> list[Shape | None]:
    """Return a shape for each output parameter or, with a shape function, for each output.

    `shapes` has None for an absent input. The result has None for an unknown rank.
    """
    signature = binding.signature
    ports = zip(expand_variadic(signature.inputs, len(shapes)), shapes, strict=False)
    sizes: dict[str, Any] = signature.get_attribute_sizes(attributes)
    loop_shapes, core_dims = [], list[tuple[Dim, Any, str]]()
    for port, shape in ports:
        if shape is None or port.has_unknown_rank:
            continue
        message = f"`{port.name}` has shape {tuple(shape)}, which does not fit {port.type}"
        loop_rank = len(shape) - len(port.dims)
        if loop_rank < 0 or (loop_rank and not port.type.loops):
            raise SignatureError(message)
        loop_shapes.append(tuple(shape[:loop_rank]))
        core_dims += zip(port.dims, shape[loop_rank:], itertools.repeat(message))
    for dim, size, _ in sorted(core_dims, key=lambda core_dim: not isinstance(core_dim[1], int)):
        if dim.symbol:
            sizes.setdefault(dim.symbol, size)
    unbound = [name for name in signature.symbols if name not in sizes]
    sizes |= {name: algebra.create_unknown_size() for name in unbound}
    for dim, size, message in core_dims:
        if not algebra.may_be_equal(dim.evaluate(sizes, algebra.operations), size):
            raise SignatureError(message)
    try:
        loop_shape = algebra.broadcast_shapes(loop_shapes)
    except ValueError:
        raise SignatureError(f"the `...` of its inputs do not broadcast: {loop_shapes}") from None
    if shape_function := binding.descriptor.shape_function:
        input_shapes = [None if shape is None else tuple(shape) for shape in shapes]
        return compute_output_shapes(shape_function, signature, input_shapes, attributes)

    def infer_shape(port: TensorParameter) -> Shape:
        core_shape = [dim.evaluate(sizes, algebra.operations) for dim in port.dims]
        return [*loop_shape, *core_shape] if port.type.loops else core_shape

    return [None if port.has_unknown_rank else infer_shape(port) for port in signature.outputs]
