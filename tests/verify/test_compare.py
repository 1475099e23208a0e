import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, OrtlabError
from ortlab.verify import incremental_runner
from tests.support import download_minilm, download_model

FEEDS = {"x": np.array([0.5, -1, 2], "f4")}


def parse_model(body, outputs="float[3] y", inputs="float[3] x"):
    header = '<ir_version: 9, opset_import: ["": 18, "compared": 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")


@pytest.fixture(scope="module")
def token_feeds():
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 12))
    mask = np.ones_like(ids)
    mask[1, 3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


@pytest.mark.slow
def test_a_bug_injected_into_the_fourth_layer_of_minilm_is_found(token_feeds):
    @ortlab.op(domain="compared")
    def Softmax2(
        x: Float[..., "n"], *, axis: int = -1, temperature: float = 1.0
    ) -> Float[..., "n"]:
        weights = np.exp(x - x.max(-1, keepdims=True)) ** temperature
        return weights / weights.sum(-1, keepdims=True)

    model = onnx.load(download_minilm())
    model.opset_import.add(domain="compared", version=1)
    nodes = [node for node in model.graph.node if node.op_type == "Softmax"]
    for node in nodes:
        node.op_type, node.domain = "Softmax2", "compared"
    correct = ortlab.compare(download_minilm(), model, token_feeds)
    assert (correct.first, correct.first_nan) == (None, None)
    assert len(correct.tensors) == len(model.graph.node)

    nodes[3].attribute.append(onnx.helper.make_attribute("temperature", 1.002))
    faulty = ortlab.compare(download_minilm(), model, token_feeds)
    assert faulty.first == "/encoder/layer.3/attention/self/Softmax"
    error = next(record for record in faulty.tensors if record.differs)
    a, b = faulty.values(error.tensor)
    assert error.absolute == np.abs(a - b).max()


@settings(max_examples=20)
@given(st.lists(st.integers(0, 100), min_size=1, max_size=12), st.integers(1, 5), st.data())
def test_the_changed_node_of_any_graph_is_first_for_any_step_size(predecessors, step_size, data):
    def make_chain(faulty_index):
        lines = ["t0 = Identity(x)"]
        for i, predecessor in enumerate(predecessors, 1):
            op = "Sub" if i == faulty_index else "Add"
            lines.append(f'["n{i}"] t{i} = {op}(t{i - 1}, t{predecessor % i})')
        return parse_model("\n".join(lines), f"float[3] t{len(predecessors)}")

    faulty_index = data.draw(st.integers(1, len(predecessors)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(incremental_runner, "_STEP_NODES", step_size)
        assert (
            ortlab.compare(make_chain(None), make_chain(faulty_index), FEEDS).first
            == f"n{faulty_index}"
        )


def test_one_model_under_two_kernels_keeps_the_current_kernel():
    @ortlab.op(domain="compared")
    def Twice(x: Float[...]) -> Float[...]:
        return 2 * x

    Twice.native("KERNEL { *out = x * x; }", name="wrong")
    Twice.native("KERNEL { *out = x + x; }", name="right")
    session = ortlab.Session(parse_model('a = Abs(x) ["twice"] b = compared.Twice(a) y = Neg(b)'))
    assert (
        ortlab.compare(session, session, FEEDS, kernels={Twice: ("numpy", "right")}).first is None
    )
    comparison = ortlab.compare(session, session, FEEDS, kernels={Twice: ("numpy", "wrong")})
    assert repr(comparison) == (
        "The models first part at Twice node 'twice', in tensor 'b'; 3 tensors compared."
    )
    assert [value.tolist() for value in comparison.values("b")] == [[1, 2, 4], [0.25, 1, 4]]
    assert session.run(None, FEEDS)[0].tolist() == [-1, -2, -4]
    with pytest.raises(OrtlabError, match="It has numpy, wrong, right"):
        ortlab.compare(session, session, FEEDS, kernels={Twice: ("numpy", "fast")})


def test_the_node_that_produces_a_nan_is_found_even_if_its_tensor_is_not_shared():
    correct = parse_model('["size"] a = Abs(x) ["last"] y = Neg(a)')
    faulty = parse_model('["root"] r = Sqrt(x) ["square"] a = Mul(r, r) ["last"] y = Neg(a)')
    comparison = ortlab.compare(correct, faulty, FEEDS)
    assert (comparison.first, comparison.first_nan, comparison.nans) == (
        "size",
        "root",
        (None, "root"),
    )
    assert repr(comparison).splitlines() == [
        "The models first part at Abs node 'size' ('square' in the second), in tensor 'a'; "
        "2 tensors compared.",
        "In the second, node 'root' makes the first NaN.",
    ]
    self_comparison = ortlab.compare(faulty, faulty, FEEDS)
    assert (self_comparison.first, self_comparison.first_nan) == (None, "root")


def test_a_nan_in_the_feeds_is_attributed_to_no_node():
    model = parse_model("y = Neg(x)")
    assert ortlab.compare(model, model, {"x": np.full(3, np.nan, "f4")}).first_nan is None


def test_a_change_of_shape_or_of_one_integer_is_a_difference():
    def find_first_difference(a, b, output):
        return ortlab.compare(parse_model(a, output), parse_model(b, output), FEEDS).first

    assert (
        find_first_difference('["n"] y = Neg(x)', "y = Concat<axis = 0>(x, x)", "float[?] y") == "n"
    )
    template = '["n"] y = Constant<value_int = {}>()'
    assert (
        find_first_difference(template.format(2**60), template.format(2**60 + 1), "int64 y") == "n"
    )


def test_the_tolerance_follows_the_narrowest_type_and_can_be_set():
    def make_scaled_model(factor, to):
        return parse_model(
            f"""k = Constant<value_float = {factor}>() narrow = Cast<to = {to}>(x)
            wide = Cast<to = 1>(narrow) ["scale"] y = Mul(wide, k)""".replace(
                "k", f"k{int(factor > 1)}"
            )
        )

    assert (
        ortlab.compare(make_scaled_model(1.0, 1), make_scaled_model(1.003, 1), FEEDS).first
        == "scale"
    )
    assert (
        ortlab.compare(
            make_scaled_model(1.0, 1), make_scaled_model(1.003, 1), FEEDS, tolerance=0.01
        ).first
        is None
    )
    assert (
        ortlab.compare(make_scaled_model(1.0, 10), make_scaled_model(1.003, 10), FEEDS).first
        is None
    )


@pytest.mark.parametrize("padding", [-1e9, 1e9, 3e38])
def test_padding_does_not_hide_an_error_in_other_elements(padding):
    a, b = (
        parse_model(f'k{k} = Constant<value_float = {k}.0>() ["n"] y = Add(x, k{k})') for k in "12"
    )
    assert ortlab.compare(a, b, {"x": np.array([1, 2, padding], "f4")}).first == "n"


def test_dropout_in_training_uses_the_same_mask_in_both_models():
    model = parse_model(
        "r = Constant<value_float = 0.5>() on = Constant<value = bool {1}>() y = Dropout(x, r, on)",
        "float[n] y",
        "float[n] x",
    )
    comparison = ortlab.compare(model, model, {"x": np.ones(200, "f4")})
    assert comparison.first is None and set(comparison.values("y")[0]) == {0, 2}


def test_errors_name_invalid_arguments():
    model = parse_model("y = Neg(x)")
    assert ortlab.compare(model, model, FEEDS, tolerance=np.float32(0.1)).first is None
    with pytest.raises(OrtlabError, match=r"Cannot compare the model\. Nothing produces 'q'"):
        ortlab.compare(model, parse_model("y = Add(x, q)"), FEEDS)
    with pytest.raises(OrtlabError, match="keys of `kernels` are ops"):
        ortlab.compare(model, model, FEEDS, kernels={"Neg": ("a", "b")})


def test_sequences_subgraphs_strings_and_random_ops_pass_between_steps(monkeypatch):
    monkeypatch.setattr(incremental_runner, "_STEP_NODES", 1)
    body = """noise = RandomNormalLike(x)
        words = Cast<to = 8>(x)
        back = Cast<to = 1>(words)
        empty = SequenceEmpty()
        trips = Constant<value_int = 2>()
        ["loop"] filled = Loop(trips, "", empty) <body = step (int64 i, bool go, seq(float[]) s)
            => (bool on, seq(float[]) t) {{
            on = Identity(go) mixed = {}(noise, back) t = SequenceInsert(s, mixed)
        }}>
        y = ConcatFromSequence<axis = 0>(filled)"""
    a, b = (parse_model(body.format(op), "float[6] y") for op in ("Add", "Mul"))
    assert ortlab.compare(a, a, FEEDS).first is None
    assert ortlab.compare(a, b, FEEDS).first == "loop"


def test_an_optional_input_may_be_omitted_and_an_initializer_overridden():
    body = "has = OptionalHasElement(maybe) k = Cast<to = 1>(has) a = Add(x, k) y = Mul(a, w)"
    model = parse_model(body, inputs="float[3] x, optional(float[3]) maybe, float[1] w = {2}")
    assert ortlab.compare(model, model, FEEDS).values("y")[0].tolist() == [1, -2, 4]
    feeds = {**FEEDS, "maybe": FEEDS["x"], "w": np.full(1, 10, "f4")}
    assert ortlab.compare(model, model, feeds).values("y")[0].tolist() == [15, 0, 30]


def test_external_weights_are_read_per_submodel(tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        model = parse_model('s = Abs(x) ["product"] y = MatMul(s, w)', "float[400] y")
        weights = onnx.numpy_helper.from_array(np.full((3, 400), value, "f4"), "w")
        model.graph.initializer.append(weights)
        onnx.save(model, tmp_path / f"{name}.onnx", save_as_external_data=True, location=name)
    assert ortlab.compare(tmp_path / "a.onnx", tmp_path / "b.onnx", FEEDS).first == "product"


def test_the_models_are_not_changed():
    model = parse_model("y = RandomUniformLike(x)")
    before = model.SerializeToString()
    ortlab.compare(model, model, FEEDS)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    "feeds", [{}, {"x": np.zeros(3)}, {"x": np.zeros(4, "f4")}, {**FEEDS, "z": FEEDS["x"]}], ids=str
)
def test_invalid_feeds_report_the_expected_type(feeds):
    model = parse_model("y = Neg(x)")
    with pytest.raises(OrtlabError, match=r"float32\[3\]"):
        ortlab.compare(model, model, feeds)


def test_models_without_shared_tensors_are_rejected():
    other = parse_model("z = Neg(x) w = Abs(x)", "float[3] z, float[3] w")
    with pytest.raises(OrtlabError, match="no tensor of the same name"):
        ortlab.compare(parse_model("y = Neg(x)"), other, FEEDS)


def test_a_renamed_output_is_compared_and_an_extra_one_is_reported():
    model = parse_model('a = Abs(x) ["last"] y = Neg(a)')
    comparison = ortlab.compare(
        model, parse_model('["last"] y = Neg(a) a = Abs(x) z = Exp(y)', "float[3] z"), FEEDS
    )
    assert comparison.first == "last"
    assert comparison.values("y")[1] == pytest.approx(np.exp(-np.abs(FEEDS["x"])))
    extended = parse_model("a = Abs(x) y = Neg(a) z = Exp(y)", "float[3] y, float[3] z")
    assert repr(ortlab.compare(model, extended, FEEDS)).splitlines() == [
        "The models agree on the 2 tensors that they share.",
        "Outputs of the second that were not compared: z.",
    ]


KOKORO_SCRIPT = """
import pathlib, re, sys
import numpy as np
import ortlab
from ortlab.verify import compare

session = ortlab.Session(sys.argv[1])
random = np.random.default_rng(0)
feeds = {
    "input_ids": random.integers(1, 100, (1, 40)),
    "style": random.normal(0, 0.1, (1, 256)).astype("f4"),
    "speed": np.ones(1, "f4"),
}
sizes, compute_distance = [], compare.compute_distance
compare.compute_distance = lambda a, b: sizes.append(a.nbytes + b.nbytes) or compute_distance(a, b)
status = pathlib.Path("/proc/self/status")
read_peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1])
status.with_name("clear_refs").write_text("5")  # Resets the peak RSS after loading the model.
before = read_peak()
assert ortlab.compare(session, session, feeds).first is None
print(sum(sizes), read_peak() - before)
"""


@pytest.mark.slow
def test_memory_stays_bounded_on_kokoro():
    path = download_model("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    result = subprocess.run(
        [sys.executable, "-c", KOKORO_SCRIPT, path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    compared, growth = map(int, result.stdout.split())
    assert growth < 500e6 < compared / 3
