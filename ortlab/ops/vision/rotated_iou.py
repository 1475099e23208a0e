"""The intersection over union of rotated boxes."""

import numpy as np

import ortlab
from ortlab import Float
from ortlab.ops.vision.rotated_boxes import compute_iou, do_circles_overlap, get_circle


@ortlab.op(domain="ortlab.ops")
def RotatedIou(first: Float[..., "n", 5], second: Float[..., "m", 5]) -> Float[..., "n", "m"]:
    """The IoU of each pair of boxes `(x, y, width, height, radians)`. It is 0 for an empty box."""
    rows, columns = np.moveaxis(first, -1, 0)[..., None], np.moveaxis(second, -1, 0)[..., None, :]
    is_near = do_circles_overlap(get_circle(rows), get_circle(columns))
    return np.where(is_near, compute_iou(rows, columns), 0)


@RotatedIou.kernel(tile={"n": 64})
def near_pairs(first, second, out, *, m):
    circles = np.empty((3, m), second.dtype)
    for j in range(m):
        circles[0, j], circles[1, j], circles[2, j] = get_circle(second[j])
    for i in range(len(first)):
        circle = get_circle(first[i])
        for j in range(m):  # This loop vectorizes, and rejects most pairs.
            out[i, j] = do_circles_overlap(circle, (circles[0, j], circles[1, j], circles[2, j]))
        for j in range(m):
            if out[i, j]:
                out[i, j] = compute_iou(first[i], second[j])
