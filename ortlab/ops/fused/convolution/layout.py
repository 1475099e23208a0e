"""Moves a block between a tensor, in either layout, and a `[pixel, channel]` buffer.

`read(operands, batch, channel, pixel)` returns an element of the convolution's input, and
`write(operands, batch, channel, pixel, value)` takes one of its output. They contain the
elementwise nodes before and after it.
"""

from typing import Any

import numpy as np

from ortlab import subroutine
from ortlab.ops.fused.convolution.blocks import Origin
from ortlab.ops.fused.convolution.packing import Array

_STRIP_CHANNELS = 16  # A strip of this many channels is transposed while it is in the L1 cache.


@subroutine
def copy_transposed(source: Array, target: Array) -> None:
    target[:] = source.T


def load_channels_last(read: Any, operands: Any, origin: Origin, block: Array) -> None:
    batch, channel, pixel = origin
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            block[i, j] = read(operands, batch, channel + j, pixel + i)


def load_channels_first(read: Any, operands: Any, origin: Origin, block: Array) -> None:
    batch, channel, pixel = origin
    pixel_count, channel_count = block.shape
    strip = np.empty((_STRIP_CHANNELS, pixel_count), np.float32)
    for start in range(0, channel_count, _STRIP_CHANNELS):
        count = min(_STRIP_CHANNELS, channel_count - start)
        for j in range(count):
            for i in range(pixel_count):
                strip[j, i] = read(operands, batch, channel + start + j, pixel + i)
        copy_transposed(strip[:count], block[:, start : start + count])


def store_channels_last(write: Any, operands: Any, origin: Origin, block: Array) -> None:
    batch, channel, pixel = origin
    for i in range(block.shape[0]):
        for j in range(block.shape[1]):
            write(operands, batch, channel + j, pixel + i, block[i, j])


def store_channels_first(write: Any, operands: Any, origin: Origin, block: Array) -> None:
    batch, channel, pixel = origin
    pixel_count, channel_count = block.shape
    strip = np.empty((_STRIP_CHANNELS, pixel_count), np.float32)
    for start in range(0, channel_count, _STRIP_CHANNELS):
        count = min(_STRIP_CHANNELS, channel_count - start)
        copy_transposed(block[:, start : start + count], strip[:count])
        for j in range(count):
            for i in range(pixel_count):
                write(operands, batch, channel + start + j, pixel + i, strip[j, i])
