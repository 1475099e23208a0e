"""Decompositions for operators that a file may not call, and that PyTorch's own do not translate.

Each takes the arguments of its overload. One that returns `NotImplemented` keeps the call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

aten = torch.ops.aten


def _copy_tensor(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The exporter's translation does not broadcast."""
    return source.to(x.dtype).expand(x.shape).clone()


def _squeeze_dimensions(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    """ONNX's Squeeze rejects a dimension of another size than 1, which PyTorch keeps."""
    axes = {axis % max(x.ndim, 1) for axis in ([dim] if isinstance(dim, int) else dim)}
    sizes = enumerate(x.shape)
    return x.view(
        [size for axis, size in sizes if not (axis in axes and guard_or_false(size == 1))]
    )


def _scatter_to_view(x: Tensor, source: Tensor, create_view: Callable[[Tensor], Tensor]) -> Tensor:
    indices = create_view(torch.arange(x.numel(), device=x.device).view(x.shape)).reshape(-1)
    return x.reshape(-1).scatter(0, indices, source.reshape(-1).to(x.dtype)).view(x.shape)


def _scatter_diagonal(x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _scatter_to_view(x, source, lambda indices: indices.diagonal(*args, **kwargs))


def _scatter_strided(x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not x.is_contiguous() or x.storage_offset():  # The strides address the storage.
        return NotImplemented
    return _scatter_to_view(x, source, lambda indices: indices.as_strided(*args, **kwargs))


def _resize_tensor(x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Any:
    """New elements, which PyTorch leaves uninitialized, are zero."""
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    element_count = torch.Size(size).numel()
    padded = torch.cat([x.reshape(-1), x.new_zeros(element_count)])
    return padded[:element_count].view(size)


def _count_preceding_offsets(offsets: Tensor, length: int) -> Tensor:
    """For each position below `length`, the number of `offsets` that do not exceed it."""
    marks = offsets.new_zeros(*offsets.shape[:-1], length + 1)
    return marks.scatter_add(-1, offsets.long(), torch.ones_like(offsets)).cumsum(-1)[..., :-1]


def _repeat_indices(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:  # The exporter translates that.
        return NotImplemented
    return _count_preceding_offsets(repeats.cumsum(0), output_size).to(repeats.dtype)


def _reduce_segments(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Any:
    if offsets is None:
        if lengths is None:
            return NotImplemented
        offsets = torch.cat([lengths.new_zeros(*lengths.shape[:-1], 1), lengths.cumsum(-1)], -1)
    axis, segment_count = offsets.ndim - 1, offsets.shape[-1] - 1
    # Segments 0 and `segment_count + 1` collect the elements outside the offsets.
    segments = _count_preceding_offsets(offsets, data.shape[axis])
    trailing_axes = (..., *[None] * (data.ndim - offsets.ndim))
    identity = {"max": -torch.inf, "min": torch.inf, "prod": 1}.get(reduce, 0)
    shape = (*data.shape[:axis], segment_count + 2, *data.shape[axis + 1 :])
    result = data.new_full(shape, identity if initial is None else initial)
    mode = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    result = result.scatter_reduce(axis, segments[trailing_axes].expand(data.shape), data, mode)
    result = result.narrow(axis, 1, segment_count)
    if reduce != "mean":
        return result
    counts = (offsets[..., 1:] - offsets[..., :-1])[trailing_axes]
    return result / (counts if initial is None else counts.clamp(min=1))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.as_strided_scatter.default: _scatter_strided,
    aten.copy.default: _copy_tensor,
    aten.diagonal_scatter.default: _scatter_diagonal,
    aten.repeat_interleave.Tensor: _repeat_indices,
    aten.resize.default: _resize_tensor,
    aten.segment_reduce.default: _reduce_segments,
    aten.squeeze.dim: _squeeze_dimensions,
    aten.squeeze.dims: _squeeze_dimensions,
}
