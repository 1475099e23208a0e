import numpy as np
import onnx
import pytest
from onnx import helper

import ortlab
from ortlab import Float, Float64, ModelError
from tests.ops.support import make_graph, make_model, random_floats, run_script
from tests.ops.test_first_op import CASES

X = random_floats(2, 3)


def make_node(op_type, domain, inputs="x", outputs="y", **attributes):
    return helper.make_node(op_type, inputs, outputs, domain=domain, **attributes)


def test_no_op_is_missing_from_a_standard_model():
    nodes = [make_node("Mish", "", "x", "a"), make_node("Gelu", "com.microsoft", "a", "y")]
    missing = ortlab.missing(make_model(nodes, {"x": X}, "y"))
    assert (missing, repr(missing)) == ([], "Every op of the model is implemented.")


def test_stub_has_node_signature_and_is_executable(domain):
    model = onnx.load(CASES / "silu_f32.onnx")
    for message in (*model.graph.node, *model.opset_import):
        message.domain = message.domain and domain
    (missing,) = ortlab.missing(model)
    assert (missing.op_type, len(missing.nodes)) == ("ScaledSilu", 2)
    assert (
        'def ScaledSilu(x0: ortlab.Float32["batch", 16], x1: ortlab.Float32[16] | None, *, '
        'alpha: float, dims: list[int]) -> ortlab.Float32["batch", 16]:'
    ) in missing.stub
    exec(repr(ortlab.missing(model)), {})
    assert not ortlab.missing(model)
    with pytest.raises(ortlab.OrtlabError, match="no kernel yet"):
        ortlab.Session(model).run(None, {"x": random_floats(1, 8)})


def test_session_error_lists_missing_ops_with_near_matches(op, domain):
    @op()
    def Snakey(x: Float[...]) -> Float[...]: ...

    @op()
    def Wide(x: Float64[...]) -> Float64[...]: ...

    body = make_graph([make_node("snakey", domain, "x", "t")], {}, {"t": X})
    nodes = [
        make_node("Snakey", "elsewhere", "x", "a"),
        make_node("If", "", ["flag"], "b", then_branch=body, else_branch=body),
        make_node("Wide", domain, "x", "c"),
        make_node("FastGelu", "", "x", "d"),
        make_node("Conv", "", ["wide", "wide"], "e"),
    ]
    model = make_model(
        nodes, {"x": X, "flag": np.array(True), "wide": np.zeros((1, 1, 1))}, "abcde"
    )
    with pytest.raises(ModelError) as caught:
        ortlab.Session(model)
    for fragment in (
        "Nothing implements 5 ops",
        f"You have defined {domain}::Snakey, in another domain.",
        f"You have defined {domain}::Snakey, in another case.",
        "for another type: `x` must be Float64, not float32",
        "ONNX Runtime has com.microsoft::FastGelu, in another domain.",
        "not for the type double",
        "ortlab.replace(model, 'Conv', Conv)",
    ):
        assert fragment in str(caught.value)


def test_model_text_is_escaped_in_stub(domain):
    injection = "a\"')\nraise SystemExit #"
    node = make_node(
        injection.replace("\n", " "),
        domain + "')",
        name=injection,
        **{injection: 1, "lambda": 2.0, "out": 1, "x0": 1},
    )
    model = make_model([node], {"x": X}, "y")
    exec(repr(ortlab.missing(model)), {})
    assert ortlab.registry.find_definition(node.domain, node.op_type)


def test_the_ops_of_a_sessions_library_are_not_missing(op, domain, tmp_path):
    @op()
    def Twice(x: ortlab.Float32[...]) -> ortlab.Float32[...]:
        return 2 * x

    library = tmp_path / "libtwice.so"
    ortlab.export(make_model([Twice.node("x", "y")], {"x": X}, "y"), library)
    # Only another process has the library without the definition.
    run_script(
        f"""
        import pytest
        import ortlab
        from onnx.helper import make_node
        from tests.ops.support import random_floats, make_model

        def list_missing(model):
            return [item.op_type for item in ortlab.missing(model)]

        twice = make_node("Twice", "x", "t", domain={domain!r})
        other = make_node("Other", "t", "y", domain="mine")
        model = make_model([twice, other], {{"x": random_floats(2)}}, "y")
        assert list_missing(model) == ["Twice", "Other"]
        with pytest.raises(ortlab.ModelError, match="(?s)Nothing implements 1 op.*def Other"):
            Session(model, libraries={str(library)!r})

        @op(domain="mine")
        def Other(x: Float32[...]) -> Float32[...]:
            return x

        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library({str(library)!r})
        sessions = [Session(model, libraries={str(library)!r}), Session(model, options)]
        assert [list_missing(session) for session in sessions] == [[], []]

        def list_statuses(target):
            return [entry["status"] for entry in ortlab.show(target).get_initial_state()["ops"]]

        assert list_statuses(model) == ["unimplemented", "custom"]
        assert [list_statuses(session) for session in sessions] == [["builtin", "custom"]] * 2
        """,
        tmp_path,
    )
