"""Timing the nodes that run on the GPU.

ONNX Runtime's profiler measures only the time to enqueue a kernel. So the optimized graph runs in
its serialized order, with a marker node between each pair of nodes that records a CUDA event.
"""

import itertools
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import ExecutionMode, ExecutionOrder, GraphOptimizationLevel

from ortlab.binding import cuda, cuda_event_op
from ortlab.engine import Runner
from ortlab.profiling.trace import GPU_THREAD, NodeEvent, Run, Trace


class GpuTimer:
    """`runner` has the model with marker nodes, and must be loaded with `session_options`."""

    def __init__(self, original: Runner, directory: Path) -> None:
        source = original.write_optimized_model(directory)
        graph, domain = source.proto.graph, cuda_event_op.DOMAIN
        nodes = list(graph.node)
        self._marker_names = [f"{domain}/{index}" for index in range(len(nodes) + 1)]
        self._node_indices = {node.name: index for index, node in enumerate(nodes)}
        make_marker = partial(onnx.helper.make_node, cuda_event_op.OP_TYPE, [], domain=domain)
        markers = [make_marker([name], name) for name in self._marker_names]
        graph.ClearField("node")
        graph.node.extend([*itertools.chain(*zip(markers, nodes, strict=False)), markers[-1]])
        source.proto.opset_import.add(domain=domain, version=1)
        self.runner = original.with_model(source)
        self.session_options: dict[str, Any] = {
            "domains": [cuda_event_op.get_event_domain()],
            "graph_optimization_level": GraphOptimizationLevel.ORT_DISABLE_ALL,
            "execution_mode": ExecutionMode.ORT_SEQUENTIAL,
            "execution_order": ExecutionOrder.PRIORITY_BASED,  # Ties keep the serialized order.
        }

    def read_timestamps(self, events: Mapping[str, cuda.Event]) -> list[int]:
        """Return each marker's time in the last run, in nanoseconds after the first marker."""
        first = events[self._marker_names[0]]
        return [events[name].get_elapsed_ns(first) for name in self._marker_names]

    def apply_timestamps(self, run: Run, timestamps: list[int], trace: Trace) -> Run:
        """Return `run` without the markers, and with device times for its GPU nodes."""
        offsets = dict(zip(self._marker_names, timestamps, strict=True))
        # An event never completes before it is enqueued, and completes at once on an idle GPU.
        markers = [call for call in run.calls if call.name in offsets]
        origin = max(call.start_ns - offsets[call.name] for call in markers)

        def retime_call(call: NodeEvent) -> NodeEvent:
            index = self._node_indices.get(call.name)
            if index is None or trace.node_info[call.name].provider != cuda.PROVIDER:
                return call
            start = max(origin + timestamps[index], call.start_ns)
            stop = max(origin + timestamps[index + 1], start)
            subgraph_ns = call.stop_ns - call.start_ns - call.self_ns
            return NodeEvent(call.name, GPU_THREAD, start, stop, max(stop - start - subgraph_ns, 0))

        calls = [retime_call(call) for call in run.calls if call.name not in offsets]
        return Run(run.start_ns, run.stop_ns, run.thread, calls)
