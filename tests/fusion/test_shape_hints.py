"""A fused model equals the unfused one on inputs whose shapes contradict its annotations."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab.compiler import FUSED_DOMAIN
from ortlab.transforms.fusion import serialization
from tests.fusion.support import (
    assert_close,
    fuse_all,
    get_fused_op_types,
    parse_model,
    random_normal,
    run_unmodified,
)

# Two groups: one with outputs of different sources, and one with a reduction over a shared `n`.
REPEATED_NAMES = """g (float[batch,n] x, float[batch,n] gate)
    => (float[?,?] y, int64[2] gate_shape, float[?,?] a, float[?,?] z, float[?,?] total)
    <int64[1] last = {1}> {
    a = Sigmoid(gate)  c = Mul(a, x)  y = Tanh(c)  gate_shape = Shape(a)
    d = Abs(gate)  total = ReduceSum(d, last)  e = Add(x, d)  z = Softmax(e) }"""
# The ranks of `u` and `v` are known from value_info alone, and axis 1 is the last only at rank 2.
DECLARED_RANKS = """g (float[k] x, int64[r] x_shape, float[l] w, int64[s] w_shape)
    => (float[] y, float[] z) <float[m,64] u, float[m,64] v, int64[1] axis = {1}> {
    u = Reshape(x, x_shape)  v = Reshape(w, w_shape)
    a = Exp(u)  b = ReduceSum(a, axis)  y = Div(a, b)
    c = Sin(v)  d = Neg(c)  z = ReduceMax<keepdims=0>(d, axis) }"""
HOSTS = ["session", "pickled", "register", "library"]
SEEDED = settings(max_examples=25, derandomize=True, deadline=None)


def run_unannotated(text, feeds):
    """Run the unfused model without annotations, whose buffer reuse could fail the run."""
    model = parse_model(text)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return run_unmodified(model, feeds)


@pytest.fixture(scope="module")
def open_fused(tmp_path_factory):
    """Return a function that maps a model's text and a host to a session of the fused model."""
    sessions = {}

    def create_session(model, host):
        if host == "session":
            return ortlab.Session(model)
        if host == "pickled":
            return pickle.loads(pickle.dumps(ortlab.Session(model)))
        if host == "register":
            options = ortlab.register(model=model)
        else:
            path = tmp_path_factory.mktemp("library") / "libfused.so"
            ortlab.export(model, path)
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library(str(path))
        options.log_severity_level = 4
        del model.functions[:]  # So that only the fused ops can run the groups.
        return onnxruntime.InferenceSession(model.SerializeToString(), options)

    def get_session(text, host):
        if (text, host) not in sessions:
            sessions[text, host] = create_session(fuse_all(parse_model(text)), host)
        return sessions[text, host]

    return get_session


def test_the_models_are_fused_on_their_annotations():
    assert get_fused_op_types(fuse_all(parse_model(REPEATED_NAMES))) == [
        ["Sigmoid", "Mul", "Tanh"],
        ["Abs", "ReduceSum", "Add", "Softmax"],
    ]
    assert get_fused_op_types(fuse_all(parse_model(DECLARED_RANKS))) == [
        ["Exp", "ReduceSum", "Div"],
        ["Sin", "Neg", "ReduceMax"],
    ]


@pytest.mark.parametrize("host", HOSTS)
@SEEDED
@given(
    sizes=st.tuples(st.sampled_from([0, 2, 5]), st.sampled_from([3, 64])),
    is_broadcast=st.tuples(*[st.booleans()] * 4),
)
def test_equal_dimension_names_may_have_different_sizes(open_fused, host, sizes, is_broadcast):
    dims = [1 if flag else size for size, flag in zip(sizes * 2, is_broadcast, strict=True)]
    feeds = {"x": random_normal(*dims[:2]), "gate": random_normal(*dims[2:]) + 1}
    expected = run_unannotated(REPEATED_NAMES, feeds)
    assert_close(open_fused(REPEATED_NAMES, host).run(None, feeds), expected)


@pytest.mark.parametrize("host", HOSTS)
@SEEDED
@given(shapes=st.tuples(*[st.lists(st.sampled_from([1, 3, 64]), min_size=2, max_size=3)] * 2))
def test_value_info_may_declare_the_wrong_rank_and_size(open_fused, host, shapes):
    feeds = {}
    for name, shape in zip("xw", shapes, strict=True):
        feeds |= {name: random_normal(*shape).ravel(), f"{name}_shape": np.int64(shape)}
    expected = run_unannotated(DECLARED_RANKS, feeds)
    assert_close(open_fused(DECLARED_RANKS, host).run(None, feeds), expected)


def test_only_contradicting_shapes_bypass_the_kernel(open_fused):
    session = open_fused(REPEATED_NAMES, "session")

    def count_kernel_nodes(gate):
        profile = session.profile({"x": random_normal(4, 64), "gate": gate}, runs=1)
        return sum(bool(node.batches) for node in profile.nodes)

    assert (count_kernel_nodes(random_normal(4, 64)), count_kernel_nodes(random_normal(1, 64))) == (
        2,
        0,
    )


def test_concurrent_first_calls_share_a_fallback():
    model = parse_model(REPEATED_NAMES)
    session, feeds = (
        ortlab.Session(fuse_all(model)),
        {"x": random_normal(4, 8), "gate": random_normal(1, 8)},
    )
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: session.run(None, feeds), range(8)):
            assert_close(actual, run_unannotated(REPEATED_NAMES, feeds))


def test_shapes_that_do_not_broadcast_fail_as_in_the_unfused_model(open_fused):
    with pytest.raises(ortlab.OrtlabError, match="broadcast"):
        open_fused(REPEATED_NAMES, "session").run(
            None, {"x": random_normal(4, 8), "gate": random_normal(3, 8)}
        )


@pytest.mark.parametrize("host", ["session", "register"])
def test_an_output_does_not_reuse_an_input_that_may_be_smaller(open_fused, host):
    text = """g (float[batch,n] x, float[batch,n] gate) => (float[?,?] y) {
        a = CumSum(gate, zero)  b = Mul(a, x)  c = Sin(b)  y = CumSum(c, zero) }"""
    text = text.replace("y) {", "y) <int64 zero = {0}> {")
    feeds = {"x": random_normal(4, 64), "gate": random_normal(1, 64)}
    assert_close(open_fused(text, host).run(None, feeds), run_unannotated(text, feeds))


def test_an_input_is_still_reused_when_no_hint_is_involved():
    model = fuse_all(
        parse_model("""g (float[batch,64] x, float[batch,64] other, float[64] w) => (float[?,?] y)
        <int64 zero = {0}> { a = CumSum(x, zero)  b = Mul(a, w)  y = Sin(b) }""")
    )
    ortlab.Session(model)
    definition = ortlab.registry.find_definition(FUSED_DOMAIN, model.functions[0].name)
    assert definition.signature.inplace == ((0, 0),)


@pytest.mark.parametrize(
    ("text", "region", "inputs"),
    [
        (
            REPEATED_NAMES,
            ortlab.Region(["x", "gate"], ["y", "a"]),
            [random_normal(4, 8), random_normal(1, 8)],
        ),
        (DECLARED_RANKS, ortlab.Region(["u"], ["y"]), [random_normal(2, 3, 64)]),
    ],
    ids=["names", "ranks"],
)
def test_an_extracted_op_rejects_shapes_that_contradict_a_hint(text, region, inputs, tmp_path):
    path = tmp_path / "cell.py"
    path.write_text(ortlab.extract(parse_model(text), region))
    namespace = {"__name__": "cell"}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    (op,) = (value for value in namespace.values() if isinstance(value, ortlab.Op))
    with pytest.raises(ortlab.OrtlabError, match="does not fit"):
        op(*inputs)


@pytest.mark.parametrize("host", ["session", "register"])
def test_buffer_reuse_between_equally_named_shapes_does_not_fail_the_run(open_fused, host):
    # `a` is free by the time that the group needs a buffer for `d`, which is larger.
    text = """g (float[batch,n] x, float[batch,n] gate) => (float[?,?] y) <int64 zero = {0}> {
        a = CumSum(gate, zero)  b = CumSum(a, zero)  c = Mul(b, x)  d = Sin(c)
        y = CumSum(d, zero) }"""
    feeds = {"x": random_normal(4, 64), "gate": random_normal(1, 64)}
    assert_close(open_fused(text, host).run(None, feeds), run_unannotated(text, feeds))


def test_a_saved_model_that_overwrites_a_smaller_input_runs(monkeypatch):
    """Earlier files mark an input as ReadWrite on the strength of dimension names."""
    monkeypatch.setattr(serialization, "_may_be_broadcast", lambda *_: False)
    text = """g (float[batch,n] x, float[batch,n] gate) => (float[?,?] y) <int64 zero = {0}> {
        a = CumSum(gate, zero)  b = Mul(a, x)  c = Sin(b)  y = CumSum(c, zero) }"""
    fused, feeds = (
        fuse_all(parse_model(text)),
        {"x": random_normal(4, 64), "gate": random_normal(1, 64)},
    )
    assert "ReadWrite" in fused.functions[0].doc_string
    assert_close(ortlab.Session(fused).run(None, feeds), run_unannotated(text, feeds))
