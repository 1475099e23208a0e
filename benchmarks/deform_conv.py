"""`ortlab.ops.ModulatedDeformConv2d`, a plain-Python kernel, against the built-in DeformConv."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

import ortlab
from benchmarks.common import (
    Feeds,
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)

# Batch, input channels, output channels, height, width, stride.
CASES = [
    (1, 16, 16, 16, 16, 1),
    (1, 64, 64, 56, 56, 1),
    (2, 128, 128, 56, 56, 2),
    (1, 256, 256, 32, 32, 1),
    (3, 37, 45, 29, 31, 1),
]


def make_models(
    shape: tuple[int, ...], kernel_shape: tuple[int, int], **attributes: Any
) -> tuple[bytes, bytes, Feeds]:
    """Return a model of the op, a model of the built-in, and their feeds."""
    batch, channels, filters, *size = shape
    extent = (np.array(kernel_shape) - 1) * attributes["dilations"] + 1
    padded_size = np.reshape(attributes["pads"], (2, 2)).sum(0) + size
    output_size = (padded_size - extent) // attributes["strides"] + 1
    random, taps = np.random.default_rng(0), math.prod(kernel_shape)
    feeds = {
        "x": random.standard_normal((batch, channels, *size), np.float32),
        "offset": 2 * random.standard_normal((batch, 2 * taps, *output_size), np.float32),
        "mask": random.random((batch, taps, *output_size), np.float32),
    }
    weights = {
        "weight": random.standard_normal((filters, channels, *kernel_shape), np.float32) / 16,
        "bias": random.standard_normal(filters, np.float32),
    }
    node = ortlab.ops.ModulatedDeformConv2d.node(
        ["x", "offset", "mask", "weight", "bias"],
        "y",
        stride=attributes["strides"],
        padding=[attributes["pads"][index] for index in (0, 2, 1, 3)],
        dilation=attributes["dilations"],
    )
    custom = make_model([node], feeds, weights)
    inputs = ["x", "weight", "offset", "bias", "mask"]
    node = helper.make_node("DeformConv", inputs, ["y"], **attributes)
    return custom, make_model([node], feeds, weights), feeds


def measure_cases() -> Iterator[list[str]]:
    for *shape, stride in CASES:
        attributes = {"strides": [stride] * 2, "pads": [1] * 4, "dilations": [1, 1]}
        *models, feeds = make_models(tuple(shape), (3, 3), **attributes)
        factories = dict(enumerate(create_session_factory(model, feeds) for model in models))
        np.testing.assert_allclose(factories[0]()()[0], factories[1]()()[0], 1e-3, 1e-3)
        seconds = measure_medians(factories, 0.45)
        label = "batch {}, {} to {} channels, {} by {}".format(*shape)
        yield [f"{label}, stride {stride}", *format_speedup(seconds[0], seconds[1])]


if __name__ == "__main__":
    print_table(["3 by 3 taps", "ortlab time", "DeformConv time", "Speedup"], measure_cases())
    print("Target: 2x.")
