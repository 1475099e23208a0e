"""The arithmetic and the memory traffic of each node in a profiled graph."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from ortlab.graph import get_initializers, get_subgraphs, get_weight_type, is_external, traversal
from ortlab.graph.type_inference import infer_model_types
from ortlab.profiling.roofline import flop_counts
from ortlab.profiling.roofline.flop_counts import NodeCall, Tensor
from ortlab.profiling.trace import CallTypes
from ortlab.schema.element_types import BY_CODE, ELEMENT_TYPES

_ELEMENTS_BY_NAME = {element.name.lower(): element for element in ELEMENT_TYPES if element.bits}
_MAX_SHAPE_TENSOR_SIZE = 64


class Cost(NamedTuple):
    """One call. `reads` and `writes` are byte counts by tensor name. `flops` is None if unknown."""

    flops: int | None
    arithmetic_type: str
    reads: Mapping[str, int]
    writes: Mapping[str, int]

    @property
    def byte_count(self) -> int:
        return sum(self.reads.values()) + sum(self.writes.values())


class CostModel:
    """The costs of the nodes of `optimized`, which may call the model-local `functions`."""

    def __init__(self, optimized: onnx.ModelProto, functions: Iterable[onnx.FunctionProto]) -> None:
        graphs = [
            g for g in traversal.walk_graphs(optimized.graph) if isinstance(g, onnx.GraphProto)
        ]
        self.nodes = {node.name: node for graph in graphs for node in graph.node}
        self.weights = {name: w for graph in graphs for name, w in get_initializers(graph).items()}
        self.graph_outputs = {value.name for graph in graphs for value in graph.output}
        self._functions = {(function.domain, function.name): function for function in functions}

    def compute_cost(self, name: str, types: CallTypes) -> Cost | None:
        """Return None if not even the sizes of the node's tensors are known."""
        node = self.nodes.get(name)
        if node is None or any(get_subgraphs(node)):
            return None
        inputs = self._match_tensors(node.input, types.inputs)
        outputs = self._match_tensors(node.output, types.outputs)
        if inputs is None or outputs is None:
            return None
        call = NodeCall(node, inputs, outputs)
        function = self._functions.get((node.domain, node.op_type))
        calls = self._expand_function(function, call) if function else [call]
        counts = list(map(flop_counts.count_flops, calls))
        heaviest = max(range(len(calls)), key=lambda index: counts[index] or 0)
        flops = None if None in counts else sum(filter(None, counts))
        return Cost(flops, flop_counts.get_arithmetic_type(calls[heaviest]), *_count_bytes(call))

    def _match_tensors(
        self, names: Sequence[str], texts: Sequence[str]
    ) -> list[Tensor | None] | None:
        """The profiler omits absent tensors, and the weights that a kernel has packed."""
        remaining = list(map(_parse_tensor, texts))
        variable_count = sum(bool(name) and name not in self.weights for name in names)
        if len(remaining) < variable_count or None in remaining:
            return None
        tensors: list[Tensor | None] = []
        for name in names:
            if name in self.weights:
                tensors.append(_convert_type(get_weight_type(self.weights[name])))
                if len(remaining) > variable_count and remaining[0] == tensors[-1]:
                    del remaining[0]
            else:
                tensors.append(remaining.pop(0) if name else None)
                variable_count -= bool(name)
        return tensors

    def _expand_function(self, function: onnx.FunctionProto, call: NodeCall) -> list[NodeCall]:
        """The nodes of the function's body, with the shapes that follow from those of `call`."""
        graph = onnx.GraphProto(name="body", node=function.node)
        tensors = dict(zip(function.output, call.outputs, strict=False))
        for formal, actual, tensor in zip(
            function.input, call.node.input, call.inputs, strict=False
        ):
            tensors[formal], weight = tensor, self.weights.get(actual)
            is_small = tensor is not None and tensor.size <= _MAX_SHAPE_TENSOR_SIZE
            if is_small and isinstance(weight, onnx.TensorProto) and not is_external(weight):
                graph.initializer.append(weight)
                graph.initializer[-1].name = formal
            elif tensor:
                value = helper.make_tensor_value_info(formal, tensor.element.code, tensor.shape)
                graph.input.append(value)
        model = helper.make_model(graph, opset_imports=function.opset_import)
        for value in infer_model_types(model, data_prop=True).graph.value_info:
            tensors.setdefault(value.name, _convert_type(value.type))
        return [
            NodeCall(node, list(map(tensors.get, node.input)), list(map(tensors.get, node.output)))
            for node in function.node
        ]


def _count_bytes(call: NodeCall) -> tuple[dict[str, int], dict[str, int]]:
    """The bytes read and written, if each element is accessed once."""
    node = call.node
    reads, writes = (
        {name: tensor.byte_count for name, tensor in zip(names, tensors, strict=True) if tensor}
        for names, tensors in ((node.input, call.inputs), (node.output, call.outputs))
    )
    if flop_counts.is_builtin(node) and node.op_type in flop_counts.METADATA_OPS:
        return dict.fromkeys(reads, 0), dict.fromkeys(writes, 0)
    if flop_counts.is_builtin(node) and node.op_type in flop_counts.SELECTION_OPS:
        reads[node.input[0]] = min(reads.get(node.input[0], 0), sum(writes.values()))
    return reads, writes


def _parse_tensor(text: str) -> Tensor | None:
    """Parse a type such as "float32[1, 16]". Strings have no fixed size, and give None."""
    name, bracket, dims = text.partition("[")
    element = _ELEMENTS_BY_NAME.get(name.lower().removesuffix("x2"))
    return Tensor(element, tuple(json.loads(bracket + dims))) if element else None


def _convert_type(type_: onnx.TypeProto) -> Tensor | None:
    tensor_type = type_.tensor_type
    element, dims = BY_CODE.get(tensor_type.elem_type), tensor_type.shape.dim
    is_static = tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims)
    return Tensor(element, tuple(dim.dim_value for dim in dims)) if element and is_static else None
