import base64
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortlab.errors import ModelError, OrtlabError
from ortlab.transforms.region import Region
from ortlab.widgets import rpc
from ortlab.widgets.graph import GraphView
from ortlab.widgets.tensor.summary import summarize_tensor
from tests.graph_view.models import (
    make_invalid_model,
    make_model_from_nodes,
    make_nested_model,
    make_transformer,
)


def send_request(view, method, **parameters):
    return json.loads(view._handle_request(method, parameters)[0])


def get_tensor_index(view, name):
    return [tensor[0] for tensor in send_request(view, "get_initial_state")["tensors"]].index(name)


def test_the_repr_summarizes_the_model():
    assert repr(GraphView(make_nested_model())).splitlines() == [
        "Graph of nested: 12 nodes",
        "  inputs: x float32[2, 3], flag bool[], count int64[]",
        "  outputs: y float32[2, 3]",
        "  ops: 2 Mul, 2 Sigmoid, 2 Swish, 1 Add, 1 Exp, 1 Identity and 3 more",
    ]


def test_the_repr_lists_validation_issues_and_unimplemented_ops():
    model = make_invalid_model()
    model.graph.node[0].MergeFrom(onnx.NodeProto(op_type="Nothing", domain="local"))
    text = repr(GraphView(model))
    for fragment in (
        "not implemented: local.Nothing",
        "a cycle",
        "'ghost'",
        "share the name 'twin'",
    ):
        assert fragment in text


def test_the_output_is_identical_in_another_process():
    script = (
        "import hashlib; from tests.graph_view.models import make_transformer;"
        "from ortlab.widgets.graph import GraphView;"
        "view = GraphView(make_transformer(5, scoped=False));"
        "output = repr(view), view.get_initial_state(), view._repr_mimebundle_()[0]['image/png'];"
        "digest = hashlib.sha256(repr(output).encode()).hexdigest()"
    )
    namespace = {}
    exec(script, namespace)
    command = [sys.executable, "-c", f"{script}; print(digest)"]
    assert subprocess.check_output(command, text=True).strip() == namespace["digest"]


def test_a_notebook_saves_a_small_image_and_no_bundle():
    view = GraphView(make_transformer(40))
    image = base64.b64decode(view._repr_mimebundle_()[0]["image/png"])
    assert image.startswith(b"\x89PNG") and len(image) < 40_000
    assert len(json.dumps(view.get_state())) < 3_000 + 1.4 * len(image)


def test_the_overview_is_saved_as_an_image(tmp_path):
    view = GraphView(make_transformer(6))
    fragments = [text.get_text() for text in view.to_figure().texts]
    assert "layer.1 … layer.5" in fragments and "5 layers, 250 nodes: MatMul, Softmax" in fragments
    for name, magic in (("a.svg", b"<svg"), ("a.PNG", b"\x89PNG")):
        view.save(tmp_path / name)
        assert magic in (tmp_path / name).read_bytes()[:400]


def test_the_callers_model_is_not_changed():
    model = make_transformer(1)
    model.opset_import[0].version = 11
    before = model.SerializeToString()
    GraphView(model).export_html()
    assert model.SerializeToString() == before


def test_external_weights_are_read_only_on_request(tmp_path):
    model = make_transformer(1)
    weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
    values = onnx.numpy_helper.to_array(weight)
    path, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    data.rename(tmp_path / "away")

    view = GraphView(path)
    view.save(tmp_path / "m.html")
    index = get_tensor_index(view, weight.name)
    with pytest.raises(ModelError, match="no such file"):
        send_request(view, "get_weight_details", index=index)
    (tmp_path / "away").rename(data)
    details = send_request(view, "get_weight_details", index=index)
    assert details["statistics"] == summarize_tensor(values).statistics
    assert sum(details["histogram"]) == values.size


def test_the_region_includes_the_shape_computations_between_the_selected_nodes():
    model = make_transformer(2)
    view = GraphView(model)
    layer = model.graph.node[50:]
    reshape = next(node for node in layer if node.op_type == "Reshape")
    before = model.graph.node[49]
    view.selection = [before.name, *(n.name for n in layer if "/q/" in n.name), reshape.name]
    assert view.region.inputs == tuple(before.input)
    assert reshape.output[0] in view.region.outputs


def test_the_region_of_a_node_with_a_subgraph_and_of_unnamed_nodes():
    view = GraphView(make_nested_model())
    view.selection = ["call", "call/gate", "call/product"]
    assert view.region == Region("x", "a")
    view = GraphView(make_model_from_nodes(("", "Relu", ["x"], ["a"]), ("", "Relu", ["a"], ["y"])))
    view.selection = ["Relu#1"]
    assert view.region == Region("a", "y")


def test_fused_nodes_get_the_values_of_their_sources_even_unnamed_ones():
    model = make_transformer(1)
    for node in model.graph.node:
        node.name = ""
    view = GraphView(model)
    view.color_by(
        {f"Pow#{index}": 2 for index, n in enumerate(model.graph.node) if n.op_type == "Pow"}
    )
    view.optimized = True
    initial_state = send_request(view, "get_initial_state")
    items = np.frombuffer(view._colors["items"], "<i4")
    types = [initial_state["ops"][initial_state["items"][item][3]]["type"] for item in items]
    assert len(types) == 2 and all("LayerNormalization" in entry for entry in types)
    results = [initial_state["tensors"][initial_state["items"][item][9][0]] for item in items]
    assert [initial_state["types"][entry[1]][1] for entry in results] == [
        ["batch", "tokens", 16]
    ] * 2
    assert np.frombuffer(view._colors["values"]).tolist() == [2, 2]


def test_invalid_arguments_are_rejected(tmp_path):
    view = GraphView(make_nested_model())
    with pytest.raises(ModelError, match="Select at least one"):
        _ = view.region
    view.selection = ["nobody"]
    with pytest.raises(ModelError, match="no node named 'nobody'"):
        _ = view.region
    with pytest.raises(OrtlabError, match="None of these names a node"):
        view.color_by({"nobody": 1})
    for values in ([1, 2], {"call": "high"}):
        with pytest.raises(OrtlabError, match="a number for each node"):
            view.color_by(values)
    with pytest.raises(OrtlabError, match=r"\.html, \.svg or \.png"):
        view.save(tmp_path / "graph.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["save", "close", "__init__", "collect_replies"])
def test_the_browser_can_call_only_requests(method):
    with pytest.raises(OrtlabError, match="takes no request"):
        send_request(GraphView(make_nested_model()), method)


def test_arrays_are_sent_as_buffers():
    text, buffer = rpc.encode_message({"a": [np.array([1, 2], np.int16)], "b": np.float32(0.5)})
    assert json.loads(text) == {"a": [{"$array": ["int16", 1]}], "b": 0.5}
    assert buffer == b"\1\0\2\0"


@settings(max_examples=150)
@given(
    st.sampled_from([make_nested_model(), make_invalid_model()]), st.randoms(use_true_random=False)
)
def test_a_corrupt_file_is_drawn_or_rejected(model, random):
    data = bytearray(model.SerializeToString())
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)
    try:
        view = GraphView(bytes(data))
    except ModelError:
        return
    assert repr(view).startswith("Graph of") and view.export_html() and view.to_figure().texts
    view.close()


def test_any_path_gives_its_file_name_as_the_title(tmp_path):
    onnx.save(make_nested_model(), tmp_path / "m.onnx")
    (entry,) = os.scandir(tmp_path)
    assert repr(GraphView(entry)).startswith("Graph of m.onnx:")
