"""Inlines model-local functions.

`onnx.inliner` drops attribute defaults. onnx_ir's pass rejects sparse tensors, string lists that
are not UTF-8, and a function whose opset imports differ from the model's.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableSequence

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from ortlab.errors import ModelError
from ortlab.graph import limits, names, traversal
from ortlab.graph.opset_conversion import convert_node, normalize_domain, rename_tensors
from ortlab.graph.topological_sort import sort_topologically

OperatorKey = tuple[str, str]  # Domain and op type.
_FunctionId = tuple[str, str, str]  # Domain, name and overload.
_CallStack = tuple[_FunctionId, ...]
_Arguments = Mapping[str, AttributeProto]  # The attributes of a call, by name.

_MAX_CALL_DEPTH = 100


def inline_functions(
    model: ModelProto, should_inline: Callable[[OperatorKey, set[OperatorKey]], bool]
) -> bool:
    """Inline, in place, each function for which `should_inline(key, reachable_operators)` holds.

    Returns whether a call was inlined.
    """
    operators: dict[OperatorKey, set[OperatorKey]] = defaultdict(set)
    for function in model.functions:
        operators[_get_id(function)[:2]].update(callee[:2] for callee in _get_callees(function))
    selected = {
        key
        for key, direct in operators.items()
        if should_inline(key, set(sort_topologically(direct, lambda op: operators.get(op, ()))))
    }
    if not selected:
        return False
    functions = {_get_id(function): function for function in model.functions}
    inliner = _Inliner(model, {key: functions[key] for key in functions if key[:2] in selected})
    inliner.inline_calls(model.graph, ())

    # A function that was not inlined may still call one that was.
    callees = {key: _get_callees(function) for key, function in functions.items()}
    roots = functions.keys() - inliner.inlined
    required = set(sort_topologically(roots, lambda key: callees.get(key, ())))
    traversal.remove_items(model.functions, lambda function: _get_id(function) not in required)
    return bool(inliner.inlined)


def _get_id(item: FunctionProto | NodeProto) -> _FunctionId:
    name = item.name if isinstance(item, FunctionProto) else item.op_type
    return normalize_domain(item.domain), name, item.overload


def _get_callees(body: traversal.Body) -> set[_FunctionId]:
    return set(map(_get_id, traversal.walk_body_nodes(body)))


def _get_versions(*owners: FunctionProto | ModelProto) -> dict[str, int]:
    return {normalize_domain(e.domain): e.version for owner in owners for e in owner.opset_import}


def _replace_nodes(body: traversal.Body, nodes: list[NodeProto]) -> None:
    del body.node[:]
    body.node.extend(nodes)


class _Inliner:
    def __init__(self, model: ModelProto, functions: Mapping[_FunctionId, FunctionProto]) -> None:
        self.inlined: set[_FunctionId] = set()
        self._model, self._functions = model, functions
        self._versions = _get_versions(*model.functions, model)
        bodies = list(traversal.walk_graphs(model.graph))
        self._tensor_names = names.NameGenerator(
            [name for body in bodies for name in traversal.get_defined_names(body)]
            + [value.name for body in bodies for value in body.value_info]
        )
        self._node_names = names.NameGenerator(node.name for body in bodies for node in body.node)
        self._node_count = 0

    def inline_calls(self, graph: GraphProto, call_stack: _CallStack) -> None:
        if not self._functions.keys().isdisjoint(_get_callees(graph)):
            _replace_nodes(graph, list(self._expand_calls(graph, graph, call_stack)))

    def _expand_calls(
        self, body: traversal.Body, graph: GraphProto, call_stack: _CallStack
    ) -> Iterator[NodeProto]:
        """Yield the nodes of `body` with calls expanded, for insertion into `graph`."""
        for node in body.node:
            for subgraph in traversal.get_subgraphs(node):
                self.inline_calls(subgraph, call_stack)
            key = _get_id(node)
            if key not in self._functions:
                yield node
                continue
            if key in call_stack or len(call_stack) >= _MAX_CALL_DEPTH:
                raise ModelError(
                    f"Cannot inline the function {node.op_type!r}: it is recursive, or the call "
                    f"depth exceeds {_MAX_CALL_DEPTH}."
                )
            self.inlined.add(key)
            instance = self._instantiate_function(self._functions[key], node)
            graph.value_info.extend(instance.value_info)
            yield from self._expand_calls(instance, graph, (*call_stack, key))

    def _instantiate_function(self, function: FunctionProto, call: NodeProto) -> FunctionProto:
        """Copy `function`, bind it to `call`, and convert it to the model's opsets."""
        prefix = f"Cannot inline the function {function.name!r}"
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(
                f"{prefix}: it has {len(function.input)} inputs and {len(function.output)} "
                f"outputs, but a call has {len(call.input)} and {len(call.output)}."
            )
        self._node_count += sum(len(graph.node) for graph in traversal.walk_graphs(function))
        if self._node_count > limits.MAX_NODES:
            raise ModelError(f"{prefix}: the model would exceed {limits.MAX_NODES} nodes.")
        instance = copy.deepcopy(function)

        renames: dict[str, str] = dict.fromkeys(function.input, "")
        renames.update(zip(function.input, call.input, strict=False))
        aliases = []  # An output that is also an input, or an earlier output.
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in renames:
                aliases.append(onnx.helper.make_node("Identity", [renames[formal]], [actual]))
            elif actual:
                renames[formal] = actual
        local_names = [
            name for name in traversal.get_defined_names(function) if name not in renames
        ]
        renames |= {name: self._tensor_names.make_unique_name(name) for name in local_names}
        self._rename_nodes(instance, renames)

        # Shapes differ from call to call, but an op's output type may be declared only here.
        del instance.value_info[:]
        instance.value_info.extend(
            onnx.helper.make_tensor_value_info(renames[value.name], element_type, None)
            for value in function.value_info
            if value.name in local_names and (element_type := value.type.tensor_type.elem_type)
        )

        for default in instance.attribute_proto:
            if default.HasField("g"):
                self._rename_graph(default.g, renames)
        versions = _get_versions(function)
        arguments = {entry.name: entry for entry in (*instance.attribute_proto, *call.attribute)}
        try:
            self._bind_nodes(instance, arguments, versions)
        except ModelError as error:
            raise ModelError(f"{prefix}: {error}") from None
        instance.node.extend(aliases)
        for domain in [*versions, *([""] if aliases else [])]:
            if domain not in _get_versions(self._model):
                version = self._versions.setdefault(domain, 21)
                self._model.opset_import.add(domain=domain, version=version)
        return instance

    def _rename_nodes(self, body: traversal.Body, renames: Mapping[str, str]) -> None:
        for node in body.node:
            node.name = self._node_names.make_unique_name(node.name or node.op_type)
            rename_tensors(node, renames)
            for subgraph in traversal.get_subgraphs(node):
                self._rename_graph(subgraph, renames)

    def _rename_graph(self, graph: GraphProto, outer: Mapping[str, str]) -> None:
        renames = dict(outer)
        renames |= {
            n: self._tensor_names.make_unique_name(n) for n in traversal.get_defined_names(graph)
        }
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for values in (graph.input, graph.output, graph.value_info, graph.initializer, sparse):
            for value in values:
                value.name = renames.get(value.name, value.name)
        self._rename_nodes(graph, renames)

    def _bind_nodes(
        self, body: traversal.Body, arguments: _Arguments, versions: Mapping[str, int]
    ) -> None:
        """Resolve attribute references, and convert from the opset `versions` to the model's."""
        nodes = []
        for node in body.node:
            for subgraph in traversal.get_subgraphs(node):
                self._bind_nodes(subgraph, arguments, versions)
            _resolve_references(node.attribute, arguments)
            domain = normalize_domain(node.domain)
            if domain in versions:
                source, target = versions[domain], self._versions[domain]
                nodes += convert_node(node, source, target, self._tensor_names)
            else:
                nodes.append(node)
        _replace_nodes(body, nodes)


def _resolve_references(attributes: MutableSequence[AttributeProto], arguments: _Arguments) -> None:
    """A reference to an absent argument is removed, so that the operator's own default applies."""
    for index in reversed(range(len(attributes))):
        name, reference = attributes[index].name, attributes[index].ref_attr_name
        if reference in arguments:
            attributes[index].CopyFrom(arguments[reference])
            attributes[index].name = name
        elif reference:
            del attributes[index]
