"""Attention as the exporters write it, fused and unfused."""

import io
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from tests.fusion.support import (
    assert_close,
    fuse_templates,
    get_fused_op_types,
    make_model,
    random_normal,
    run_compiled,
    run_unmodified,
)
from tests.support import require_module

pytestmark = pytest.mark.slow

LOWEST = np.finfo("f4").min
NODES = """
    queries = Transpose<perm=[0,2,1,3]>(q)  keys = Transpose<perm=[0,2,3,1]>(k)
    values = Transpose<perm=[0,2,1,3]>(v)  product = MatMul(queries, keys)
    scaled = Div(product, root)  scores = Add(scaled, mask)  p = Softmax<axis=-1>(scores)
    {guard}  heads = MatMul(weights, values)  y = Transpose<perm=[0,2,1,3]>(heads)"""
GUARDS = {
    False: "weights = Identity(p)",
    True: "is_nan = IsNaN(p)  weights = Where(is_nan, zero, p)",
}


def make_attention(has_guard):
    inputs = dict.fromkeys(["q", "k", "v", "mask"], "float[?,?,?,?]")
    weights = {"root": np.float32(3), "zero": np.float32(0)}
    return make_model(NODES.format(guard=GUARDS[has_guard]), inputs, weights)


def make_mask(kind, shape, fill):
    mask, (s, t) = np.zeros(shape, "f4"), shape[2:]
    if kind == "causal":
        mask[..., np.triu(np.ones((s, t), bool), max(t - s, 0) + 1)] = fill
    elif kind == "padded":
        mask[-1, :, :, t // 3 :] = fill
    elif kind == "masked rows":
        mask[..., t // 2 :], mask[..., ::2, :] = fill, fill
    elif kind == "prefix":
        mask[..., : t - 1] = fill
    return mask + (kind == "bias") * random_normal(*shape)


@pytest.mark.parametrize("has_guard", GUARDS)
@settings(max_examples=80)
@given(
    st.tuples(*map(st.sampled_from, ([1, 2], [1, 3], [1, 7, 200], [1, 33, 530], [1, 24, 64]))),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from(["causal", "padded", "masked rows", "prefix", "bias"]),
    st.sampled_from([LOWEST, -np.inf, -1e4]),
    st.sampled_from([None, None, None, "q", "k", "v", "mask"]),
    st.sampled_from([np.nan, np.inf, -np.inf]),
)
def test_random_sizes_masks_and_extreme_values(has_guard, sizes, is_full, kind, fill, name, value):
    b, h, s, t, d = sizes
    mask_shape = [size if flag else 1 for size, flag in zip((b, h, s), is_full, strict=True)]
    feeds = {"q": random_normal(b, s, h, d), "k": -random_normal(b, t, h, d)}
    feeds |= {"v": random_normal(b, t, h, d + 3), "mask": make_mask(kind, (*mask_shape, t), fill)}
    if name:
        feeds[name][-1, -1, -1, -1] = value
    model = make_attention(has_guard)
    fused = fuse_templates(model)
    assert len(fused.graph.node) == 1
    tolerance = 3e-3 if fill == -1e4 else 3e-5  # Adding -1e4 rounds a score to 1e-3.
    assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds), 1e-4, tolerance)


@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 3, 2, 4), (1, 5, 2, 4), (2, 1, 1, 5)),  # The mask enlarges the batch.
        ((1, 3, 2, 4), (2, 5, 2, 4), (1, 1, 1, 5)),
        ((2, 3, 2, 4), (1, 5, 1, 4), (1, 1, 3, 1)),
        ((2, 3, 2, 4), (1, 5, 1, 4), (1, 1, 3, 5)),
        ((2, 0, 2, 4), (2, 5, 2, 4), (1, 1, 1, 5)),
        ((2, 3, 2, 4), (2, 0, 2, 4), (1, 1, 1, 0)),
    ],
)
def test_broadcast_and_empty_inputs(shapes):
    q, k, mask = (random_normal(*shape) for shape in shapes)
    model, feeds = make_attention(False), {"q": q, "k": k, "v": 2 * k, "mask": mask}
    actual = ortlab.Session(fuse_templates(model)).run(None, feeds)
    assert_close(actual, run_unmodified(model, feeds))


@pytest.mark.parametrize("value_scale", [1, 1e30, 1e-20])
@pytest.mark.parametrize("slope", [-300, -30, 30, 300])
def test_scores_that_drift_far_from_zero(slope, value_scale):
    feeds = {"q": random_normal(1, 50, 2, 8), "k": random_normal(1, 1300, 2, 8)}
    feeds["v"] = -feeds["k"] * np.float32(value_scale)
    ramps = np.linspace(-1, 1, 50)[:, None] + np.linspace(-1, 1, 1300)
    feeds["mask"] = (slope * ramps).astype("f4")[None, None]
    model = make_attention(False)
    actual = run_compiled(fuse_templates(model), feeds)
    assert_close(actual, run_unmodified(model, feeds), 1e-4, 1e-4 * value_scale)


def test_three_axes_with_a_boolean_mask_and_a_soft_cap():
    nodes = """keys = Transpose<perm=[0,2,1]>(k)  product = MatMul(q, keys)  capped = Tanh(product)
        scores = Where(mask, capped, fill)  p = Softmax<axis=2>(scores)  y = MatMul(p, v)"""
    feeds = {"q": random_normal(3, 5, 8), "k": random_normal(3, 9, 8), "v": random_normal(3, 9, 2)}
    feeds["mask"] = random_normal(5, 9) > 0
    model = make_model(nodes, feeds, {"fill": LOWEST})
    fused = fuse_templates(model)
    assert len(fused.graph.node) == 1
    assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds))


@pytest.mark.parametrize(("axis", "outputs"), [(1, ["y"]), (-1, ["y", "p"]), (-1, ["y", "s"])])
def test_other_axes_and_fetched_scores_are_not_fused(axis, outputs):
    nodes = f"s = MatMul(q, k)  p = Softmax<axis={axis}>(s)  y = MatMul(p, v)"
    model = make_model(nodes, dict.fromkeys("qkv", "float[2,4,4]"), {}, outputs)
    assert not get_fused_op_types(fuse_templates(model))


@pytest.mark.parametrize("dynamo", [False, True])
def test_grouped_heads_and_past_keys_from_each_exporter(dynamo):
    torch = require_module("torch")

    class Decoder(torch.nn.Module):
        def forward(self, x, past):
            b, s, _ = x.shape
            q = x.view(b, s, 4, 8).transpose(1, 2)
            k = torch.cat([past, x[..., :16].reshape(b, s, 2, 8).transpose(1, 2)], 2)
            t = k.shape[2]
            k, v = (y[:, :, None].expand(b, 2, 2, t, 8).reshape(b, 4, t, 8) for y in (k, k.cos()))
            mask = torch.arange(t) <= torch.arange(s)[:, None] + (t - s)
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
            return y.transpose(1, 2).reshape(b, s, 32)

    arguments = torch.randn(2, 5, 32), torch.randn(2, 2, 3, 8)
    axes = {"x": {0: "b", 1: "s"}, "past": {0: "b", 2: "p"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(Decoder().eval(), arguments, dynamic_shapes=axes)
            model = program.model_proto
        else:
            options = {"dynamo": False, "input_names": [*axes], "dynamic_axes": axes}
            torch.onnx.export(Decoder().eval(), arguments, file := io.BytesIO(), **options)
            model = onnx.load_from_string(file.getvalue())
    fused = fuse_templates(model)
    assert len(get_fused_op_types(fused)) == 1
    assert '"group_size":2' in fused.functions[0].doc_string
    for b, s, p in (1, 1, 40), (3, 20, 0):
        feeds = {"x": random_normal(b, s, 32), "past": random_normal(b, 2, p, 8)}
        expected = run_unmodified(model, feeds)
        assert_close(run_compiled(fused, feeds), expected)
        assert_close(run_unmodified(fused, feeds), expected)
