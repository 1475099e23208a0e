"""Converting a model to the tree of items and the tensors that the view draws.

Invalid graphs are accepted: unsorted, with cycles, with dangling inputs or with duplicate names.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from ortlab.errors import ModelError
from ortlab.graph import Body, get_consumed_names, get_output_names, walk_graphs
from ortlab.graph.traversal import Weight
from ortlab.registry import canonicalize_domain
from ortlab.widgets.graph import literals, scopes, shapes
from ortlab.widgets.graph.ops import Op
from ortlab.widgets.graph.tree import UNKNOWN, Tensor, TreeNode, ValueType, make_group

MAX_NODES = 500_000
MAX_CALL_DEPTH = 32

# A shape computation may read a small constant, but a larger constant is a weight.
_MAX_SHAPE_CONSTANT_SIZE = 64
_DATA_OP_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dequantize")

FunctionKey = tuple[str, str, str]
SymbolTable = ChainMap[str, Tensor]


class GraphHierarchy:
    """`root` is the tree. `needs_validation` is true if the model may have structural errors."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.tensors: list[Tensor] = []
        self.ops: dict[Op, int] = {}
        self.nodes: dict[str, TreeNode] = {}
        self.constant_nodes: set[str] = set()
        self.constant_count = 0
        self.needs_validation = not model.opset_import

        self._opsets = {_decode_domain(opset.domain): opset.version for opset in model.opset_import}
        self._op_indices: dict[tuple[str, str, bool], int] = {}
        self._notes: dict[bytes, str] = {}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        if is_recursive := _check_size(model, self._functions):
            self._functions.clear()
            self.needs_validation = True
        typed = model.graph if is_recursive else shapes.infer_graph_types(model)
        self.root = make_group("body", "", self._build_graph(model.graph, typed, ChainMap(), ""))

    def _build_graph(
        self, graph: onnx.GraphProto, typed: onnx.GraphProto, outer: SymbolTable, prefix: str
    ) -> list[TreeNode]:
        types = shapes.get_declared_types(typed)
        names = outer.new_child()
        local = names.maps[0]
        for weight in graph.initializer:
            self.needs_validation |= weight.name in local
            local[weight.name] = self._set_constant(self._add_tensor(weight.name, {}), weight)
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            local[name] = self._set_constant(self._add_tensor(name, {}), sparse)
        inputs = []
        for value in graph.input:
            if value.name not in local:
                tensor = local[value.name] = self._add_tensor(value.name, types)
                inputs.append(TreeNode("input", tensor.name, outputs=[tensor]))
            elif local[value.name].value is None:
                self.needs_validation = True
        missing: list[TreeNode] = []
        inner = self._build_nodes(graph, typed, types, names, missing, prefix, {})
        outputs = []
        for name in get_output_names(graph):
            tensor = self._resolve_tensor(name, names, missing)
            outputs.append(TreeNode("output", _decode_name(name), inputs=[tensor]))
        inputs, missing, outputs = map(scopes.group_terminals, (inputs, missing, outputs))
        return [*inputs, *missing, *inner, *outputs]

    def _build_call(self, function: onnx.FunctionProto, call: TreeNode) -> list[TreeNode]:
        """Return the function's nodes, connected directly to the tensors of `call`."""
        arguments: dict[str, Any] = dict.fromkeys(function.input)
        arguments.update(zip(function.input, call.inputs, strict=False))
        returned = {name: t for name, t in zip(function.output, call.outputs, strict=False) if t}
        types = shapes.get_declared_types(function)
        missing: list[TreeNode] = []
        names, prefix = ChainMap(arguments), f"{call.name}/"
        inner = self._build_nodes(function, function, types, names, missing, prefix, returned)
        return [*scopes.group_terminals(missing), *inner]

    def _build_nodes(
        self,
        body: Body,
        typed: Body,
        types: Mapping[str, ValueType],
        names: SymbolTable,
        missing: list[TreeNode],
        prefix: str,
        returned: Mapping[str, Tensor],
    ) -> list[TreeNode]:
        local = names.maps[0]
        # Outputs are declared first, since a node may precede its producers.
        items: list[tuple[TreeNode, onnx.NodeProto]] = []
        producers: dict[Tensor | None, TreeNode] = {}
        for position, node in enumerate(body.node):
            outputs = [
                returned.get(name) or self._add_tensor(name, types) if name else None
                for name in node.output
            ]
            for name, tensor in zip(node.output, outputs, strict=True):
                if tensor and local.setdefault(name, tensor) is not tensor:
                    self.needs_validation = True
            if node.op_type == "Constant" and self._inline_constant(node, outputs):
                continue
            item = TreeNode("node", "", outputs=outputs, body=body, position=position)
            items.append((item, node))
            producers.update((tensor, item) for tensor in outputs if tensor)

        for item, node in items:
            item.inputs = [
                (local.get(name) or self._resolve_tensor(name, names, missing)) if name else None
                for name in node.input
            ]
            self._register_node(item, node, prefix)
            consumed = item.inputs
            if subgraphs := self._build_subgraphs(item, node, typed, names, prefix):
                item.children = subgraphs
                consumed = [names.get(name) for name in get_consumed_names(node)]
            elif function := self._functions.get((node.domain, node.op_type, node.overload)):
                item.children = self._build_call(function, item)
            item.predecessors = [producers[tensor] for tensor in consumed if tensor in producers]
            self._classify_node(item, node)
            # Of two tensors with one name, a node consumes the last one that precedes it.
            if self.needs_validation:
                local.update((tensor.name, tensor) for tensor in item.outputs if tensor)

        paths = {item: scopes.get_scope_path(node) for item, node in items}
        nodes = list(paths)
        if any(other.position >= item.position for item in nodes for other in item.predecessors):
            self.needs_validation = True
            nodes = scopes.sort_topologically(nodes)
        return scopes.build_top_level(nodes, paths)

    def _register_node(self, item: TreeNode, node: onnx.NodeProto, prefix: str) -> None:
        op_type = _decode_name(node.op_type)
        is_function = (node.domain, node.op_type, node.overload) in self._functions
        key = (node.domain, op_type, is_function)
        if key not in self._op_indices:
            domain = _decode_domain(node.domain)
            op = Op(domain, op_type, self._opsets.get(domain), is_function)
            self._op_indices[key] = self.ops.setdefault(op, len(self.ops))
        item.op = self._op_indices[key]
        item.name = prefix + _decode_name(node.name)
        if not node.name or item.name in self.nodes:
            self.needs_validation |= bool(node.name)
            item.name = f"{item.name if node.name else prefix + op_type}#{len(self.nodes)}"
            while item.name in self.nodes:
                item.name += "'"
        self.nodes[item.name] = item

    def _build_subgraphs(
        self, item: TreeNode, node: onnx.NodeProto, typed: Body, names: SymbolTable, prefix: str
    ) -> list[TreeNode]:
        """Set `item.note` from the inline attributes, and return the node's subgraphs."""
        subgraphs, notes = [], []
        for index, attribute in enumerate(node.attribute):
            if attribute.HasField("g") or attribute.graphs:
                other = typed.node[item.position].attribute[index]
                graphs = attribute.graphs or [attribute.g], other.graphs or [other.g]
                for graph, typed_graph in zip(*graphs, strict=True):
                    children = self._build_graph(graph, typed_graph, names, prefix)
                    subgraphs.append(make_group("body", _decode_name(attribute.name), children))
            elif attribute.name in literals.INLINE_ATTRIBUTES:
                key = attribute.SerializeToString()
                if key not in self._notes:
                    self._notes[key] = literals.format_inline_attribute(attribute)
                notes.append(self._notes[key])
        item.note = "  ".join(filter(None, notes))
        if len(subgraphs) == 1:
            return list(subgraphs[0].children)
        return sorted(subgraphs, key=lambda body: body.name == "else_branch")

    def _classify_node(self, item: TreeNode, node: onnx.NodeProto) -> None:
        item.is_shape_only = _is_shape_computation(item, node)
        if item.is_shape_only:
            for tensor in filter(None, item.outputs):
                tensor.is_shape_only = True
            return
        weights = [tensor.type for tensor in item.inputs if tensor and tensor.value == ""]
        item.size = 1 + sum(child.size for child in item.children)
        item.signature = hash((item.op, *weights)) + sum(c.signature for c in item.children)

    def _add_tensor(self, name: str, types: Mapping[str, ValueType]) -> Tensor:
        tensor = Tensor(len(self.tensors), _decode_name(name), types.get(name, UNKNOWN))
        self.tensors.append(tensor)
        return tensor

    def _resolve_tensor(self, name: str, names: SymbolTable, missing: list[TreeNode]) -> Tensor:
        if name not in names:
            self.needs_validation = True
            tensor = names[name] = self._add_tensor(name, {})
            missing.append(TreeNode("missing", tensor.name, outputs=[tensor]))
        return names[name]

    def _set_constant(self, tensor: Tensor, weight: Weight) -> Tensor:
        tensor.weight = weight
        tensor.type, tensor.value = literals.describe_constant(weight)
        tensor.is_shape_only = tensor.element_count <= _MAX_SHAPE_CONSTANT_SIZE
        return tensor

    def _inline_constant(self, node: onnx.NodeProto, outputs: list[Tensor | None]) -> bool:
        """Turn a Constant node into a constant, which is displayed inside its consumers."""
        if node.domain or len(node.attribute) != 1 or len(outputs) != 1 or outputs[0] is None:
            return False
        if (weight := literals.get_constant_tensor(node.attribute[0])) is None:
            return False
        self._set_constant(outputs[0], weight)
        self.constant_nodes.add(node.name)
        self.constant_count += 1
        return True


def _is_shape_computation(item: TreeNode, node: onnx.NodeProto) -> bool:
    """Whether a node only computes sizes, axes or pads, from shapes and small constants."""
    if item.children or node.domain:
        return False
    if node.op_type in ("Shape", "Size"):
        return True
    if not item.inputs or not all(tensor.is_shape_only for tensor in item.inputs if tensor):
        return False
    types = [tensor.type for tensor in item.outputs if tensor]
    is_data = any("float" in type.element and type.dims not in (None, (), (1,)) for type in types)
    return not is_data and not _decode_name(node.op_type).startswith(_DATA_OP_PREFIXES)


def _check_size(model: onnx.ModelProto, functions: Mapping[FunctionKey, Body]) -> bool:
    """Reject a model that is too large to draw. Return whether a function is recursive."""
    measured: dict[FunctionKey, tuple[int, int]] = {}
    is_recursive = False

    def measure_bodies(bodies: Iterable[Body], callers: tuple[FunctionKey, ...]) -> tuple[int, int]:
        nonlocal is_recursive
        size = depth = 0
        for body in bodies:
            size += len(body.node)
            for node in body.node if functions else ():
                key = (node.domain, node.op_type, node.overload)
                if key in callers:
                    is_recursive = True
                elif key in functions:
                    if key not in measured and len(callers) <= MAX_CALL_DEPTH:
                        measured[key] = measure_bodies(walk_graphs(functions[key]), (*callers, key))
                    inner_size, inner_depth = measured.get(key, (0, 0))
                    size, depth = size + inner_size, max(depth, inner_depth + 1)
            if size > MAX_NODES:
                raise ModelError(
                    f"The model has more than {MAX_NODES:,} nodes, counting those of subgraphs and "
                    "each function call, which is the most that the graph view draws."
                )
        return size, depth

    if measure_bodies(walk_graphs(model.graph), ())[1] > MAX_CALL_DEPTH:
        raise ModelError(
            f"The model's functions call each other more than {MAX_CALL_DEPTH} deep, "
            "which is the most that the graph view draws."
        )
    return is_recursive


def _decode_domain(domain: str) -> str:
    return canonicalize_domain(_decode_name(domain))


def _decode_name(name: str | bytes) -> str:
    """Protobuf returns bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")
