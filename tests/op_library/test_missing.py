"""`missing` prints a `replace` call that makes a model of mmdeploy or mmcv run."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ortlab
from benchmarks.common import make_model

pytestmark = pytest.mark.slow


def run_replaced_node(target, feeds, outputs=("y",), **attributes):
    domain, op_type = target.split("::")
    node = helper.make_node(op_type, list(feeds), outputs, domain=domain, **attributes)
    namespace = {"ortlab": ortlab, "model": onnx.load_from_string(make_model([node], feeds))}
    namespace["model"].graph.output[0].ClearField("type")
    exec(repr(ortlab.missing(namespace["model"])), namespace)
    assert [node.domain for node in namespace["model"].graph.node] == ["ortlab.ops"]
    return ortlab.Session(namespace["model"]).run(None, feeds)[0]


@pytest.mark.parametrize(
    ("target", "attributes"),
    [
        ("mmdeploy::MMCVModulatedDeformConv2d", {"padding": [1, 0]}),
        ("mmcv::MMCVModulatedDeformConv2d", {"padding": [1, 0]}),
        ("mmdeploy::MMCVDeformConv2d", {"padding": [1, 1, 0, 0]}),
        ("mmcv::MMCVDeformConv2d", {"padding": [1, 0], "bias": 0, "im2col_step": 32}),
    ],
)
def test_deformable_convolutions_match_onnx(target, attributes):
    shapes = {"x": (2, 6, 5, 6), "offset": (2, 36, 3, 4), "mask": (2, 18, 3, 4)}
    shapes |= {"weight": (4, 3, 3, 2), "bias": (4,)}
    names = ["x", "weight", "offset", *["bias", "mask"] * ("Modulated" in target)]
    random = np.random.default_rng(0)
    feeds = {
        k: random.standard_normal(shape, np.float32) for k, shape in shapes.items() if k in names
    }
    geometry = {"stride": [2, 1], "dilation": [1, 2], "groups": 2, "deform_groups": 3}
    actual = run_replaced_node(target, feeds, **geometry, **attributes)
    options = {"strides": [2, 1], "dilations": [1, 2], "group": 2, "offset_group": 3}
    node = helper.make_node("DeformConv", names, ["y"], pads=[1, 0, 1, 0], **options)
    [expected] = ReferenceEvaluator(make_model([node], feeds)).run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_rotated_nms():
    # The third box lies along the first one's long axis only if angles turn from x toward y.
    boxes = np.float32(
        [[[0, 0, 10, 1, np.pi / 4], [2, -2, 10, 1, np.pi / 4], [2, 2, 10, 1, np.pi / 4]]]
    )
    feeds = {"boxes": boxes, "scores": np.float32([[[0.9, 0.8, 0.7], [0.1, 0.25, 0.6]]])}
    kept = run_replaced_node("mmdeploy::NMSRotated", feeds, iou_threshold=0.3, score_threshold=0.25)
    assert kept.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]


def test_deformable_attention():
    feeds = {
        "value": np.arange(6, dtype=np.float32).reshape(1, 6, 1, 1),
        "shapes": np.array([[2, 3]]),
        "starts": np.array([0]),
        "locations": np.float32([5 / 6, 1 / 4]).reshape(1, 1, 1, 1, 1, 2),  # Row 0, column 2.
        "weights": np.full((1, 1, 1, 1, 1), 3, np.float32),
    }
    out = run_replaced_node("mmdeploy::MMCVMultiScaleDeformableAttention", feeds, im2col_step=64)
    np.testing.assert_allclose(out, [[[6]]], rtol=1e-5)


@pytest.mark.parametrize(("name", "ufunc"), [("cummax", np.maximum), ("cummin", np.minimum)])
def test_cumulative_extrema(name, ufunc):
    x = np.float32([[1, 5], [3, 2], [0, 9]])
    values = run_replaced_node(f"mmcv::{name}", {"x": x}, ["values", "indices"], dim=0)
    np.testing.assert_array_equal(values, ufunc.accumulate(x, 0))
