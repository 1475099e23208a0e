"""Dimensions that use an item of a list attribute."""

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float32, SignatureError
from tests.deployment.support import create_inference_session, parse_model, random_floats


@pytest.fixture(scope="module")
def subsample():
    @ortlab.op(domain="listed")
    def Subsample(
        x: Float32["h", "w"], *, strides: list[int] = (1, 2)
    ) -> Float32["h // strides[0]", "w // strides[-1]"]:
        rows, columns = x.shape[0] // strides[0], x.shape[1] // strides[-1]
        return x[:: strides[0], :: strides[-1]][:rows, :columns]

    @Subsample.kernel
    def gather(x, out, *, strides):
        for row in range(out.shape[0]):
            for column in range(out.shape[1]):
                out[row, column] = x[row * strides[0], column * strides[-1]]

    return Subsample


def make_model(attributes):
    text = f"g (float[7, 9] x) => (float[a, b] y) {{ y = listed.Subsample{attributes}(x) }}"
    model = parse_model(text, "listed")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def test_notebook_inference_and_library_agree(subsample, tmp_path):
    x, library = random_floats(7, 9), ortlab.export(subsample, tmp_path / "lib.so")
    for attributes, expected in [("", x[:, :8:2]), ("<strides = [2, 5, 3]>", x[:6:2, ::3])]:
        model = make_model(attributes)
        np.testing.assert_array_equal(ortlab.Session(model).run(None, {"x": x})[0], expected)
        session = create_inference_session(model, library)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)
        assert tuple(session.get_outputs()[0].shape) == expected.shape
        shape = onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type.shape
        assert tuple(dim.dim_value for dim in shape.dim) == expected.shape
    with pytest.raises(Exception, match=r"`strides` must be a list\[int\] with an item at index 0"):
        create_inference_session(make_model("<strides = 2>"), library)


def test_check_generates_inputs_from_items():
    @ortlab.op(domain="listed")
    def Pool(x: Float32["n * window[1]"], *, window: list[int], n: int) -> Float32["n"]:
        return x.reshape(n, window[1]).max(axis=1)

    @Pool.kernel
    def take_first(x, out, *, window):
        out[:] = x[:: window[1]]

    with pytest.raises(ortlab.CheckError):
        Pool.check(window=[1, 3], n=4)
    Pool.check(window=[3, 1], n=4)
    with pytest.raises(SignatureError, match="`window` must be a list.* at index 1"):
        Pool(random_floats(4), window=[1], n=4)


@pytest.mark.parametrize(
    ("dim", "message"),
    [
        ("pads[2]", "`pads` must be a list.* at index 2"),
        ("pads[n]", "at a constant index"),
        ("pads", "`pads` decides a size or type, so must be int"),
        ("scales[0]", r"`scales` decides a size or type, so must be list\[int\]"),
        ("n[0]", r"needs a list\[int\] attribute named `n`"),
    ],
)
def test_invalid_item_is_rejected(dim, message):
    with pytest.raises(SignatureError, match=message):

        @ortlab.op
        def Padded(
            x: Float32["n"], *, scales: list[float], pads: list[int] = (0, 0)
        ) -> Float32[dim]: ...
