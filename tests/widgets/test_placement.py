import numpy as np
import pytest

import ortlab
from ortlab.profiling.profile import NodeTime
from ortlab.widgets.graph.placement_overlay import PlacementOverlay
from ortlab.widgets.placement import Placement
from tests.graph_view.models import make_model_from_nodes, make_transformer
from tests.widgets.gpu_profiles import (
    CPU,
    CUDA,
    FEEDS,
    get_placement,
    make_mixed_provider_model,
    make_mixed_provider_profile,
    simulate_cuda_placement,
)

PROVIDERS = {"before": "CUDA", "halve": "CPU", "after": "CUDA"}


@pytest.fixture
def view():
    return ortlab.show(make_mixed_provider_profile())


def test_a_copy_is_marked_on_its_producer_and_only_on_cross_device_edges(view):
    assert get_placement(view.graph) == (
        PROVIDERS,
        {("a", "CUDA", "CPU"): ("before", ["halve"]), ("b", "CPU", "CUDA"): ("halve", ["after"])},
    )
    assert [copy["seconds"] for copy in view.graph._placement_overlay["copies"]] == [20e-6, 10e-6]


def test_in_the_optimized_model_a_copy_is_a_node_with_its_own_time_and_type(view):
    view.graph.optimized = True
    to_host, from_host = "Memcpy_token_0", "Memcpy_token_1"
    assert get_placement(view.graph) == (
        PROVIDERS,
        {
            ("a", "CUDA", "CPU"): (to_host, [to_host, "halve"]),
            ("b", "CPU", "CUDA"): (from_host, [from_host, "after"]),
        },
    )
    initial_state, colors = view.graph.get_initial_state(), view.graph._colors
    names = [initial_state["items"][item][2] for item in np.frombuffer(colors["items"], "<i4")]
    times = dict(zip(names, np.frombuffer(colors["values"]), strict=True))
    assert times == {node.name: node.seconds for node in view.timings.profile.nodes}
    assert {str(initial_state["types"][tensor[1]]) for tensor in initial_state["tensors"]} == {
        "float32[2, 3]"
    }
    assert "unimplemented" not in {op["status"] for op in initial_state["ops"]}
    view.selection = ["before", to_host, "halve"]
    assert view.graph.region.inputs == ("x",)


def test_the_reprs_and_static_images_name_providers_and_copies(view):
    for text in (repr(view), repr(view.graph)):
        assert text.splitlines()[-3:] == [
            "  on CUDA: 1 Exp, 1 Sub",
            "  on CPU: 1 Halve",
            "  copies: a float32[2, 3] to CPU, b float32[2, 3] to CUDA",
        ]
    labels = [text.get_text() for text in view.graph.to_figure().texts]
    assert labels[labels.index("halve") :][:4] == ["halve", "Halve", "CPU", "copy to CUDA, 0.01 ms"]
    figure = view.to_figure()
    assert "a to CPU" in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert figure.legends[0].get_texts()[-1].get_text() == "copies, 0.03 ms"


def test_the_gpu_has_a_lane_of_its_own(view):
    lanes = view.timings.get_initial_state()["spans"]["lanes"]
    assert [(lane["label"], len(lane["node"])) for lane in lanes[:2]] == [("GPU", 2), ("CPU", 1)]


def test_on_the_cpu_alone_nothing_is_marked():
    view = ortlab.show(make_mixed_provider_model(), FEEDS)
    assert (
        view.graph._placement_overlay is None
        and view.timings.get_initial_state()["providers"] == []
    )
    assert "CPU" not in repr(view) + repr(view.graph)


def test_a_selected_copy_shows_its_tensor_and_the_overlay_follows_a_rerun():
    view = ortlab.show(make_mixed_provider_model(), FEEDS)
    view.graph.optimized = True
    profile = make_mixed_provider_profile()
    view.timings.update_profile(profile)
    view.graph.show_profile(profile)
    assert len(get_placement(view.graph)[1]) == 2
    view.selection = ["Memcpy_token_1"]
    assert list(view.tensors.tensors.tensors) == ["b"]
    view.rerun()
    assert view.graph._placement_overlay is None
    assert {op["type"] for op in view.graph.get_initial_state()["ops"]} == {"Exp", "Halve", "Sub"}


@pytest.mark.parametrize("seed", range(3))
def test_every_edge_between_two_providers_is_marked(seed):
    rng = np.random.default_rng(seed)
    feeds = {"x": np.ones((1, 4, 16), "f4"), "mask": np.ones(4, "f4")}
    profile = ortlab.Session(make_transformer(2)).profile(feeds, runs=1)
    graph = ortlab.show(simulate_cuda_placement(profile, lambda _: rng.random() < 0.3)).graph
    providers, copies = get_placement(graph)
    assert len(copies) == sum(node.op_type.startswith("Memcpy") for node in profile.nodes) > 10
    nodes = profile.runner.source.proto.graph.node
    producers = {name: node.name for node in nodes for name in node.output}
    crossing = {
        (name, providers[producers[name]], providers[node.name], node.name)
        for node in nodes
        for name in node.input
        if {providers.get(producers.get(name)), providers.get(node.name)} == {"CUDA", "CPU"}
    }
    marked = {(*key, consumer) for key, (_, consumers) in copies.items() for consumer in consumers}
    assert marked == crossing


def test_a_copy_of_a_tensor_generated_by_the_optimizer_is_marked_on_its_node():
    def make_node_time(name, op_type, provider, *sources):
        return NodeTime(name, op_type, 1.0, 0.0, 1, (), (), provider, sources, None)

    optimized = make_model_from_nodes(
        ("helper", "Cast", ["x"], ["cast"]),
        ("Memcpy", "MemcpyFromHost", ["cast"], ["moved"]),
        ("relu", "Relu", ["moved"], ["y"]),
    )
    nodes = [
        make_node_time("relu", "Relu", CUDA, "relu"),
        make_node_time("helper", "Cast", CPU, "relu"),
        make_node_time("Memcpy", "MemcpyFromHost", CUDA, "relu"),
    ]
    placement = Placement(nodes, optimized)
    assert placement.original == {"relu": "CUDA"}
    view_model = ortlab.show(make_model_from_nodes(("relu", "Relu", ["x"], ["y"])))._original
    (marker,) = PlacementOverlay(placement, view_model).markers
    assert (marker.memcpy.tensor, marker.item.name) == ("cast", "relu")
