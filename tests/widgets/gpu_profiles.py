"""Simulated GPU profiles. `tests/cuda/test_views.py` tests real ones."""

import numpy as np
import onnx

import ortlab
from ortlab import Float
from tests.profiling.sleep_op import parse_graph

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
FEEDS = {"x": np.ones((2, 3), "f4")}


def make_mixed_provider_model():
    """A NumPy op between two CUDA nodes, the first of which has a consumer on each device."""

    @ortlab.op(domain="naps")
    def Halve(x: Float[...]) -> Float[...]:
        return x / 2

    return parse_graph("""g (float[2, 3] x) => (float[2, 3] y) {
        ["before"] a = Exp(x)
        ["halve"] b = naps.Halve(a)
        ["after"] y = Sub(b, a)
    }""")


def simulate_cuda_placement(profile, is_cpu_node):
    """Move every node to CUDA unless `is_cpu_node`. A copy takes 20 µs to the CPU, 10 from it."""
    graph = profile.runner.get_optimized_model().graph
    providers = {node.name: CPU if is_cpu_node(node) else CUDA for node in profile.nodes}
    records = {node.name: node._replace(provider=providers[node.name]) for node in profile.nodes}
    ordered = []
    for node in list(graph.node):
        ordered.append(node)
        is_on_cpu = providers[node.name] == CPU
        for index, name in enumerate(node.output):
            consumers = [consumer for consumer in graph.node if name in consumer.input]
            if all(providers[consumer.name] == providers[node.name] for consumer in consumers):
                continue
            # As in ONNX Runtime, the tensor keeps its name on the host.
            moved = f"{name}_{CUDA}"
            for consumer in consumers:
                if providers[consumer.name] == CUDA:
                    consumer.input[:] = [
                        moved if input_name == name else input_name for input_name in consumer.input
                    ]
            node.output[index] = name if is_on_cpu else moved
            op, direction = ("MemcpyFromHost", 1) if is_on_cpu else ("MemcpyToHost", -1)
            label = f"Memcpy_token_{len(records) - len(providers)}"
            ordered.append(onnx.helper.make_node(op, *[[name], [moved]][::direction], label))
            shapes = records[node.name].output_shapes[index : index + 1]
            seconds = 10e-6 if is_on_cpu else 20e-6
            records[label] = type(records[node.name])(
                label, op, seconds, 0, 1, shapes, shapes, CUDA, (), None
            )
    ordered = [onnx.NodeProto.FromString(node.SerializeToString()) for node in ordered]
    del graph.node[:]
    graph.node.extend(ordered)
    moved = [index for index, name in enumerate(profile.node_names) if providers[name] == CUDA]
    profile.span_table["thread"][np.isin(profile.span_table["node"], moved)] = -1
    profile.nodes = sorted(records.values(), key=lambda node: -node.seconds)
    return profile


def make_mixed_provider_profile():
    profile = ortlab.Session(make_mixed_provider_model()).profile(FEEDS, runs=2)
    return simulate_cuda_placement(profile, lambda node: node.op_type == "Halve")


def get_placement(graph):
    """Return a graph view's providers by node name, and its copies, with indices resolved."""
    initial_state, overlay = graph.get_initial_state(), graph._placement_overlay
    assert overlay["revision"] == initial_state["revision"]
    names = [item[2] for item in initial_state["items"]]
    providers = {
        name: overlay["names"][number - 1]
        for name, number in zip(names, overlay["providers"], strict=True)
        if number
    }
    copies = {
        (copy["tensor"], *copy["direction"]): (
            names[copy["item"]],
            [names[consumer] for _, consumers in copy["edges"] for consumer in consumers],
        )
        for copy in overlay["copies"]
    }
    return providers, copies
