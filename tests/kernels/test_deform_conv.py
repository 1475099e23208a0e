"""The deformable convolution of the benchmarks agrees with the built-in DeformConv."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from benchmarks import deform_conv
from benchmarks.common import create_session_factory


def run_builtin(model, feeds):
    try:
        session = onnxruntime.InferenceSession(model)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:  # In older versions.
        session = ReferenceEvaluator(onnx.load_from_string(model))
    return session.run(None, feeds)[0]


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "strides", "pads", "dilations"),
    [
        ((1, 1, 1, 2, 2), (1, 1), [1, 1], [0, 0, 0, 0], [1, 1]),
        ((2, 2, 1, 11, 10), (2, 2), [1, 1], [1, 1, 1, 1], [1, 1]),
        ((1, 19, 2, 5, 6), (3, 2), [2, 3], [1, 0, 1, 0], [1, 2]),
    ],
)
def test_kernel_agrees_with_builtin(shape, kernel_shape, strides, pads, dilations):
    attributes = {"strides": strides, "pads": pads, "dilations": dilations}
    custom, builtin, feeds = deform_conv.make_models(shape, kernel_shape, **attributes)
    [actual] = create_session_factory(custom, feeds)()()
    np.testing.assert_allclose(actual, run_builtin(builtin, feeds), rtol=1e-4, atol=1e-5)
