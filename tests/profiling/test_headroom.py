"""Costs, machine limits and the headroom ranking."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float
from ortlab.cli.profile_report import print_profile
from ortlab.profiling.roofline import machine_limits
from ortlab.transforms.headroom import rank_headroom
from tests.fusion.support import fuse_templates, make_model
from tests.profiling.planted_chain import CHAIN, make_recorded_profile
from tests.profiling.sleep_op import make_thread_options, parse_graph


def profile_graph(text, weights=None, runs=1, **feeds):
    model = parse_graph(text)
    for name, shape in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f4"), name))
    options = make_thread_options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    feeds = {name: np.ones(v, "f4") if isinstance(v, tuple) else v for name, v in feeds.items()}
    return ortlab.Session(model, options).profile(feeds, runs=runs)


@pytest.mark.parametrize(
    ("node", "x", "w", "flops", "element_count"),
    [
        ("MatMul(x, w)", (2, 5, 40), (40, 30), 2 * 10 * 40 * 30, 400 + 1200 + 300),
        ("MatMul(w, x)", (40,), (30, 40), 2 * 40 * 30, 40 + 1200 + 30),
        ("Gemm<transA = 1>(x, w)", (40, 5), (40, 30), 2 * 5 * 40 * 30, 200 + 1200 + 150),
        ("Conv<group = 2>(x, w)", (1, 4, 9), (6, 2, 3), 2 * 42 * 6, 36 + 36 + 42),
        ("ConvTranspose(x, w)", (1, 4, 9), (4, 2, 3), 2 * 36 * 6, 36 + 24 + 22),
        ('Einsum<equation = "...ij,kj->...ik">(x, w)', (2, 3, 4), (5, 4), 2 * 120, 24 + 20 + 30),
        ("Add(x, w)", (7, 3), (3,), 21, 21 + 3 + 21),
        ("Mul(x, x)", (7, 3), None, 21, 21 + 21),
        ("ReduceSum(x)", (7, 3), None, 21, 21 + 1),
        ("MaxPool<kernel_shape = [3]>(x)", (1, 2, 9), None, 3 * 14, 18 + 14),
        ("Transpose(x)", (7, 3), None, 0, 21 + 21),
        ("Flatten(x)", (7, 3, 2), None, 0, 0),
    ],
)
def test_flops_and_bytes_match_the_textbook_counts(node, x, w, flops, element_count):
    text = f"g (float{list(x)} x) => (y) {{ y = {node} }}"
    (record,) = profile_graph(text, {"w": w} if w else {}, x=x).nodes
    assert (record.flops, record.bytes) == (flops, 4 * element_count)
    assert record.limit_seconds > 0 and record.cost_note is None
    assert record.headroom_seconds == max(record.seconds - record.limit_seconds, 0)


@settings(max_examples=10)
@given(st.tuples(*[st.integers(0, 40)] * 3))
def test_a_product_is_counted_for_any_shape(sizes):
    m, k, n = sizes
    text = "g (float[m, k] a, float[k, n] b) => (y) { y = MatMul(a, b) }"
    (record,) = profile_graph(text, a=(m, k), b=(k, n)).nodes
    assert (record.flops, record.bytes) == (2 * m * k * n, 4 * (m * k + k * n + m * n))


def test_a_lookup_reads_only_its_rows():
    text = "g (int64[2] i) => (y) { y = Gather(w, i) }"
    (record,) = profile_graph(text, {"w": (1000, 8)}, i=np.array([1, 5])).nodes
    assert record.bytes == 16 + 64 + 64


def test_an_op_without_a_cost_model_says_so_and_ranks_last():
    @ortlab.op(domain="naps")
    def Opaque(x: Float[...]) -> Float[...]:
        return x

    text = 'g (float[8] x) => (y) { ["own"] t = naps.Opaque(x) y = Neg(t) }'
    profile = profile_graph(text, x=(8,))
    record = profile.node("own")
    assert (record.cost_note, record.bytes) == ("no cost model", 64)
    assert record.flops is record.limit_seconds is record.headroom_seconds is None
    assert [row.label for row in rank_headroom(profile)[-2:]] == ["own", "Opaque"]


def test_a_loop_counts_every_call_unless_its_shapes_vary():
    text = """g (float[4] x, int64 n) => (float[k] y) {
        ["loop"] y = Loop(n, "", x) <body = step (int64 i, bool go, float[m] a)
            => (bool on, float[k] b) {
            on = Identity(go)
            ["fixed"] t = Abs(x)
            ["growing"] b = Concat<axis = 0>(a, t)
        }>
    }"""
    profile = profile_graph(text, x=(4,), n=np.array(3))
    assert (profile.node("fixed").flops, profile.node("fixed").bytes) == (12, 96)
    assert profile.node("growing").cost_note == "its shapes vary between calls"
    assert profile.node("loop").cost_note == "no cost model"


def test_a_generation_loop_uses_the_shapes_of_most_steps():
    session = ortlab.Session(parse_graph("g (float[n] x) => (y) { y = Neg(x) }"))

    def generate(session):
        for size in (100, 5, 5, 5):
            session.run(None, {"x": np.ones(size, "f4")})

    assert session.profile(generate, runs=1).nodes[0].flops == 5


def test_a_fused_node_costs_its_body_without_the_intermediate_tensors():
    text = "g (float[64, 64] x) => (y) { a = Neg(x) b = Mul(a, x) y = Add(b, a) }"
    fused = ortlab.fuse(parse_graph(text))
    (record,) = ortlab.Session(fused).profile({"x": np.ones((64, 64), "f4")}, runs=1).nodes
    assert (record.flops, record.bytes) == (3 * 4096, 2 * 4 * 4096)


def test_a_fused_product_costs_its_packed_weight_and_its_epilogue():
    weights = {"w": np.ones((40, 30), "f4")}
    model = make_model("p = MatMul(x, w)  y = Relu(p)", {"x": "float[?, 40]"}, weights)
    session = ortlab.Session(fuse_templates(model))
    (record,) = session.profile({"x": np.ones((5, 40), "f4")}, runs=1).nodes
    assert (record.flops, record.bytes) == (2 * 5 * 40 * 30 + 150, 4 * (200 + 1200 + 150))


def test_a_planted_chain_heads_the_ranking_and_a_slower_product_does_not():
    profile = make_recorded_profile()
    product, rows = profile.nodes[0], rank_headroom(profile)
    assert (product.name, product.bound) == ("product", "compute")
    assert (rows[0].kind, rows[0].sources, rows[0].estimate.bound) == ("chain", CHAIN, "memory")
    assert rows[0].seconds < product.seconds
    assert rows[0].estimate.bytes == 2 * profile.feeds["x"].nbytes
    assert rows[0].estimate.headroom_seconds > 3 * product.headroom_seconds


def test_a_chain_keeps_the_traffic_of_a_tensor_that_is_used_outside_it():
    text = "g (float[8, 8] x) => (y, z) { a = Neg(x) y = Abs(a) z = Det(a) }"
    (chain,) = (row for row in rank_headroom(profile_graph(text, x=(8, 8))) if row.kind == "chain")
    assert (chain.label, chain.estimate.bytes) == ("Neg + Abs", 3 * 256)


def test_repeated_chains_share_a_row():
    text = """g (float[8, 8] x) => (y) {
        a = Neg(x) b = Abs(a) c = MatMul(b, x) d = Neg(c) y = Abs(d)
    }"""
    rows = rank_headroom(profile_graph(text, x=(8, 8)))
    (chain,) = (row for row in rows if row.kind == "chain")
    assert (chain.instance_count, len(chain.nodes), len(chain.sources)) == (2, 4, 2)
    assert (chain.estimate.flops, chain.estimate.bytes) == (4 * 64, 4 * 256)


@pytest.mark.parametrize(("slow_factor", "is_busy"), [(1.1, False), (3, True)])
def test_runs_that_disagree_widely_are_reported(slow_factor, is_busy):
    profile = make_recorded_profile([int(1e7 * slow_factor ** (run % 2)) for run in range(6)])
    assert ("machine was busy" in (profile.load_warning or "")) == is_busy


@pytest.mark.parametrize("is_disturbed", [False, True])
def test_only_an_undisturbed_measurement_is_stored(is_disturbed, monkeypatch, tmp_path):
    monkeypatch.setenv("ORTLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine_limits, "_measurements", {})
    monkeypatch.setattr(machine_limits, "_MAX_MEDIAN_RATIO", np.inf)
    monkeypatch.setattr(machine_limits, "_MIN_CPU_SHARE", np.inf if is_disturbed else 0)
    limits = machine_limits.MachineLimits(1)
    rate = limits.get_peak_rate("float32")
    assert limits.is_disturbed == is_disturbed and limits.get_peak_rate("float32") == rate
    machine_limits._measurements.clear()
    assert len(list(tmp_path.iterdir())) == (not is_disturbed)
    assert is_disturbed or limits.get_peak_rate("float32") == rate


@pytest.mark.parametrize("arithmetic_type", ["int8", "float64"])
def test_each_arithmetic_type_has_a_peak(arithmetic_type):
    assert 0 < machine_limits.MachineLimits(1).get_peak_rate(arithmetic_type) < np.inf


def test_the_command_line_prints_the_ranking(capsys):
    print_profile(make_recorded_profile(), top=2)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-3:] == [
        "headroom time limit bound FLOPs bytes GFLOP/s GB/s where",
        "938 µs 1.08 ms 142 µs memory 6.29e+06 8.39e+06 5.8 7.8 chain "
        "Neg + Mul + Sub + Abs + Mul + Relu",
        "135 µs 2.20 ms 2.06 ms compute 2.68e+08 3.15e+06 122.0 1.4 node product",
    ]
