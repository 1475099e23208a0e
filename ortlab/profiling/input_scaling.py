"""Resizing an op's example inputs for benchmarks and tuning."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ortlab.engine.single_op import OpInvocation
from ortlab.errors import SignatureError
from ortlab.schema.signature import TensorParameter, expand_variadic

Sizes = Sequence[int] | Mapping[str, Sequence[int]] | None
Shape = tuple[int, ...]


def scale_inputs(case: OpInvocation, sizes: Sizes) -> list[OpInvocation]:
    """Return a case per element count of the largest input, or per combination of named sizes."""
    if sizes is None:
        return [case]
    size_lists = list(sizes.values()) if isinstance(sizes, Mapping) else [sizes]
    if not all(map(np.iterable, size_lists)):
        raise SignatureError(f'`sizes` takes lists, as [1000] or {{"n": [64]}}, not {sizes!r}')
    values = list(itertools.chain(*size_lists))
    if not values or not all(isinstance(size, int | np.integer) and size > 0 for size in values):
        raise SignatureError(f"`sizes` must hold positive ints, not {sizes!r}")
    if isinstance(sizes, Mapping):
        combinations = itertools.product(*size_lists)
        return [_scale_symbols(case, dict(zip(sizes, row, strict=True))) for row in combinations]
    return [_scale_loop(case, element_count) for element_count in sizes]


def _get_input_shapes(case: OpInvocation) -> list[tuple[TensorParameter, Shape]]:
    parameters = expand_variadic(case.definition.signature.inputs, len(case.inputs))
    pairs = zip(parameters, case.inputs, strict=False)
    return [(parameter, array.shape) for parameter, array in pairs if array is not None]


def _resize_inputs(case: OpInvocation, shapes: list[Shape]) -> OpInvocation:
    """Resize the present inputs to `shapes`. Values repeat along each axis that grows."""
    remaining_shapes, inputs = iter(shapes), []
    for array in case.inputs:
        if array is not None:
            if not array.size:
                raise SignatureError("an empty input cannot be scaled")
            shape = next(remaining_shapes)
            array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
            for axis, size in enumerate(shape):
                if size != array.shape[axis]:
                    array = array.take(np.arange(size), axis, mode="wrap")
        inputs.append(array)
    return replace(case, inputs=inputs)


def _get_loop_shape(parameter: TensorParameter, shape: Shape) -> Shape:
    return shape[: len(shape) - len(parameter.dims)] if parameter.type.loops else ()


def _scale_loop(case: OpInvocation, element_count: int) -> OpInvocation:
    """Resize `...` so that the largest input has about `element_count` elements."""
    shapes = _get_input_shapes(case)
    if not (looped := [(parameter, shape) for parameter, shape in shapes if parameter.type.loops]):
        hint = "call it once for each size"
        if names := [dim.symbol for parameter, _ in shapes for dim in parameter.dims if dim.symbol]:
            hint = f'name the size to vary, as in sizes={{"{names[0]}": [64, 512]}}'
        raise SignatureError(f"the op has no `...` to scale; {hint}")
    old_loop = np.broadcast_shapes(*itertools.starmap(_get_loop_shape, looped)) or (1,)
    parameter, largest = max(looped, key=lambda pair: math.prod(pair[1]))
    slice_size = math.prod(largest[len(_get_loop_shape(parameter, largest)) :])
    slice_count = max(1, round(element_count / max(1, slice_size)))
    new_loop: list[int] = []
    for size in reversed(old_loop[1:]):  # Inner axes keep their size while it fits.
        new_loop.insert(0, min(size, slice_count))
        slice_count = max(1, round(slice_count / max(1, new_loop[0])))
    new_loop.insert(0, slice_count)

    def scale_shape(parameter: TensorParameter, shape: Shape) -> Shape:
        rank = len(_get_loop_shape(parameter, shape))
        if shape is largest:
            return (*new_loop, *shape[rank:])
        start = len(old_loop) - rank
        axes = zip(shape[:rank], old_loop[start:], new_loop[start:], strict=True)
        return (*(new if size == old else 1 for size, old, new in axes), *shape[rank:])

    return _resize_inputs(case, list(itertools.starmap(scale_shape, shapes)))


def _scale_symbols(case: OpInvocation, requested: dict[str, int]) -> OpInvocation:
    shapes = _get_input_shapes(case)
    sizes = {
        dim.symbol: size
        for parameter, shape in shapes
        for dim, size in zip(parameter.dims[::-1], shape[::-1], strict=False)
        if dim.symbol
    }
    if unknown := requested.keys() - sizes.keys():
        available = ", ".join(sizes) or "none"
        raise SignatureError(f"no input has the size {min(unknown)!r}; there are: {available}")
    signature = case.definition.signature
    attribute_sizes = signature.get_attribute_sizes(signature.with_defaults(case.attributes))
    sizes = attribute_sizes | sizes | requested

    def scale_shape(parameter: TensorParameter, shape: Shape) -> Shape:
        core_shape = tuple(dim.evaluate(sizes) for dim in parameter.dims)
        loop_shape = _get_loop_shape(parameter, shape)
        return shape if parameter.has_unknown_rank else loop_shape + core_shape

    return _resize_inputs(case, list(itertools.starmap(scale_shape, shapes)))
