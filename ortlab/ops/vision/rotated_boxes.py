"""The geometry of rotated boxes: `(x, y, width, height, angle)`, with the angle in radians.

It has no branches, so the same functions serve the references, on arrays, and the kernels.
"""

import numpy as np


def clamp(value, limit):
    return np.minimum(np.maximum(value, -limit), limit)


def compute_edge_area(x0, y0, x1, y1, w, h):
    """Return the signed area under an edge that is clamped to the box |x| <= w, |y| <= h."""
    left, right = clamp(x0, w), clamp(x1, w)
    run = np.where(left == right, 1, x1 - x0)
    start, end = y0 + (left - x0) / run * (y1 - y0), y0 + (right - x0) / run * (y1 - y0)
    low, high = np.minimum(start, end), np.maximum(start, end)
    bottom, top = clamp(low, h), clamp(high, h)
    above = np.maximum(high, h) - np.maximum(low, h)
    below = np.minimum(high, -h) - np.minimum(low, -h)
    integral = (above - below) * h + (top - bottom) * (top + bottom) / 2
    return (left - right) * np.where(high > low, integral / np.maximum(high - low, 1e-30), top)


def compute_iou(first, second):
    """In the frame of the first box, the overlap is the area under the edges of the second."""
    (x, y, w, h, angle), (x2, y2, w2, h2, angle2) = first, second
    cos, sin = np.cos(angle), np.sin(angle)
    x, y = (x2 - x) * cos + (y2 - y) * sin, (y2 - y) * cos - (x2 - x) * sin
    cos, sin = np.cos(angle2 - angle) / 2, np.sin(angle2 - angle) / 2
    ux, uy, vx, vy, area = w2 * cos, w2 * sin, -h2 * sin, h2 * cos, 0.0
    for _ in range(4):
        area += compute_edge_area(x + ux - vx, y + uy - vy, x + ux + vx, y + uy + vy, w / 2, h / 2)
        ux, uy, vx, vy = vx, vy, -ux, -uy
    is_valid = (w > 0) & (h > 0) & (w2 > 0) & (h2 > 0) & (area > 0)
    return np.where(is_valid, area / (w * h + w2 * h2 - area), 0)


def get_circle(box):
    """Return the center and radius of the circumscribed circle."""
    x, y, w, h, _ = box
    return x, y, np.sqrt(w * w + h * h) / 2


def do_circles_overlap(first, second):
    (x, y, radius), (x2, y2, radius2) = first, second
    return (x - x2) ** 2 + (y - y2) ** 2 < (radius + radius2) ** 2
