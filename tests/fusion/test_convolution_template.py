"""Conv and ConvTranspose through `fuse`'s kernels. Geometry varies, so builds are few."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from ortlab.compiler.targets import get_host_target
from ortlab.engine import Runner, fused_ops
from ortlab.transforms.fusion.candidates import CandidateFinder
from ortlab.transforms.fusion.evaluation import find_incorrect_groups
from tests.fusion.support import (
    fuse_templates,
    get_fused_op_types,
    make_model,
    random_normal,
    run_compiled,
    run_unmodified,
)
from tests.fusion.test_node_cases import load_cases

pytestmark = pytest.mark.slow


def assert_outputs_match(actual_outputs, expected_outputs, tolerance=3e-4):
    """An element's error is relative to its magnitude plus the median's, so no outlier hides it."""
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.shape == expected.shape
        magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        typical = np.median(magnitudes) if magnitudes.size else 0
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * typical)


def get_tile_sizes(fused):
    definitions = (fused_ops.define_fused_op(item.SerializeToString()) for item in fused.functions)
    attributes = (a for definition in definitions for a in definition.signature.attributes)
    return [attribute.default for attribute in attributes if attribute.name == "tile_size"]


def create_weight(random, *shape):
    return (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f4")


def test_onnx_node_cases():
    passed, unsupported = set(), set()
    for case in load_cases():
        (node,) = case.model.graph.node
        if node.op_type not in ("Conv", "ConvTranspose"):
            continue
        (((x, *constants), expected),) = case.data_sets
        model = make_model("y = Identity(x)", {"x": x}, dict(zip("wb", constants, strict=False)))
        model.graph.node[0].CopyFrom(node)
        model.graph.node[0].input[:], model.graph.node[0].output[:] = "xwb"[: len(node.input)], "y"
        fused, names = fuse_templates(model), {attribute.name for attribute in node.attribute}
        if x.ndim == 5 or "output_shape" in names:
            assert not fused.functions
            unsupported.add(case.name)
        else:
            assert_outputs_match(run_compiled(fused, {"x": x}), expected, 1e-5)
            passed |= {(node.op_type, name) for name in names}
    assert {("Conv", "auto_pad"), ("Conv", "strides"), ("Conv", "pads")} <= passed
    for name in "auto_pad", "dilations", "group", "output_padding", "pads", "strides":
        assert ("ConvTranspose", name) in passed
    assert len(unsupported) <= 4


def generate_convolution(random, rank):
    """Return the text of a random node, its constants, its input channels and its minimum sizes."""
    kind = random.choice(["dense", "dense", "dense", "grouped", "depthwise", "transposed"])
    group_count, inputs, outputs = 1, *random.choice([1, 5, 48, 72, 264 // rank**2], 2)
    if kind == "depthwise":
        group_count, inputs, outputs = inputs + 1, 1, 1
    elif kind != "dense":
        group_count = random.integers(1, 4)
    kernel = random.integers(1, 14 if rank == 1 else 6, rank)
    strides, dilations = random.choice([1, 1, 1, 2, 3], (2, rank))
    pads = random.integers(0, 4, 2 * rank) * random.integers(0, 3)
    attributes = f"group={group_count}, strides={strides.tolist()}"
    reach = (kernel - 1) * dilations + 1
    op_type, shape = "Conv", (group_count * outputs, inputs)
    minimum = reach - pads[:rank] - pads[rank:]
    if kind == "transposed":
        op_type, shape, minimum = "ConvTranspose", (group_count * inputs, outputs), 2 - minimum
        attributes += f", output_padding={random.integers(0, strides).tolist()}"
    if kind != "transposed" and (kernel >= strides).all() and random.random() < 0.2:
        attributes, minimum = (
            attributes + f', auto_pad="SAME_{random.choice(["UPPER", "LOWER"])}"',
            1,
        )
    else:
        attributes += f", dilations={dilations.tolist()}, pads={pads.tolist()}"
    weight = create_weight(random, *shape, *kernel)
    constants = {"w": weight, "b": random_normal(int(group_count * outputs))}
    sizes = np.maximum(minimum, np.ones(rank, int))
    return f"{op_type}<{attributes}>", constants, int(group_count * inputs), sizes


@pytest.mark.parametrize("rank", [1, 2])
def test_random_convolutions_match_the_unfused_model(rank):
    random, tile_sizes = np.random.default_rng(rank), []
    for _ in range(40):
        node, constants, channels, minimum = generate_convolution(random, rank)
        dims = ",".join(["n", str(channels), *"hw"[:rank]])
        nodes = f"a = LeakyRelu(x)  c = {node}(a, w, b)  y = Neg(c)"
        model = make_model(nodes, {"x": f"float[{dims}]"}, constants)
        fused = fuse_templates(model)
        assert len(fused.graph.node) == 1
        tile_sizes += get_tile_sizes(fused)
        larger = minimum + random.integers(1, 700 if rank == 1 else 30, rank)
        inputs = [random_normal(1, channels, *minimum), random_normal(2, channels, *larger)]
        inputs.append(inputs[1][:1].copy())
        inputs[2].flat[random.integers(inputs[2].size)] = random.choice(
            [np.inf, -np.inf, np.nan, 1e30]
        )
        for x in inputs:
            actual, expected = run_compiled(fused, {"x": x}), run_unmodified(model, {"x": x})
            try:
                assert_outputs_match(actual, expected)
            except AssertionError as error:
                error.add_note(f"{node}, weight {constants['w'].shape}, input {x.shape}")
                raise
        (empty,) = ortlab.Session(fused).run(None, {"x": inputs[0][:0]})
        assert empty.shape == run_unmodified(model, {"x": inputs[0][:0]})[0].shape
    assert tile_sizes.count(1) > 5 and len(set(tile_sizes)) > 2


def make_vocoder_block():
    random = np.random.default_rng(0)
    constants = {name: create_weight(random, 64, 64, 7) for name in ("w0", "w1", "w2")}
    constants |= {"v": create_weight(random, 64, 64, 8), "g": random_normal(64, 1, 1)}
    nodes = """
        norm = ReduceL2<axes=[1, 2]>(v)  unit = Div(v, norm)  w = Mul(unit, g)
        up = ConvTranspose<strides=[4], pads=[2, 2]>(x, w)
        a = LeakyRelu(up)
        c0 = Conv<pads=[9, 9], dilations=[3]>(a, w0)  r0 = Add(c0, up)
        c1 = Conv<pads=[3, 3]>(a, w1)  r1 = Add(c1, r0)
        c2 = Conv<pads=[3, 3]>(r1, w2)  y = Mul(c2, mask)
    """
    return make_model(nodes, {"x": "float[n,64,t]", "mask": "float[n,1,u]"}, constants, opset=17)


def make_vocoder_feeds(batch_size, length):
    x, mask = random_normal(batch_size, 64, length), random_normal(batch_size, 1, 4 * length)
    return {"x": x, "mask": mask}


def test_tensors_between_convolutions_are_channels_last():
    model = make_vocoder_block()
    fused = fuse_templates(model)
    assert [types.count("Transpose") for types in get_fused_op_types(fused)] == [1, 2, 4, 1]
    assert "LeakyRelu" not in [node.op_type for node in fused.graph.node]
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(fused, strict_mode=True))
    for feeds in make_vocoder_feeds(1, 1), make_vocoder_feeds(2, 333):
        expected = run_unmodified(model, feeds)
        assert_outputs_match(run_compiled(fused, feeds), expected)
        assert_outputs_match(run_unmodified(fused, feeds), expected)
    feeds["mask"] = random_normal(1, 1, 1)  # It contradicts the signature, so the fallback runs.
    assert_outputs_match(ortlab.Session(fused).run(None, feeds), run_unmodified(model, feeds))


def test_a_tensor_with_another_consumer_keeps_its_layout():
    model = make_vocoder_block()
    model.graph.output.add().CopyFrom(onnx.helper.make_tensor_value_info("r0", 1, None))
    fused, feeds = fuse_templates(model), make_vocoder_feeds(1, 9)
    assert not any("Transpose" in types for types in get_fused_op_types(fused))
    assert_outputs_match(run_unmodified(fused, feeds), run_unmodified(model, feeds))


def test_fuse_checks_the_channels_last_kernels():
    runner = Runner(make_vocoder_block())
    fusions = CandidateFinder(runner.source).find_template_groups("float32")
    assert len(fusions) == 4
    assert not find_incorrect_groups(runner, fusions, make_vocoder_feeds(1, 50), lambda *_: None)


def test_normalization_and_transposes_are_absorbed():
    constants = {name: random_normal(24) + index for index, name in enumerate("som")}
    constants |= {"w": random_normal(24, 8, 3, 3), "v": np.abs(random_normal(24))}
    nodes = """
        t = Transpose<perm=[0, 3, 1, 2]>(x)  c = Conv<pads=[1, 1, 1, 1]>(t, w)
        z = BatchNormalization<epsilon=0.01>(c, s, o, m, v)  r = Relu(z)
        y = Transpose<perm=[0, 2, 3, 1]>(r)
    """
    feeds = {"x": random_normal(2, 9, 11, 8)}
    fused = fuse_templates(model := make_model(nodes, feeds, constants))
    assert len(fused.graph.node) == 1
    assert_outputs_match(run_compiled(fused, feeds), run_unmodified(model, feeds))


def make_wide_layer(weight):
    return make_model("y = Conv<pads=[1, 1]>(x, w)", {"x": "float[1,128,t]"}, {"w": weight})


def test_an_infinite_weight_affects_only_its_channel():
    weight, feeds = random_normal(128, 128, 3), {"x": random_normal(1, 128, 50)}
    weight[5, 7, 1] = np.inf
    fused = fuse_templates(model := make_wide_layer(weight))
    assert get_tile_sizes(fused) != [1]
    assert_outputs_match(run_compiled(fused, feeds), run_unmodified(model, feeds))


def test_an_input_shorter_than_the_kernel_fails():
    session = ortlab.Session(fuse_templates(make_wide_layer(random_normal(128, 128, 7))))
    for length in 2, 4:
        with pytest.raises(ortlab.OrtlabError):
            session.run(None, {"x": random_normal(1, 128, length)})


def test_bfloat16_rounds_only_where_the_cpu_has_the_instructions():
    model, feeds = make_wide_layer(random_normal(128, 128, 1)), {"x": random_normal(1, 128, 50)}
    (actual,) = run_compiled(fuse_templates(model, "bfloat16"), feeds)
    (expected,) = run_unmodified(model, feeds)
    assert_outputs_match([actual], [expected], 5e-2)
    assert (np.abs(actual - expected).max() > 1e-3) == get_host_target().has_bfloat16_products


def test_an_exported_library_runs_a_winograd_convolution(tmp_path):
    model, feeds = make_wide_layer(random_normal(128, 128, 3)), {"x": random_normal(1, 128, 99)}
    fused, options = fuse_templates(model), onnxruntime.SessionOptions()
    baseline = "x86-64-v3" if platform.machine() == "x86_64" else None
    library = ortlab.export(fused, tmp_path / "lib.so", baseline=baseline)
    options.register_custom_ops_library(str(library.path))
    session = onnxruntime.InferenceSession(fused.SerializeToString(), options)
    assert get_tile_sizes(fused) != [1]
    assert_outputs_match(session.run(None, feeds), run_unmodified(model, feeds))
