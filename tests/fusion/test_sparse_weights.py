"""A sparse initializer is a weight wherever a dense one is."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortlab
from ortlab import Float
from ortlab.graph.source import LoadedModel
from ortlab.graph.weights import read_weight
from ortlab.widgets.graph import literals, shapes
from tests.fusion.support import (
    assert_close,
    get_fused_op_types,
    parse_model,
    random_normal,
    run_unmodified,
)

WEIGHT = np.float32([[0, 3, 0], [0, 0, 4]])
CHAIN = "p = Mul(x, w)  s = Sin(p)  {} = Add(s, x)"
FEEDS = {"x": random_normal(5, 2, 3)}
EXPECTED = [np.sin(FEEDS["x"] * WEIGHT) + FEEDS["x"]]


def make_sparse(indices=(1, 5)):
    values = numpy_helper.from_array(np.float32([3, 4]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])


@pytest.fixture(params=[[1, 5], [[0, 1], [1, 2]]], ids=["linear", "coordinates"])
def model(request):
    model = parse_model(f"g (float[n,2,3] x) => (float[n,2,3] y) {{ {CHAIN.format('y')} }}")
    model.graph.sparse_initializer.append(make_sparse(request.param))
    return model


def test_fuse_keeps_the_weight_sparse(model):
    fused = ortlab.fuse(model)
    assert get_fused_op_types(fused) == [["Mul", "Sin", "Add"]]
    assert fused.graph.sparse_initializer == model.graph.sparse_initializer
    assert_close(ortlab.Session(fused).run(None, FEEDS), EXPECTED)


def test_extract_takes_the_weight_as_an_input(model):
    cell = ortlab.extract(model, ortlab.Region(["x"], ["y"]))
    del model.graph.sparse_initializer[:]
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    assert cell == ortlab.extract(model, ortlab.Region(["x"], ["y"]))


def test_replace_removes_a_weight_that_the_op_absorbs(model):
    @ortlab.op
    def SparseSine(x: Float[..., 2, 3]) -> Float[..., 2, 3]:
        return np.sin(x * WEIGHT) + x

    edited = ortlab.replace(model, ortlab.Region(["x"], ["y"]), SparseSine)
    assert not edited.graph.sparse_initializer
    assert_close(ortlab.Session(edited).run(None, FEEDS), EXPECTED)


def test_compare_reads_the_weight(model):
    comparison = ortlab.compare(model, ortlab.fuse(model), FEEDS)
    assert comparison.first is None and "y" in comparison.pairs


def test_the_graph_view_shows_values_and_infers_types(model):
    (sparse,) = model.graph.sparse_initializer
    sparse_text = literals.format_small_tensor(sparse)
    assert sparse_text == literals.format_small_tensor(numpy_helper.from_array(WEIGHT))
    assert shapes.get_declared_types(shapes.infer_graph_types(model))["p"].dims == ("n", 2, 3)


@pytest.mark.parametrize("is_local", [False, True])
def test_a_subgraph_reads_its_own_or_an_outer_weight(is_local):
    model = parse_model(f"""g (float[n,2,3] x, bool c) => (float[n,2,3] y) {{ y = If(c) <
        then_branch = a () => (float[n,2,3] t) {{ {CHAIN.format("t")} }},
        else_branch = b () => (float[n,2,3] e) {{ e = Neg(x) }}> }}""")
    graph = model.graph.node[0].attribute[0].g if is_local else model.graph
    graph.sparse_initializer.append(make_sparse())
    fused = ortlab.fuse(model)
    assert get_fused_op_types(fused) == [["Mul", "Sin", "Add"]]
    assert_close(ortlab.Session(fused).run(None, FEEDS | {"c": np.array(True)}), EXPECTED)
    branch = shapes.infer_graph_types(model).node[0].attribute[0].g
    assert shapes.get_declared_types(branch)["p"].dims == ("n", 2, 3)


def test_a_sparse_constant_node_is_a_weight_too(model):
    (sparse,) = model.graph.sparse_initializer
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    del model.graph.sparse_initializer[:]
    fused = ortlab.fuse(model)
    assert get_fused_op_types(fused) == [["Mul", "Sin", "Add"]]
    assert_close(ortlab.Session(fused).run(None, FEEDS), run_unmodified(model, FEEDS))


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 0]], [1, 2, 3]])
def test_invalid_indices_are_reported(indices):
    with pytest.raises(ortlab.ModelError, match="Cannot read sparse weight 'w'"):
        read_weight(LoadedModel(onnx.ModelProto()), make_sparse(indices))


def test_a_session_fetches_the_weight_as_a_dense_array(model):
    assert_close(ortlab.Session(model).run(["w", "y"], FEEDS), [WEIGHT, *EXPECTED])
