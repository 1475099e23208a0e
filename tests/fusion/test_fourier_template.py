"""DFT and STFT against NumPy's FFT, and onnx's node cases."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fusion.support import (
    assert_close,
    fuse_templates,
    make_model,
    random_normal,
    run_compiled,
)
from tests.fusion.test_node_cases import as_array, call_template, load_cases

pytestmark = pytest.mark.slow


def assert_spectrum(actual, expected):
    expected = np.stack([expected.real, expected.imag], -1).astype("f4")
    assert_close(actual, [expected], 0, 2e-6 * abs(expected).max())


@pytest.mark.parametrize("inverse", [0, 1])
@settings(max_examples=40)
@given(st.integers(1, 150) | st.sampled_from([400, 1024, 2310, 4099]), st.integers(1, 40))
def test_dft_of_any_length(inverse, size, count):
    model = make_model(
        f"y = DFT<axis=1, inverse={inverse}>(x)", {"x": "float[b,n,2]"}, {}, opset=17
    )
    x = random_normal(count, size, 2)
    expected = (np.fft.ifft if inverse else np.fft.fft)(x.astype("f8") @ [1, 1j])
    assert_spectrum(run_compiled(fuse_templates(model), {"x": x}), expected)


@pytest.mark.parametrize("size", [5, 37, 64])
def test_dft_pads_or_truncates(size):
    nodes = "y = DFT<axis=1, onesided=1>(x, size)"
    model = make_model(nodes, {"x": "float[b,n,1]"}, {"size": np.int64(size)}, opset=17)
    x = random_normal(3, 20, 1)
    assert_spectrum(run_compiled(fuse_templates(model), {"x": x}), np.fft.rfft(x[..., 0], size))


@pytest.mark.parametrize(("size", "step", "length"), [(20, 5, 1003), (400, 160, 400), (41, 1, 99)])
def test_stft(size, step, length):
    weights = {"step": np.int64(step), "window": random_normal(size)}
    model, x = (
        make_model("y = STFT(x, step, window)", {"x": "float[b,n,1]"}, weights),
        random_normal(2, length, 1),
    )
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], size, 1)[:, ::step]
    expected = np.fft.rfft(frames.astype("f8") * weights["window"])
    assert_spectrum(run_compiled(fuse_templates(model), {"x": x}), expected)


@pytest.mark.parametrize("op_type", ["DFT", "STFT"])
def test_node_cases(op_type):
    cases = [case for case in load_cases() if case.model.graph.node[0].op_type == op_type]
    cases = [
        case
        for case in cases
        if case.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
    assert cases
    for case in cases:
        expected = as_array(case.data_sets[0][1][0])
        actual = call_template(case, constant_indices=range(1, 4))
        assert_close([actual], [expected], 0, 2e-6 * abs(expected).max())


def test_a_transform_whose_phase_is_computed_is_not_fused():
    nodes = """s = STFT(x, step, window)  real, imaginary = Split<axis=-1, num_outputs=2>(s)
        ratio = Div(imaginary, real)  y = Atan(ratio)"""
    weights = {"step": np.int64(5), "window": np.ones(20, "f4")}
    fused = fuse_templates(make_model(nodes, {"x": "float[b,n,1]"}, weights))
    assert "STFT" in [node.op_type for node in fused.graph.node]
