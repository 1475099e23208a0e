"""Ops in subgraphs and functions, and the features that `Session` adds to `InferenceSession`."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import ortlab
from ortlab import Float, ModelError, OrtlabError
from tests.ops.support import (
    SESSION_FACTORIES,
    create_inference_session,
    make_graph,
    make_model,
    make_options,
    make_single_node_model,
    random_floats,
    run_script,
)
from tests.support import require_module

X = random_floats(3)
TRUE = np.array(True)


@pytest.fixture(params=["numpy", "c"])
def double(op, request):
    @op()
    def Double(x: Float[...]) -> Float[...]:
        return x * 2

    if request.param == "c":
        Double.native("KERNEL { *out = x * 2; }")
    return Double


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
def test_inside_if_loop_and_scan(double, domain, create_session):
    then_branch = make_graph([double.node("x", "t")], {}, {"t": X})
    else_branch = make_graph([helper.make_node("Neg", ["x"], ["e"])], {}, {"e": X})
    condition_node = helper.make_node("Identity", ["go"], ["again"])
    loop = make_graph(
        [condition_node, double.node("v", "w")],
        {"i": np.array(0), "go": TRUE, "v": X},
        {"again": TRUE, "w": X},
    )
    scan = make_graph([double.node("row", "doubled")], {"row": X}, ["doubled"])
    nodes = [
        helper.make_node("If", ["flag"], ["a"], then_branch=then_branch, else_branch=else_branch),
        helper.make_node("Loop", ["count", "flag", "x"], ["b"], body=loop),
        helper.make_node("Scan", ["rows"], ["c"], body=scan, num_scan_inputs=1),
    ]
    feeds = {"x": X, "flag": TRUE, "count": np.array(3), "rows": random_floats(2, 3)}
    a, b, c = create_session(make_model(nodes, feeds, "abc", domain=domain)).run(None, feeds)
    assert (a == X * 2).all() and (b == X * 8).all() and (c == feeds["rows"] * 2).all()


def test_inside_local_functions(op, domain):
    @op()
    def Scale(x: Float[...], *, by: float) -> Float[...]:
        return x * by

    node = helper.make_node("Scale", ["a"], ["b"], domain=domain)
    node.attribute.add(name="by", ref_attr_name="factor", type=onnx.AttributeProto.FLOAT)
    inner = helper.make_function(
        "local", "Inner", ["a"], ["b"], [node], [helper.make_opsetid(domain, 1)], ["factor"]
    )
    calls = [
        helper.make_node("Inner", [i], [o], domain="local", factor=f)
        for i, o, f in (("a", "h", 2.0), ("h", "b", 4.0))
    ]
    outer = helper.make_function(
        "local", "Outer", ["a"], ["b"], calls, [helper.make_opsetid("local", 1)]
    )
    model = make_model(
        [helper.make_node("Outer", ["x"], ["y"], domain="local")],
        {"x": X},
        ["y"],
        functions=[inner, outer],
    )
    np.testing.assert_array_equal(ortlab.Session(model).run(None, {"x": X})[0], X * 8)


def test_standard_domains_accept_new_names_without_merging_nodes(tmp_path):
    run_script(
        """
        import itertools
        from onnx.helper import make_node
        from tests.ops.support import make_model

        for domain in ("", "ai.onnx", "com.microsoft", "ai.onnx.ml"):
            counter = itertools.count(1)

            @op(domain=domain)
            def Counter(x: Float[...]) -> Float[...]:
                return x * next(counter)

            x = np.ones(1, np.float32)
            nodes = [Counter.node("x", "a"), Counter.node("x", "b"), make_node("Add", "ab", "y")]
            assert Session(make_model(nodes, {"x": x}, "y")).run(None, {"x": x})[0] == 3
            assert Counter(x) == 3
        """,
        tmp_path,
    )


@pytest.mark.parametrize(
    ("domain", "name"), [("", "Relu"), ("ai.onnx", "Relu"), ("com.microsoft", "Gelu")]
)
def test_a_built_in_op_cannot_be_overridden(domain, name):
    with pytest.raises(OrtlabError, match=f'ortlab.replace\\(model, "{name}", op\\)'):

        @ortlab.op(domain=domain, name=name)
        def Override(x: Float[...]) -> Float[...]: ...


def test_op_with_builtin_name_runs_or_is_rejected(tmp_path):
    """Runs in a subprocess, because such ops change how `register` configures the optimizer."""
    run_script(
        """
        import warnings
        from onnx.helper import make_node
        from tests.ops.support import create_inference_session, make_model

        warnings.simplefilter("ignore")
        x, zero = np.ones((2, 2), np.float32), np.zeros((), np.float32)
        names = "Identity Shape Constant Relu Softmax Cast Add Mul Gather Conv Gemm Where Expand"
        for name in names.split():
            for inputs in (["m"], ["m", "zero"]):
                def unary(x: Float[...]) -> Float[...]: return x * 3
                def binary(x: Float[...], y: Float[...]) -> Float[...]: return x * 3

                custom = op(domain="mine", name=name)(binary if inputs[1:] else unary)
                nodes = [make_node("MatMul", "xw", "m"), custom.node(inputs, "a"), make_node("Relu", "a", "y")]
                model = make_model(nodes, {"x": x}, "y", {"w": x, "zero": zero})
                session = Session(model)
                assert (session.run(None, {"x": x})[0] == 6).all(), name
                try:
                    inference_session = create_inference_session(model)
                except Exception as error:
                    assert "not a registered" in str(error) or name == "Constant", error
                    assert name == "Constant" or (name in ("Add", "Mul", "Gather") and len(inputs) == 1)
                else:
                    assert (inference_session.run(None, {"x": x})[0] == 6).all(), name
        assert "Expand" in [node.op_type for node in session.profile({"x": x}, runs=1).nodes]
        """,
        tmp_path,
    )


def test_coexists_with_onnxruntime_extensions(tmp_path):
    require_module("onnxruntime_extensions")
    run_script(
        """
        import onnxruntime_extensions
        from onnx.helper import make_node
        from tests.ops.support import make_model

        for domain in ("mine", "ai.onnx.contrib"):
            @op(domain=domain)
            def Twice(x: String[...]) -> String[...]:
                return x + x

            x = np.array(["ab"], object)
            upper = make_node("StringUpper", "x", "u", domain="ai.onnx.contrib")
            model = make_model([upper, Twice.node("u", "y")], {"x": x}, "y")
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
            assert Session(model, options).run(None, {"x": x})[0].tolist() == ["ABAB"]
            if domain == "mine":
                session = onnxruntime.InferenceSession(model.SerializeToString(), register(options))
                assert session.run(None, {"x": x})[0].tolist() == ["ABAB"]
        """,
        tmp_path,
    )


def test_parallel_execution(double):
    nodes = [double.node("x", name) for name in "abcd"]
    session = create_inference_session(
        make_model(nodes, {"x": X}, "abcd"), execution_mode=onnxruntime.ExecutionMode.ORT_PARALLEL
    )
    assert all((output == X * 2).all() for _ in range(20) for output in session.run(None, {"x": X}))


def test_every_model_source_is_accepted_and_not_modified(double, tmp_path):
    import onnx_ir

    model = make_model([double.node("x", "y")], {"x": X}, ["y"])
    serialized, path = model.SerializeToString(), tmp_path / "my modèle.onnx"
    path.write_bytes(serialized)
    for source, options in itertools.product(
        (model, serialized, path, str(path), onnx_ir.from_proto(model)), (None, make_options())
    ):
        np.testing.assert_array_equal(
            ortlab.Session(source, options).run(["y"], {"x": X})[0], X * 2
        )
    assert model.SerializeToString() == serialized


def test_intermediate_tensors_can_be_fetched(double, capsys):
    nodes = [
        helper.make_node("Gemm", ["x", "w"], ["product"]),
        helper.make_node("Relu", ["product"], ["r"]),
        double.node("r", "y"),
    ]
    x, w = random_floats(2, 3), random_floats(3, 3)
    session = ortlab.Session(make_model(nodes, {"x": x}, ["y"], {"w": w}))
    r, y = session.run(["r", "y"], {"x": x})
    np.testing.assert_array_equal(y, r * 2)
    assert capsys.readouterr().out == ""
    product, weight, feed = session.run(["product", "w", "x"], {"x": x})
    np.testing.assert_allclose(product, feed @ weight, rtol=1e-5)
    assert "'product' undid a fusion" in capsys.readouterr().out
    with pytest.raises(ModelError, match="no tensor 'prodcut'; did you mean 'product'"):
        session.run(["prodcut"], {"x": x})
    with pytest.raises(ModelError, match="a list of output names"):
        session.run("y", {"x": x})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "the feed 'x' is missing"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X.astype("f8")}, "the feed 'x' is float64, not float32"),
        ({"x": random_floats(2, 3)}, r"the feed 'x' has shape \(2, 3\)"),
        (X, "must be a dict"),
    ],
)
def test_invalid_feeds_error_lists_expected_inputs(double, feeds, message):
    with pytest.raises(ModelError, match=rf"{message}.*\nThe model expects:\n  x: float32\[n\]"):
        ortlab.Session(make_single_node_model(double, ("f4", ["n"]))).run(None, feeds)
