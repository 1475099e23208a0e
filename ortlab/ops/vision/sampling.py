"""Bilinear sampling in NumPy, for the references of the deformable ops."""

import numpy as np


def sample_bilinear(image, y, x, scale):
    """Return `scale * image[y, x]` for an image of height, width and channels. Outside it is 0."""
    height, width, _ = image.shape
    is_inside = (y > -1) & (y < height) & (x > -1) & (x < width)
    y, x = np.where(is_inside, y, height), np.where(is_inside, x, -1)
    padded, top, left = np.pad(image, [(1, 2), (1, 1), (0, 0)]), np.floor(y), np.floor(x)
    rows, columns, total = top.astype(np.int64) + 1, left.astype(np.int64) + 1, 0
    for i, row_weight in enumerate((1 - (y - top), y - top)):
        for j, column_weight in enumerate((1 - (x - left), x - left)):
            weight = row_weight * scale * column_weight
            total = total + weight[..., None] * padded[rows + i, np.minimum(columns + j, width + 1)]
    return total
