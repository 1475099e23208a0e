import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ortlab.errors import ModelError
from ortlab.transforms.region import Region, find_nodes_between
from tests.graph_view.models import (
    WIDTH,
    make_invalid_model,
    make_model_from_nodes,
    make_nested_model,
    make_transformer,
)

DIAMOND = make_model_from_nodes(
    ("top", "Relu", ["x"], ["a"]),
    ("left", "Neg", ["a"], ["b"]),
    ("right", "Abs", ["a"], ["c"]),
    ("join", "Add", ["b", "c"], ["y"]),
)


def test_a_region_is_a_frozen_value():
    region = Region(["x"], "y")
    assert region == Region(("x",), ["y"]) and hash(region) == hash(Region("x", "y"))
    assert repr(region) == "Region(inputs=['x'], outputs=['y'])"
    with pytest.raises(dataclasses.FrozenInstanceError):
        region.inputs = ()
    with pytest.raises(ModelError, match="given by names"):
        Region([1], ["y"])


def test_a_tensor_that_is_also_consumed_outside_is_an_output():
    assert Region.from_nodes(DIAMOND, ["top", "left"]) == Region("x", ["a", "b"])


def test_a_tensor_captured_by_a_subgraph_is_an_input():
    assert Region.from_nodes(make_nested_model(), "choose") == Region(["flag", "a", "x"], "b")


@pytest.mark.parametrize(
    ("model", "names", "message"),
    [
        (DIAMOND, ["top", "left", "join"], "through Abs node 'right'"),
        (DIAMOND, ["nobody"], "no nodes named 'nobody'"),
        (DIAMOND, [], "at least one"),
        (make_invalid_model(), ["twin"], "2 nodes named 'twin'"),
        (make_nested_model(), ["call", "up"], "different graphs"),
    ],
)
def test_invalid_regions_are_rejected(model, names, message):
    with pytest.raises(ModelError, match=message):
        Region.from_nodes(model, names)


@settings(max_examples=15)
@given(st.sets(st.integers(0, 49), min_size=1, max_size=3))
def test_a_region_contains_exactly_its_nodes_and_runs_alone(positions):
    model = onnx.shape_inference.infer_shapes(make_transformer(1), data_prop=True)
    positions |= find_nodes_between(model.graph, positions)
    names = [model.graph.node[position].name for position in positions]
    region = Region.from_nodes(model, names)
    assume(region.inputs)
    submodel = onnx.utils.Extractor(model).extract_model(list(region.inputs), list(region.outputs))
    assert sorted(node.name for node in submodel.graph.node) == sorted(names)

    feeds = {
        "x": np.linspace(-1, 1, 3 * WIDTH, dtype="f").reshape(1, 3, -1),
        "mask": np.ones(3, "f"),
    }
    model.graph.output.extend(model.graph.value_info)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = dict(
        zip([o.name for o in session.get_outputs()], session.run(None, feeds), strict=True)
    )
    inputs = {name: (values | feeds)[name] for name in region.inputs}
    results = onnxruntime.InferenceSession(submodel.SerializeToString()).run(None, inputs)
    for name, result in zip(region.outputs, results, strict=True):
        np.testing.assert_allclose(result, values[name], rtol=1e-4, atol=1e-5)
