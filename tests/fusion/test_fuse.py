"""`fuse`: grouping, rejection and reporting. No result here depends on a real timing."""

import logging

import numpy as np
import onnx
import pytest

import ortlab
from ortlab.compiler.frontend.onnx import onnx_lowering
from ortlab.engine import Runner
from ortlab.transforms.fusion import evaluation, selection
from ortlab.transforms.fusion import fuse as fusing
from tests.fusion.support import (
    assert_close,
    fuse_all,
    get_fused_op_types,
    parse_model,
    random_normal,
    run_unmodified,
)
from tests.support import download_minilm

LAYER = "a{0} = Mul({1}, k{0})  b{0} = Sin(a{0})  c{0} = Add({1}, b{0})  {2} = MatMul(c{0}, w)"
LAYERS = f"""g (float[m,64] x, float[64,64] w) => (float[m,64] y)
    <float k1 = {{0.5}}, float k2 = {{0.25}}> {{
    h0 = MatMul(x, w)  {LAYER.format(1, "h0", "h1")}  {LAYER.format(2, "h1", "y")} }}"""
FEEDS = {"x": random_normal(300, 64), "w": random_normal(64, 64) / 8}


@pytest.fixture
def times(monkeypatch):
    """Keep the real runs, but report 1 ms per node, or the time that the test sets."""
    settings = {"fused": 1e-3, "between nodes": 0.0, "kernel counts": []}
    measure_real_times = evaluation.measure_node_times

    def get_node_time(name):
        return settings.get(name) or (settings["fused"] if name.endswith("/fused") else 1e-3)

    def measure_node_times(*arguments, **keywords):
        results = measure_real_times(*arguments, **keywords)
        return [{name: get_node_time(name) for name in result} for result in results]

    def sample_run(session, feeds):
        session.run(None, feeds)
        settings["kernel counts"].append(kernel_count := len(session.bindings))
        return [(5e-3 + settings["between nodes"]) if kernel_count else 9e-3]

    monkeypatch.setattr(evaluation, "measure_node_times", measure_node_times)
    monkeypatch.setattr(evaluation, "_sample_run", sample_run)
    monkeypatch.setattr(evaluation, "_MAX_ROUNDS", 2)
    return settings


def test_repeated_layers_share_a_kernel_and_the_model_is_not_changed(capsys):
    model = parse_model(LAYERS)
    before = model.SerializeToString()
    fused = ortlab.fuse(model)
    assert model.SerializeToString() == before
    assert get_fused_op_types(fused) == [["Mul", "Sin", "Add"]] * 2
    assert capsys.readouterr().out.startswith("Fused 6 nodes into 2 groups (1 kernel).\n")
    onnx.checker.check_model(fused, full_check=True)
    assert_close(ortlab.Session(fused).run(None, FEEDS), run_unmodified(model, FEEDS), atol=1e-4)
    assert get_fused_op_types(ortlab.fuse(fused)) == get_fused_op_types(fused)


def test_only_dead_inputs_are_overwritten_in_place():
    def get_inplace_pairs(text):
        (function,) = (fused := fuse_all(model := parse_model(text))).functions
        assert_close(
            ortlab.Session(fused).run(None, FEEDS), run_unmodified(model, FEEDS), atol=1e-4
        )
        return ortlab.registry.find_definition(function.domain, function.name).signature.inplace

    text = """g (float[m,64] x, float[64,64] w) => (float[m,64] y) {{
        h = MatMul(x, w)  a = Sin({})  b = Exp(a)  y = Gemm(b, w, {}) }}"""
    assert get_inplace_pairs(text.format("h", "x")) == ((0, 0),)
    assert (
        get_inplace_pairs(text.format("h", "h")) == get_inplace_pairs(text.format("x", "h")) == ()
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[m] x) => (float[m] y) { y = Sin(x) }", "it saves no pass over memory"),
        ("g (float[8] x) => (float[8] y) { a = Sin(x) y = Exp(a) }", "its tensors are small"),
        ("g (int64[m] x) => (int64[m] y) { a = Neg(x) y = Mul(a, x) }", "it has no floats"),
        ("g (float[m] x) => (float[m] y) { a = Tan(x) y = Exp(a) }", "Tan is not vectorised"),
        ("g (float[m,3] x) => (float[m,3] y) { a = Sin(x) y = Softmax(a) }", "its rows are short"),
        (
            "g (float[m,n] x) => (float[m,n] y) { y = Softmax<axis=0>(x) }",
            "axes other than the last",
        ),
        ("g (string[m] x) => (float[m] y) { y = Cast<to=1>(x) }", "a tensor of string type"),
        (
            "g (float[m,n] x, float[n,n] w) => (float[m,n] y) { a = Gemm(x, w) y = Relu(a) }",
            "ONNX Runtime folds it into FusedGemm",
        ),
    ],
)
def test_without_feeds_heuristics_reject_groups(text, reason, capsys):
    assert not ortlab.fuse(parse_model(text)).functions
    output = capsys.readouterr().out
    assert output.startswith("Fused nothing.") and reason in output


def test_each_decision_is_logged_with_its_reason(caplog):
    model = parse_model("""g (float[m,n] x, float[8] s)
        => (float[m,n] y, float[8] z, float[m,n] p) {
        [sin] a = Sin(x)  [mul] y = Mul(a, x)  [cos] b = Cos(s)  [exp] z = Exp(b)
        [columns] p = Softmax<axis=0>(x) }""")
    with caplog.at_level(logging.DEBUG, logger="ortlab.transforms.fusion"):
        ortlab.fuse(model)
    records = {(record.levelname, record.getMessage()) for record in caplog.records}
    assert records >= {
        ("INFO", "Kept the group ['sin', 'mul']: saves memory traffic"),
        ("INFO", "Rejected the group ['cos', 'exp']: its tensors are small"),
        ("DEBUG", "No loop for Softmax node 'columns': a reduction over axes other than the last"),
    }


def test_a_convolution_keeps_its_activation():
    model = parse_model(
        """g (float[1,16,m,n] x) => (float[1,16,m,n] y) {
            a = Conv<pads=[1,1,1,1]>(x, w)  b = Relu(a)  c = Sin(b)  d = Mul(c, c)  y = Exp(d) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(random_normal(16, 16, 3, 3), "w"))
    assert get_fused_op_types(ortlab.fuse(model)) == [["Sin", "Mul", "Exp"]]


def test_a_residual_sum_joins_a_norm_only_if_the_lengths_must_agree():
    text = """g (float[1,4,n] x, float[4,4,3] w) => (float[1,4,?] y) {{
        a = Conv<pads=[{0},{0}]>(x, w)  b = Add(a, x)
        m = ReduceMean<axes=[2]>(b)  y = Sub(b, m) }}"""
    assert get_fused_op_types(fuse_all(parse_model(text.format(1), 17))) == [
        ["Add", "ReduceMean", "Sub"]
    ]
    shrinking = parse_model(text.format(0), 17)
    fused = fuse_all(shrinking)
    assert get_fused_op_types(fused) == [["Add"], ["ReduceMean", "Sub"]]
    feeds = {
        "x": random_normal(1, 4, 3),
        "w": random_normal(4, 4, 3),
    }  # The convolution gives a length of 1.
    assert_close(
        ortlab.Session(fused).run(None, feeds), run_unmodified(shrinking, feeds), atol=1e-5
    )


def test_a_group_never_creates_a_cycle_or_recomputes_a_broadcast():
    cyclic = "g (float[m,m] x) => (float[m,m] y) { a = Sin(x) b = MatMul(a, a) y = Add(a, b) }"
    assert get_fused_op_types(fuse_all(parse_model(cyclic))) == [["Sin"], ["Add"]]
    broadcast = (
        "g (float[m,n] x, float[m,1] s) => (float[m,n] y) { a = Exp(s) b = Mul(a, x) y = Sin(b) }"
    )
    assert get_fused_op_types(fuse_all(parse_model(broadcast))) == [["Exp"], ["Mul", "Sin"]]


BRANCHES = """g (float[m,64] x, bool c) => (float[m,64] y) { y = If(c) <
    then_branch = t () => (float[m,64] p) { a = Sin(x)  p = Mul(a, x) },
    else_branch = e () => (float[m,64] q) { q = Identity(x) } > }"""


def test_subgraphs_are_fused_only_without_feeds(times, capsys):
    model, feeds = parse_model(BRANCHES), {"x": FEEDS["x"], "c": np.array(True)}
    fused = ortlab.fuse(model)
    assert get_fused_op_types(fused) == [["Sin", "Mul"]]
    assert_close(ortlab.Session(fused).run(None, feeds), run_unmodified(model, feeds))
    assert not get_fused_op_types(ortlab.fuse(model, feeds))
    assert "feeds cannot check it inside an If" in capsys.readouterr().out


def test_with_feeds_a_group_stays_only_if_it_and_the_model_are_faster(times, capsys):
    model = parse_model(LAYERS)
    assert len(get_fused_op_types(ortlab.fuse(model, FEEDS))) == 2
    output = capsys.readouterr().out
    assert "9.00 ms -> 5.00 ms, 1.80x" in output and "6.00 ms -> 2.00 ms  3.0x" in output
    times["between nodes"] = 4.1e-3  # Each group still seems three times as fast.
    assert not get_fused_op_types(ortlab.fuse(model, FEEDS))
    assert "6  the whole model is no faster with it" in capsys.readouterr().out
    times.update({"fused": 3e-3, "between nodes": 0.0})
    assert not get_fused_op_types(ortlab.fuse(model, FEEDS))
    assert "6  it is no faster" in capsys.readouterr().out


def test_wall_time_is_measured_only_for_kept_groups(times):
    model = parse_model(LAYERS.replace("b2 = Sin", "b2 = Cos"))
    times[ortlab.fuse(model).graph.node[1].name] = 3e-3
    assert get_fused_op_types(ortlab.fuse(model, FEEDS)) == [["Mul", "Cos", "Add"]]
    assert times["kernel counts"][-4:] == [0, 1, 1, 0]  # In the order of the interleaved runs.


def test_a_group_that_cannot_be_registered_is_rejected(monkeypatch, capsys):
    def raise_error(_):
        raise ortlab.SignatureError("no room")

    monkeypatch.setattr(selection.fused_ops, "define_fused_op", raise_error)
    assert not get_fused_op_types(ortlab.fuse(parse_model(LAYERS)))
    assert "it does not compile: no room" in capsys.readouterr().out


def test_a_uniform_slowdown_is_normalized():
    before = {f"same{i}": 1.0 + i for i in range(30)} | {"old": 8.0}
    after = {f"same{i}": 1.5 * (1 + i) for i in range(30)} | {"new": 3.0, "same0": 30.0}
    normalized = evaluation.normalize_times(after, before, {"old", "new"})
    assert (normalized["new"], normalized["same9"], normalized["same0"]) == (2, 10, 20)


def test_with_feeds_an_incorrect_group_is_rejected(times, monkeypatch, capsys):
    monkeypatch.setitem(onnx_lowering.OPERATORS, "Cosh", onnx_lowering.OPERATORS["Sinh"])
    model = parse_model(
        "g (float[m,64] x) => (float[m,64] y) { a = Cosh(x) b = Sin(a) y = Cosh(b) }"
    )
    assert not get_fused_op_types(ortlab.fuse(model, {"x": FEEDS["x"]}))
    assert "3  its result differs from ONNX Runtime's" in capsys.readouterr().out


def test_with_feeds_a_group_with_wrong_shape_hints_is_rejected(times, capsys):
    model = parse_model(
        "g (float[m,n] x, float[m,n] z) => (float[m,n] y) { a = Add(x, z) y = Softmax(a) }"
    )
    assert not get_fused_op_types(
        ortlab.fuse(model, {"x": random_normal(3, 40), "z": random_normal(3, 1)})
    )
    assert "these feeds contradict the shapes" in capsys.readouterr().out


def test_invalid_feeds_and_models_raise():
    with pytest.raises(ortlab.ModelError, match="'w'"):
        ortlab.fuse(parse_model(LAYERS), {"x": FEEDS["x"]})
    with pytest.raises(ortlab.ModelError, match=r"Cannot fuse the model.*'nowhere'"):
        ortlab.fuse(parse_model("g (float[m] x) => (float[m] y) { y = Add(x, nowhere) }"))


def test_weights_of_ir_3_and_external_data_models_are_embedded(tmp_path):
    model = parse_model(
        "g (float[m,512] x, float[512] w) => (float[m,512] y) { a = Mul(x, w) y = Sin(a) }", 8
    )
    model.ir_version = 3
    model.graph.initializer.append(onnx.numpy_helper.from_array(random_normal(512), "w"))
    feeds = {"x": random_normal(3, 512)}
    expected = run_unmodified(model, feeds)
    in_memory = ortlab.fuse(model)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    for fused in (in_memory, ortlab.fuse(tmp_path / "m.onnx")):
        assert get_fused_op_types(fused) and [value.name for value in fused.graph.input] == ["x"]
        assert_close(run_unmodified(fused, feeds), expected)


@pytest.mark.slow
def test_minilm_keeps_its_results_and_its_own_fusions():
    report = fusing.fuse_model(download_minilm())
    ids = np.random.default_rng(0).integers(1000, 2000, (2, 19))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    before, after = ortlab.Session(download_minilm()), ortlab.Session(report.model)
    assert_close(after.run(None, feeds), before.run(None, feeds), atol=2e-5)
    assert len(after.get_optimized_model().graph.node) <= len(
        before.get_optimized_model().graph.node
    )


def test_only_an_output_that_was_finite_counts_as_newly_nonfinite():
    finite, infinite = (
        Runner(parse_model(f"g (float[n] x) => (float[n] y) {{ y = {op_type}(x) }}"))
        for op_type in ("Abs", "Reciprocal")
    )
    feeds = {"x": np.float32([1, 0])}
    assert evaluation.has_new_nonfinite_output(finite, infinite, feeds)
    assert not evaluation.has_new_nonfinite_output(infinite, infinite, feeds)
    assert not evaluation.has_new_nonfinite_output(infinite, finite, feeds)
