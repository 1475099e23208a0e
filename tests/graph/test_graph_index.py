"""The dataflow index and type inference that transforms, profiling and views share."""

import pytest

from ortlab.graph.dataflow_index import DataflowIndex, sort_nodes
from ortlab.graph.graph_index import GraphIndex
from ortlab.graph.source import LoadedModel
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex
from ortlab.transforms.node_attributes import find_signature
from tests.graph.support import parse_model

BRANCHES = """g (float[3, 4] x, bool c) => (y) {
    y = If(c) <then_branch = a () => (p) { p = Neg(t) }, else_branch = b () => (q) { q = Abs(t) }>
    t = Add(x, x)
}"""


@pytest.fixture(params=[GraphIndex, SymbolicShapeIndex])
def create_index(request):
    return lambda model: request.param(LoadedModel(model), model.graph, find_signature)


def test_a_subgraph_capture_is_an_edge_unless_excluded():
    nodes = parse_model(BRANCHES).graph.node
    dataflow = DataflowIndex(nodes)
    assert dataflow.producer == {"y": 0, "t": 1}
    assert dataflow.consumers == {"c": [0], "t": [0], "x": [1]}
    assert (dataflow.get_predecessors(0), dataflow.get_successors(1)) == ([1], [0])
    assert [node.op_type for node in sort_nodes(nodes)] == ["Add", "If"]
    assert DataflowIndex(nodes, include_captures=False).consumers == {"c": [0], "x": [1]}


def test_types_are_inferred_through_subgraphs(create_index):
    graph_index = create_index(parse_model(BRANCHES))
    assert (graph_index.get_rank("y"), graph_index.get_element_code("y")) == (2, 1)


def test_a_rank_from_an_annotation_is_a_hint(create_index):
    model = parse_model("""g (float[n] x, int64[k] shape) => (y, z) <float[2, 3] r> {
        r = Reshape(x, shape)  y = Neg(r)  z = Neg(x) }""")
    graph_index = create_index(model)
    assert [graph_index.get_rank(name) for name in "ryz"] == [2, 2, 1]
    assert [graph_index.has_hinted_rank(name) for name in "ryz"] == [True, True, False]
