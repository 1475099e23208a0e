"""onnx's checker and shape inference, and ONNX Runtime's quantizer, on models with custom ops."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from onnx.shape_inference import InferenceError, infer_shapes

import ortlab
from ortlab import DType, Float, Float32, Int64, Tensor
from tests.deployment.support import parse_model, random_floats, run_python

op = ortlab.op(domain="tools")


@op
def Spread(
    x: Float[..., "n"], y: Float[..., "n"] | None = None, *, times: int = 2
) -> tuple[Float[..., "n * times"], Int64["?k", "n"]]:
    return np.tile(x if y is None else x + y, times), np.zeros((1, x.shape[-1]), np.int64)


def infer_intermediate_types(text):
    graph = infer_shapes(parse_model(text, "tools"), check_type=True, strict_mode=True).graph
    types = [value.type for value in graph.value_info if value.name != "z"]
    return [
        re.sub(r"unk__\d+", "?", onnx.helper.printable_type(type_proto)) for type_proto in types
    ]


def test_inference_follows_the_signature():
    body = "=> (float[] z) { a, b = tools.Spread<times = 3>(x, y)  z = Neg(a) }"
    assert infer_intermediate_types(f"g (float[B, 1, N] x, float[S, 4] y) {body}") == [
        "FLOAT, BxSx12",
        "INT64, ?x4",
    ]
    assert infer_intermediate_types(f"g (float[B, N] x, float[C, N] y) {body}") == [
        "FLOAT, ?x?",
        "INT64, ?xN",
    ]
    assert infer_intermediate_types(f"g (float[] x, float[4] y) {body}") == ["FLOAT", "INT64"]


def test_shape_functions_type_attributes_and_redefinition():
    @op
    def Convert(x: Float32, *, to: DType) -> Tensor.of("to"): ...

    text = "g (float[A, 3] x) => (z) { a = tools.Convert<to = 6>(x)  z = Identity(a) }"
    assert infer_intermediate_types(text) == ["INT32"]
    Convert.shape(lambda x: x[::-1])
    assert infer_intermediate_types(text) == ["INT32, 3xA"]
    Convert.shape(lambda x: (1,) if x[0] > 1 else (2,))
    assert infer_intermediate_types(text) == ["INT32"]

    @op
    def Convert(x: Float32["a", "b"], *, to: int) -> Float32["to"]: ...

    assert infer_intermediate_types(text) == ["FLOAT, 6"]


@settings(max_examples=25)
@given(mutually_broadcastable_shapes(signature="(n),(n)->(n)", min_side=0), st.integers(0, 3))
def test_inferred_shapes_match_actual_shapes(shapes, times):
    x, y = shapes.input_shapes
    [actual, _] = Spread(random_floats(*x), random_floats(*y), times=times)
    [inferred_type, _] = infer_intermediate_types(
        f"g (float{list(x)} x, float{list(y)} y) => (z)"
        f"{{ a, b = tools.Spread<times = {times}>(x, y)  z = Neg(a) }}"
    )
    assert inferred_type == f"FLOAT, {'x'.join(map(str, actual.shape))}"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("a, b = tools.Spread<time = 3>(x)", "Unrecognized attribute: time"),
        ("a, b = tools.Spread<times = 1.5>(x)", "Mismatched attribute type"),
        ("a, b = tools.Spread(x, x, x)", "input size 3"),
        ("a, b = tools.Spread(x, i)", "must be Float|unsupported type"),
        ("a, b = tools.Spread(x, w)", r"`y` has shape \(5,\), which does not fit"),
    ],
)
def test_checker_rejects_invalid_nodes(node, message):
    text = "g (float[2, 4] x, int64[4] i, float[5] w) => (float[2, 8] a) {{ {} }}"
    valid_model = parse_model(text.format("a, b = tools.Spread(x)"), "tools")
    onnx.checker.check_model(valid_model, full_check=True)
    with pytest.raises((onnx.checker.ValidationError, InferenceError), match=message):
        onnx.checker.check_model(parse_model(text.format(node), "tools"), full_check=True)


def test_process_exits_cleanly_and_existing_schemas_are_kept():
    script = """
import onnx, ortlab
onnx.defs.register_schema(onnx.defs.OpSchema("Preregistered", "ortlab", 1, "existing doc"))
@ortlab.op
def Preregistered(x: ortlab.Float) -> ortlab.Float: ...
@ortlab.op
def Defined(x: ortlab.Float) -> ortlab.Float: ...
print(onnx.defs.get_schema("Preregistered", "ortlab").doc, onnx.defs.has("Defined", "ortlab"))
"""
    assert run_python(script) == "existing doc True\n"


@pytest.mark.parametrize("name", ["Gelu", "Unheard"])
def test_a_name_in_two_domains_leaves_onnxs_evaluator_working(name):
    script = """
import sys, numpy as np, onnx, ortlab
def body(x: ortlab.Float) -> ortlab.Float: ...
for domain in ("first", "second"):
    ortlab.op(domain=domain, name=sys.argv[1])(body)
import onnxruntime.quantization
from onnx.reference import ReferenceEvaluator
model = onnx.parser.parse_model('<opset_import: ["": 21]> g (float x) => (y) { y = Gelu(x) }')
print(ReferenceEvaluator(model).run(None, {"x": np.array(9, np.float32)})[0])
"""
    assert run_python(script, name) == "9.0\n"


def test_quantization_example_in_the_manual(tmp_path, monkeypatch):
    @op
    def Swish(x: Float[...]) -> Float[...]:
        return x / (1 + np.exp(-x))

    model = parse_model(
        """g (float[N, 32] x) => (float[N, 32] y) {
            a = MatMul(x, w1)  b = tools.Swish(a)  c = MatMul(b, w2)  y = MatMul(c, w3)
        }""",
        "tools",
    )
    for name in ("w1", "w2", "w3"):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random_floats(32, 32) / 6, name)
        )
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    manual = (Path(__file__).parents[2] / "docs" / "shipping.md").read_text()
    example = manual.split("## Quantizing")[1].split("```python")[1].split("```")[0]
    samples = [{"x": random_floats(16, 32)} for _ in range(8)]
    exec(example, {"ortlab": ortlab, "samples": samples})
    [expected] = ortlab.Session(model).run(None, samples[0])
    for path, op_type in (("dynamic.onnx", "MatMulInteger"), ("static.onnx", "QuantizeLinear")):
        op_types = [node.op_type for node in onnx.load(path).graph.node]
        assert op_types.count("Swish") == 1
        assert op_types.count(op_type) >= 3
        [quantized] = ortlab.Session(path).run(None, samples[0])
        assert 0 < np.abs(quantized - expected).mean() < 0.1 * np.abs(expected).mean()
