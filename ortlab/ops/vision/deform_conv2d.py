"""Deformable convolution."""

import numpy as np

import ortlab
from ortlab import Float32
from ortlab.ops.vision.deformable_convolution import compute_reference, convolve_images, pack_weight


@ortlab.op(domain="ortlab.ops")
def DeformConv2d(
    x: Float32["batch", "c", "h", "w"],
    offset: Float32["batch", "2 * deform_groups * kh * kw", "oh", "ow"],
    weight: Float32["m", "group_channels", "kh", "kw"],
    bias: Float32["m"] | None = None,
    *,
    stride: list[int] = (1, 1),
    padding: list[int] = (0, 0),
    dilation: list[int] = (1, 1),
    groups: int = 1,
    deform_groups: int = 1,
) -> Float32["batch", "m", "oh", "ow"]:
    """A convolution whose taps are each displaced by a `(y, x)` pair of `offset`."""
    geometry = stride, padding, dilation, groups, deform_groups
    return compute_reference(x, offset, None, weight, bias, geometry)


@DeformConv2d.kernel(setup=pack_weight)
def tiles(
    x, offset, weight, bias, out, *, stride, padding, dilation, groups, deform_groups, state, ctx
):
    geometry = stride, padding, dilation, groups, deform_groups
    mask = np.ones((len(x), 1, out.shape[2], out.shape[3]), np.float32)
    convolve_images(x, offset, mask, weight, bias, out, state, geometry, ctx)
