"""The multi-scale deformable attention of Deformable DETR."""

import numpy as np

import ortlab
from ortlab import Float, Int64
from ortlab.ops.vision.sampling import sample_bilinear


def check_level(height, width, start, key_count):
    if not (0 < height <= key_count and 0 < width <= key_count):
        raise ValueError("a size in `spatial_shapes` is not from 1 to the length of `value`")
    if not 0 <= start <= key_count - height * width:
        raise ValueError("a level of `spatial_shapes` and `level_starts` lies outside `value`")


@ortlab.op(domain="ortlab.ops")
def DeformableAttention(
    value: Float["batch", "keys", "heads", "d"],
    spatial_shapes: Int64["levels", 2],
    level_starts: Int64["levels"],
    locations: Float["batch", "queries", "heads", "levels", "points", 2],
    weights: Float["batch", "queries", "heads", "levels", "points"],
) -> Float["batch", "queries", "heads * d"]:
    """The weighted sum of bilinear samples of each level, at `(x, y)` locations in [0, 1]."""
    batch, keys, heads, d = value.shape
    out = np.zeros((*weights.shape[:3], d), value.dtype)
    for level, (height, width) in enumerate(spatial_shapes.tolist()):
        start = int(level_starts[level])
        check_level(height, width, start, keys)
        for b, head in np.ndindex(batch, heads):
            image = value[b, start : start + height * width, head].reshape(height, width, d)
            x, y = np.moveaxis(locations[b, :, head, level], -1, 0)
            scale = weights[b, :, head, level]
            out[b, :, head] += sample_bilinear(image, y * height - 0.5, x * width - 0.5, scale).sum(
                1
            )
    return out.reshape(*weights.shape[:2], heads * d)


@DeformableAttention.kernel(over=("batch", "queries"))
def gather(value, spatial_shapes, level_starts, locations, weights, out, *, heads, d, points):
    for level in range(len(level_starts)):
        height, width = spatial_shapes[level, 0], spatial_shapes[level, 1]
        start = level_starts[level]
        check_level(height, width, start, len(value))
        for point in range(points):
            for head in range(heads):  # Consecutive samples add to different outputs.
                y = locations[head, level, point, 1] * height - 0.5
                x = locations[head, level, point, 0] * width - 0.5
                if not ((y > -1) & (y < height) & (x > -1) & (x < width)):
                    y, x = -2.0, -2.0  # No corner is in the image.
                top, left = np.floor(y), np.floor(x)
                i, j, scale = np.int64(top), np.int64(left), weights[head, level, point]
                upper, lower, right = (1 - (y - top)) * scale, (y - top) * scale, x - left
                has_top, has_bottom = i >= 0, (i >= -1) & (i + 1 < height)
                has_left, has_right = j >= 0, j + 1 < width
                above, below = start + max(i, 0) * width, start + (i + 1) * has_bottom * width
                first, second = max(j, 0), max(j + 1, 0) * has_right
                a, b = value[above + first, head], value[above + second, head]
                c, e = value[below + first, head], value[below + second, head]
                total = out[head * d : (head + 1) * d]
                for k in range(d):
                    ak, bk, ck, ek = a[k], b[k], c[k], e[k]
                    total[k] += (
                        upper * (1 - right) * (ak if has_top & has_left else 0)
                        + upper * right * (bk if has_top & has_right else 0)
                        + lower * (1 - right) * (ck if has_bottom & has_left else 0)
                        + lower * right * (ek if has_bottom & has_right else 0)
                    )
