import graphlib
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import ortlab
from ortlab import Float, Int64
from ortlab.errors import ModelError
from ortlab.widgets.graph import hierarchy as hierarchy_module
from ortlab.widgets.graph import literals, ops
from ortlab.widgets.graph.hierarchy import GraphHierarchy
from ortlab.widgets.graph.tree import get_leaf_nodes, walk_tree
from tests.graph_view.models import (
    make_invalid_model,
    make_model,
    make_model_from_nodes,
    make_nested_model,
    make_transformer,
)
from tests.support import download_minilm


def list_items(hierarchy):
    return [item for item, _ in walk_tree(hierarchy.root)]


def get_labels(item):
    return [child.name for child in item.children if not child.is_shape_only]


def find_item(hierarchy, name):
    return next(item for item in list_items(hierarchy) if item.name == name)


def assert_topological_order(hierarchy):
    """The browser treats an edge to an earlier sibling as a cycle."""
    for item in list_items(hierarchy):
        owners = {
            node: index
            for index, child in enumerate(item.children)
            for node in get_leaf_nodes(child)
        }
        for node, index in owners.items():
            assert all(owners.get(predecessor, index) <= index for predecessor in node.predecessors)


def test_scopes_collapse_and_repeated_layers_stack():
    hierarchy = GraphHierarchy(make_transformer(6))
    assert get_labels(hierarchy.root)[:4] == ["x", "mask", "layer.0", "layer.1 … layer.5"]
    assert get_labels(find_item(hierarchy, "layer.0")) == ["attention", "mlp"]
    stack = find_item(hierarchy, "layer.1 … layer.5")
    assert (stack.kind, stack.repeats, stack.note) == ("stack", 5, "each like layer.0")
    assert not hierarchy.needs_validation


def test_a_layer_with_other_weights_is_not_stacked():
    model = make_transformer(9)
    matmul = next(n for n in model.graph.node if n.name.startswith("/layer.4/mlp/MatMul"))
    next(t for t in model.graph.initializer if t.name == matmul.input[1]).dims[:] = [16, 2, 16]
    assert get_labels(GraphHierarchy(model).root)[2:-1] == [
        *("layer.0", "layer.1 … layer.3", "layer.4", "layer.5", "layer.6 … layer.8")
    ]


def test_layers_are_found_without_names():
    stacks = [
        i
        for i in GraphHierarchy(make_transformer(12, scoped=False)).root.children
        if i.kind == "stack"
    ]
    assert [stack.repeats for stack in stacks] == [11]


def test_a_tiny_scope_becomes_a_caption():
    captions = {
        node.caption
        for node in get_leaf_nodes(find_item(GraphHierarchy(make_transformer(1)), "attention"))
    }
    assert captions == {"", "q", "k", "v"}


def test_scopes_come_from_the_metadata_of_torch_export():
    names = ["x", *(f"t{i}" for i in range(9)), "y"]
    model = make_model_from_nodes(
        *((f"node_{b}", "Relu", [a], [b]) for a, b in itertools.pairwise(names))
    )
    for index, node in enumerate(model.graph.node):
        scopes = ["", "net", f"net.layers.{index // 5}", node.name]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
    assert get_labels(find_item(GraphHierarchy(model), "net")) == ["layers.0", "layers.1"]


def test_a_scope_that_is_entered_twice_is_drawn_in_parts():
    names = ["x", *(f"t{i}" for i in range(14)), "y"]
    steps = zip("aaaaabbbbbaaaaa", itertools.pairwise(names), strict=True)
    hierarchy = GraphHierarchy(
        make_model_from_nodes(*((f"/{scope}/{b}", "Relu", [a], [b]) for scope, (a, b) in steps))
    )
    assert [(item.name, item.note) for item in hierarchy.root.children[1:-1]] == [
        ("a", "part 1 of 2"),
        ("b", ""),
        ("a", "part 2 of 2"),
    ]


def test_only_shape_computations_are_shape_only():
    nodes = GraphHierarchy(make_transformer(1)).nodes.values()
    shape_ops = sorted(node.proto.op_type for node in nodes if node.is_shape_only)
    assert shape_ops == ["Concat", "Concat", "Gather", "Shape"]


@pytest.mark.slow
def test_every_inferred_size_of_minilm_is_the_size_in_a_run():
    model = onnx.load(download_minilm())
    hierarchy = GraphHierarchy(model)
    softmax = hierarchy.nodes["/encoder/layer.3/attention/self/Softmax"].outputs[0]
    assert str(softmax.type) == "float32[batch_size, 12, sequence_length, sequence_length]"

    tensors = [node.outputs[0] for node in hierarchy.nodes.values()]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in tensors)
    feeds = {value.name: np.ones((3, 7), np.int64) for value in model.graph.input}
    arrays = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tensor.type.element == array.dtype.name
        for dim, size in zip(tensor.type.dims, array.shape, strict=True):
            assert {"batch_size": 3, "sequence_length": 7, "?": size}.get(dim, dim) == size


def test_shapes_propagate_through_ortlab_ops():
    @ortlab.op(domain="local")
    def Stretch(
        x: Float[..., "n"], gain: Float[...], bias: Float["n"] | None, *, times: int = 2
    ) -> tuple[Float[..., "n * times"], Int64[..., "?k"]]: ...

    model = make_model_from_nodes(
        ("a", "Stretch", ["x", "gain", ""], ["wide", "picks"]),
        ("b", "Stretch", ["wide", "gain"], ["wider", "more"]),
        ("c", "Relu", ["wider"], ["last"]),
        inputs=["x"],
        outputs=[],
    )
    model.graph.input.append(helper.make_tensor_value_info("gain", 1, ["batch", 1]))
    model.graph.node[0].domain = model.graph.node[1].domain = "local"
    model.graph.node[1].attribute.append(helper.make_attribute("times", 5))
    types = {tensor.name: str(tensor.type) for tensor in GraphHierarchy(model).tensors}
    assert (types["picks"], types["last"]) == ("int64[batch, 2, ?]", "float32[batch, 2, 30]")


def test_subgraphs_and_calls_are_children_of_their_nodes():
    hierarchy = GraphHierarchy(make_nested_model())
    assert get_labels(hierarchy.nodes["choose"]) == ["then_branch", "else_branch"]
    assert get_labels(hierarchy.nodes["call"]) == ["call/gate", "call/product"]
    assert get_labels(hierarchy.nodes["again"]) == ["again/gate", "again/product"]
    assert hierarchy.nodes["call/product"].outputs == hierarchy.nodes["up"].inputs
    assert hierarchy.nodes["call"] in hierarchy.nodes["choose"].predecessors
    assert not hierarchy.needs_validation


def test_invalid_graphs_keep_every_node():
    hierarchy = GraphHierarchy(make_invalid_model())
    assert list(hierarchy.nodes) == ["first", "twin", "twin#2", "last"]
    assert find_item(hierarchy, "ghost").kind == "missing"
    assert hierarchy.needs_validation


def test_of_two_tensors_with_one_name_a_node_reads_the_last_before_it():
    steps = [("a", "Relu", ["x"], ["t"]), ("b", "Neg", ["t"], ["t"]), ("c", "Abs", ["t"], ["y"])]
    nodes = GraphHierarchy(make_model_from_nodes(*steps)).nodes
    assert (nodes["b"].predecessors, nodes["c"].predecessors) == ([nodes["a"]], [nodes["b"]])


def test_inputs_that_differ_by_a_number_are_stacked():
    names = [f"past.{i}.key" for i in range(20)]
    root = GraphHierarchy(
        make_model_from_nodes(("all", "Sum", ["x", *names], ["y"]), inputs=["x", *names])
    ).root
    assert get_labels(root) == ["x", "past.*.key", "all", "y"]


def make_call_chain(depth, calls):
    def make_function(level):
        callee = {"op_type": f"F{level - 1}", "domain": "local"} if level else {"op_type": "Relu"}
        names = ["v", *(f"t{i}" for i in range(calls - 1)), "w"]
        nodes = [
            onnx.NodeProto(input=[a], output=[b], **callee) for a, b in itertools.pairwise(names)
        ]
        return helper.make_function("local", f"F{level}", ["v"], ["w"], nodes, [])

    graph = make_model_from_nodes(("top", f"F{depth - 1}", ["x"], ["y"])).graph
    graph.node[0].domain = "local"
    return make_model(graph, functions=[make_function(level) for level in range(depth)])


def test_errors_name_the_exceeded_limit(monkeypatch):
    with pytest.raises(ModelError, match="more than 500,000 nodes"):
        GraphHierarchy(make_call_chain(depth=30, calls=4))
    with pytest.raises(ModelError, match="more than 32 deep"):
        GraphHierarchy(make_call_chain(depth=2000, calls=1))
    assert len(GraphHierarchy(make_call_chain(depth=32, calls=1)).nodes) == 33
    monkeypatch.setattr(hierarchy_module, "MAX_NODES", 99)
    with pytest.raises(ModelError, match="more than 99 nodes"):
        GraphHierarchy(make_transformer(2))


def test_a_recursive_function_is_not_expanded():
    model = make_call_chain(depth=1, calls=1)
    model.functions[0].node[0].MergeFrom(onnx.NodeProto(op_type="F0", domain="local"))
    hierarchy = GraphHierarchy(model)
    assert hierarchy.needs_validation and not hierarchy.nodes["top"].children


@st.composite
def random_graphs(draw):
    random = draw(st.randoms(use_true_random=True))
    count = draw(st.sampled_from([1, 5, 40, 300, 900]))
    window, scopes = draw(st.sampled_from([1, 4, 1000])), draw(st.sampled_from([0, 2, 30]))
    nodes = []
    for index in range(count):
        inputs = [
            f"t{random.randrange(max(0, index - window), index)}" if index else "x"
            for _ in range(2)
        ]
        path = [f"s{random.randrange(scopes)}" for _ in range(random.randrange(3) if scopes else 0)]
        op = random.choice(["Add", "Mul", "Shape", "MatMul"])
        nodes.append(("/".join([*path, f"n{index}"]), op, inputs, [f"t{index}"]))
    if draw(st.booleans()):
        random.shuffle(nodes)
    if draw(st.booleans()):
        random.choice(nodes)[2][0] = f"t{random.randrange(count + 1)}"
    return make_model_from_nodes(*nodes, outputs=[f"t{count - 1}"])


@settings(max_examples=80)
@given(random_graphs())
def test_any_graph_collapses_into_short_convex_levels_that_contain_each_node_once(model):
    hierarchy = GraphHierarchy(model)
    items = [item for item in list_items(hierarchy) if item.kind == "node"]
    assert sorted(item.name for item in items) == sorted(node.name for node in model.graph.node)
    assert all(len(get_labels(item)) <= 130 for item in list_items(hierarchy))
    assert_topological_order(hierarchy)
    try:
        graphlib.TopologicalSorter({n.output[0]: n.input for n in model.graph.node}).prepare()
    except graphlib.CycleError:
        assert hierarchy.needs_validation
    else:
        for item in items:
            consumed = {name for name in item.proto.input if name != "x"}
            assert {
                predecessor.proto.output[0] for predecessor in item.predecessors
            } == consumed - {f"t{len(items)}"}


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (65504, np.float16, "65504"),
        (2**24, np.float32, "16777216"),
        (1e9, np.float32, "1e+09"),
        (2**0.5, np.float32, "1.414"),
        (-np.inf, np.float32, "-inf"),
        ([2**63 - 1, 1 - 2**63, -(2**63)], np.int64, "[max, min, min]"),
        (0x9E3779B97F4A7C15, np.uint64, "11400714819323198485"),
    ],
)
def test_a_constant_keeps_its_integer_digits(value, dtype, text):
    assert (
        literals.format_small_tensor(onnx.numpy_helper.from_array(np.array(value, dtype))) == text
    )


def test_categories_ignore_accidental_substring_matches():
    expected = {
        "QuantizeLinear": "quantize",
        "DequantizeLinear": "quantize",
        "RandomNormal": "math",
        "LayerNormalization": "normalize",
    }
    assert {name: ops.get_category(name) for name in expected} == expected
