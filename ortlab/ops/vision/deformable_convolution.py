"""Deformable convolution with optional modulation: the reference and kernel that two ops share.

`geometry` is the tuple `(stride, padding, dilation, groups, deform_groups)`.
"""

import math

import numpy as np

import ortlab
from ortlab.ops.vision.sampling import sample_bilinear

TILE_PIXELS = 96


def get_origin(x_shape, weight_shape, offset_shape, geometry):
    """Validate the arguments, and return the input coordinates of the first tap."""
    stride, padding, dilation, groups, deform_groups = geometry
    if len(stride) != 2 or len(dilation) != 2 or (len(padding) != 2 and len(padding) != 4):
        raise ValueError("`stride` and `dilation` must have 2 values, and `padding` 2 or 4")
    if min(stride[0], stride[1], dilation[0], dilation[1], groups, deform_groups) < 1:
        raise ValueError("`stride`, `dilation`, `groups` and `deform_groups` must be positive")
    if x_shape[1] != weight_shape[1] * groups or weight_shape[0] % groups:
        raise ValueError("the channels of `x` and `weight` do not match `groups`")
    if x_shape[1] % deform_groups:
        raise ValueError("`deform_groups` must divide the channels of `x`")
    step = len(padding) // 2
    for axis in range(2):
        padded_size = x_shape[2 + axis] + padding[axis * step] + padding[axis * step + step - 1]
        extent = dilation[axis] * (weight_shape[2 + axis] - 1) + 1
        if offset_shape[2 + axis] != (padded_size - extent) // stride[axis] + 1:
            raise ValueError("the height and width of `offset` are not those of the output")
    return -padding[0], -padding[step]


def compute_reference(x, offset, mask, weight, bias, geometry):
    stride, _, dilation, groups, deform_groups = geometry
    top, left = get_origin(x.shape, weight.shape, offset.shape, geometry)
    (batch, channels, _, _), (filters, _, kh, kw), size = x.shape, weight.shape, offset.shape[2:]
    taps = batch, deform_groups, kh, kw
    offset = offset.reshape(*taps, 2, *size)
    mask = np.ones((*taps, *size), x.dtype) if mask is None else mask.reshape(*taps, *size)
    i, j, row, column = np.indices((kh, kw, *size), x.dtype)
    rows, columns = (
        top + row * stride[0] + i * dilation[0],
        left + column * stride[1] + j * dilation[1],
    )
    samples = np.empty((batch, kh, kw, *size, channels), x.dtype)
    for b, group in np.ndindex(batch, deform_groups):
        part = slice(group * channels // deform_groups, (group + 1) * channels // deform_groups)
        dy, dx = np.moveaxis(offset[b, group], 2, 0)
        image = x[b, part].transpose(1, 2, 0)
        samples[b, ..., part] = sample_bilinear(image, rows + dy, columns + dx, mask[b, group])
    samples = samples.reshape(*samples.shape[:-1], groups, channels // groups)
    weight = weight.reshape(groups, filters // groups, *weight.shape[1:])
    out = np.einsum("bijyxgc,gmcij->bgmyx", samples, weight).reshape(batch, filters, *size)
    return out if bias is None else out + bias[:, None, None]


def pack_weight(weight):
    filters, channels, kh, kw = weight.shape
    matrix = np.empty((kh * kw * channels, filters), np.float32)
    for m in range(filters):
        for c in range(channels):
            for tap in range(kh * kw):
                matrix[tap * channels + c, m] = weight[m, c, tap // kw, tap % kw]
    return ortlab.pack_matrix(matrix)


def transpose_row(task, x, pixels):
    """Move the channels of one row last, so that a sample is a vector operation."""
    image, row = divmod(task, x.shape[2])
    for column in range(x.shape[3]):
        for channel in range(x.shape[1]):
            pixels[image, row + 1, column + 1, channel] = x[image, channel, row, column]


def locate_samples(corners, weights, rows, columns, dy, dx, scales, height, width):
    """Compute each pixel's top left corner and four weights, for one tap. This loop vectorizes."""
    for p in range(len(corners)):
        y, x, scale = rows[p] + dy[p], columns[p] + dx[p], scales[p]
        if not ((y > -1) & (y < height) & (x > -1) & (x < width)):
            y, x = np.float32(height), np.float32(-1)  # All four corners are in the border.
        top, left = np.floor(y), np.floor(x)
        corners[p] = (np.int32(top) + 1) * (width + 2) + np.int32(left) + 1
        upper, lower, right = (1 - (y - top)) * scale, (y - top) * scale, x - left
        weights[0, p], weights[1, p] = upper * (1 - right), upper * right
        weights[2, p], weights[3, p] = lower * (1 - right), lower * right


def gather_samples(samples, column, image, channel, length, corners, weights, row_length):
    for p in range(len(corners)):  # A view for each sample would cost atomic reference counts.
        above, below = corners[p], corners[p] + row_length
        a, b, c, d = weights[0, p], weights[1, p], weights[2, p], weights[3, p]
        for k in range(length):
            i = channel + k
            upper = a * image[above, i] + b * image[above + 1, i]
            samples[p, column + k] = upper + (c * image[below, i] + d * image[below + 1, i])


def convolve_tile(task, pixels, matrix, offset, mask, biases, out, kernel_shape, origin, geometry):
    stride, _, dilation, groups, deform_groups = geometry
    batch, height, width, channels = pixels.shape
    (kh, kw), (_, filters, oh, ow) = kernel_shape, out.shape
    tile, b = divmod(task, batch)
    start, stop = tile * TILE_PIXELS, min((tile + 1) * TILE_PIXELS, oh * ow)
    count, group_size, deform_size = stop - start, channels // groups, channels // deform_groups
    image = pixels[b].reshape(height * width, channels)
    offsets, masks = offset[b].reshape(offset.shape[1], oh * ow), mask[b].ravel()
    rows, columns = np.empty((kh, count), np.float32), np.empty((kw, count), np.float32)
    for p in range(count):
        row, column = divmod(start + p, ow)
        for i in range(kh):
            rows[i, p] = origin[0] + row * stride[0] + i * dilation[0]
        for j in range(kw):
            columns[j, p] = origin[1] + column * stride[1] + j * dilation[1]
    corners, weights = np.empty(count, np.int64), np.empty((4, count), np.float32)
    samples = np.empty((count, kh * kw * group_size), np.float32)
    planes, group_filters = out[b].reshape(filters, oh * ow), filters // groups
    length = math.gcd(group_size, deform_size)  # This many channels share both kinds of group.
    for group in range(groups):
        for part in range(group_size // length if length else 0):
            channel = group * group_size + part * length
            for tap in range(kh * kw):
                index = channel // deform_size * kh * kw + tap
                dy, dx = offsets[2 * index, start:stop], offsets[2 * index + 1, start:stop]
                scales = masks[index * oh * ow + start :] if mask.shape[1] > 1 else masks[start:]
                y, x = rows[tap // kw], columns[tap % kw]
                locate_samples(corners, weights, y, x, dy, dx, scales, height - 3, width - 2)
                column = tap * group_size + part * length
                gather_samples(samples, column, image, channel, length, corners, weights, width)
        first = group * group_filters
        products = samples @ matrix[:, first : first + group_filters]
        for m in range(group_filters):
            bias = biases[first + m]
            for p in range(count):
                planes[first + m, start + p] = products[p, m] + bias


def convolve_images(x, offset, mask, weight, bias, out, matrix, geometry, ctx):
    """A `mask` with one channel applies to every tap."""
    origin = get_origin(x.shape, weight.shape, offset.shape, geometry)
    batch, channels, height, width = x.shape
    biases = np.zeros(len(weight), np.float32)
    if bias is not None:
        for m in range(len(biases)):
            biases[m] = bias[m]
    pixels = ctx.scratch((batch, height + 3, width + 2, channels))  # With a border of zeros.
    ctx.parallel_for(transpose_row, batch * height, 8, args=(x, pixels))
    tasks = batch * ((out.shape[2] * out.shape[3] + TILE_PIXELS - 1) // TILE_PIXELS)
    arguments = pixels, matrix, offset, mask, biases, out, weight.shape[2:], origin, geometry
    ctx.parallel_for(convolve_tile, tasks, args=arguments)
