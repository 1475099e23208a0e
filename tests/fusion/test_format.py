"""Saved fused models load in every runtime and release, and their strings are never executed."""

import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from ortlab.compiler import FUSED_DOMAIN
from ortlab.compiler.frontend.onnx import fused_function
from ortlab.compiler.frontend.onnx.operation_description import (
    OperationDescription,
    TensorDescription,
)
from ortlab.graph.traversal import walk_tensors
from tests.fusion.support import assert_close, fuse_all, parse_model, random_normal, run_unmodified

UNFUSED = """g (float[m,n] x) => (float[m,n] y) <float two = {2}, int64[1] last = {-1}> {
    a = LeakyRelu<alpha=0.25>(x)  b = Pow(a, two)  c = ReduceSum(b, last)  y = Div(a, c) }"""
X = random_normal(5, 33)
A = np.where(X < 0, X / 4, X)
EXPECTED = [A / (A * A).sum(-1, keepdims=True)]

# Format 1, as it was first written. This must never be changed.
NAME = "LeakyReluPowReduceSumDiv_48454324fc77a03f"
DESCRIPTION = (
    f'{{"id":"{NAME}",'
    '"inputs":[{"id":{"value":0},"shape":[1,2],"status":"ReadOnly","dtype":"F32"}],'
    '"outputs":[{"id":{"value":1},"shape":[1,2],"status":"NotInit","dtype":"F32"}]}'
)
VERSION_1 = f"""<ir_version: 10, opset_import: ["": 18, "ortlab.fused": 1]>
g (float[m,n] x) => (float[m,n] y) {{ y = ortlab.fused.{NAME}(x) }}
<domain: "ortlab.fused", opset_import: ["": 18]>
{NAME} (x0) => (t5) {{
    t0 = LeakyRelu<alpha=0.25>(x0)  t1 = Constant<value=float {{2}}>()  t2 = Pow(t0, t1)
    t3 = Constant<value=int64[1] {{-1}}>()  t4 = ReduceSum(t2, t3)  t5 = Div(t0, t4) }}"""


def make_format_1_model():
    model = onnx.parser.parse_model(VERSION_1)
    model.functions[0].doc_string = DESCRIPTION
    for tensor in walk_tensors(model):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)))
    return model


def get_optimized_op_types(session):
    return [node.op_type for node in session.get_optimized_model().graph.node]


def test_format_1_loads_and_is_still_written():
    session = ortlab.Session(make_format_1_model())
    assert get_optimized_op_types(session) == [NAME]
    assert_close(session.run(None, {"x": X}), EXPECTED)
    (function,) = fuse_all(parse_model(UNFUSED)).functions
    assert (function.name, function.doc_string) == (NAME, DESCRIPTION)


def test_a_saved_model_runs_in_a_new_process_with_and_without_ortlab(tmp_path):
    onnx.save(ortlab.fuse(parse_model(UNFUSED)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    script = """
import numpy as np, onnxruntime
feeds = {"x": np.load("x.npy")}
np.save("unfused", onnxruntime.InferenceSession("m.onnx").run(None, feeds)[0])
import ortlab
session = ortlab.Session("m.onnx")
np.save("fused", session.run(None, feeds)[0])
print(*(node.op_type for node in session.profile(feeds, runs=1).nodes if node.batches))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout.split() == [NAME], process.stderr
    assert_close([np.load(tmp_path / f"{name}.npy") for name in ("unfused", "fused")], EXPECTED * 2)


def test_fused_ops_run_with_user_options_and_in_a_plain_session():
    model = make_format_1_model()
    assert get_optimized_op_types(ortlab.Session(model, onnxruntime.SessionOptions())) == [NAME]
    session = onnxruntime.InferenceSession(model.SerializeToString(), ortlab.register(model=model))
    assert_close(session.run(None, {"x": X}), EXPECTED)


def test_an_edited_function_runs_as_it_is_written():
    ortlab.Session(model := make_format_1_model())
    model.functions[0].node[0].attribute[0].f = 1.0
    with pytest.warns(UserWarning, match="runs unfused: it has been changed"):
        actual = ortlab.Session(model).run(None, {"x": X})
    assert_close(actual, [X / (X * X).sum(-1, keepdims=True)])


def test_a_newer_format_runs_unfused():
    model = make_format_1_model()
    model.opset_import[1].version = 3
    with pytest.warns(UserWarning, match="its format, 3, is not one"):
        assert_close(ortlab.Session(model).run(None, {"x": X}), EXPECTED)


@pytest.mark.parametrize("text", ["", "[" * 100_000, DESCRIPTION.replace("F32", "print(1)")])
def test_a_damaged_description_runs_unfused(text):
    model = make_format_1_model()
    model.functions[0].doc_string = text
    with pytest.warns(UserWarning, match="not the JSON of an operation description"):
        assert_close(ortlab.Session(model).run(None, {"x": X}), EXPECTED)


def test_model_strings_are_not_in_the_generated_source():
    model = make_format_1_model()
    function, injection = model.functions[0], "\nraise SystemExit('marker')  # "
    for names in (
        function.input,
        function.output,
        *(side for n in function.node for side in (n.input, n.output)),
    ):
        names[:] = [injection + name for name in names]
    description = OperationDescription.from_json(
        DESCRIPTION.replace("[1,2]", '["marker","marker2"]')
    )
    function.name = model.graph.node[0].op_type = fused_function.make_function_name(
        "marker", description, function
    )
    function.doc_string = description.to_json()
    session = ortlab.Session(model)
    assert_close(session.run(None, {"x": X}), run_unmodified(model, {"x": X}))
    definition = ortlab.registry.find_definition(FUSED_DOMAIN, function.name)
    assert "marker" not in definition.current.source + str(definition.signature)


def test_descriptions_are_frozen_hashable_and_round_trip():
    def describe_sum(first, rows, columns):
        inputs = (
            TensorDescription(first, (rows, columns), "ReadWrite", "F16"),
            TensorDescription(first + 7, (1, columns), "ReadOnly", "F16"),
            TensorDescription(first + 3, None, "ReadOnly", "Bool"),
        )
        return OperationDescription("sum", inputs, (TensorDescription(0, (), "NotInit", "I64"),))

    one, other = describe_sum(10, "batch", 3), describe_sum(20, 64, 5)
    assert one != other and len({one.to_relative(), other.to_relative()}) == 1
    assert [tensor.shape for tensor in one.to_relative().inputs] == [(1, 2), (0, 2), None]
    assert one.to_relative() != describe_sum(10, 1, 3).to_relative()
    assert OperationDescription.from_json(one.to_json()) == one
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.id = "other"


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("passes_model", [False, True])
def test_register_does_not_override_an_edited_function(passes_model):
    ortlab.Session(model := make_format_1_model())
    model.functions[0].node[0].attribute[0].f = 1.0
    options = ortlab.register(model=model if passes_model else None)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert_close(session.run(None, {"x": X}), [X / (X * X).sum(-1, keepdims=True)])
