"""The ops of a model that nothing implements."""

import contextlib
import difflib
from collections import defaultdict
from dataclasses import dataclass

import onnx
from onnxruntime import SessionOptions

from ortlab import registry
from ortlab.engine import binder, libraries, stub_shapes, stubs
from ortlab.engine.library_equivalents import format_replace_call
from ortlab.engine.stub_types import Types, complete_types
from ortlab.errors import ModelError, SignatureError
from ortlab.graph import function_inlining, get_weight_type, walk_graphs, walk_nodes
from ortlab.graph.type_inference import copy_without_weights, infer_model_types
from ortlab.registry import canonicalize_domain, get_builtin_schemas
from ortlab.registry.builtin import find_builtin_schema, format_tensor_type, get_builtin_kernels
from ortlab.schema.element_types import BY_CODE
from ortlab.schema.signature import Signature

MAX_NEAR_MATCHES = 4


@dataclass(frozen=True)
class MissingOp:
    domain: str
    op_type: str
    nodes: tuple[str, ...]
    near: tuple[str, ...]
    stub: str
    replace_call: str  # The statement that puts an op of `ortlab.ops` in its place, or empty.

    def __str__(self) -> str:
        location = "node" if len(self.nodes) == 1 else f"{len(self.nodes)} nodes such as"
        heading = f"{_format_op_name(self.domain, self.op_type)}, in {location} {self.nodes[0]!r}"
        # Everything but the code is a comment, so that the text can be pasted into a cell.
        if self.replace_call:
            return f"# {heading}\n# ortlab.ops has this op:\n{self.replace_call}"
        return "\n".join([*(f"# {line}" for line in (heading, *self.near)), self.stub])


class MissingOps(list[MissingOp]):
    def __repr__(self) -> str:
        if not self:
            return "Every op of the model is implemented."
        count = f"{len(self)} op{'s' * (len(self) > 1)}"
        heading = f"# Nothing implements {count} of the model. A cell to start from:"
        return "\n\n".join([heading, *map(str, self)])


def _format_op_name(domain: str, name: str) -> str:
    qualified_name = f"{domain}::{name}" if domain else name
    return qualified_name if qualified_name.isprintable() else repr(qualified_name)


def find_unimplemented(
    proto: onnx.ModelProto, options: SessionOptions | None = None
) -> set[tuple[str, str]]:
    """Return the domain and op type of each unimplemented op, ignoring element types.

    An op of a library that is registered with `options` is implemented.
    """
    functions = {(function.domain, function.name) for function in proto.functions}

    def is_implemented(domain: str, name: str, opset: int | None) -> bool:
        if (domain, name) in functions or registry.find_definition(domain, name, opset):
            return True
        if (canonicalize_domain(domain), name) in get_builtin_schemas():
            return _is_built_in(canonicalize_domain(domain), name, opset, None)
        return options is not None and libraries.has_custom_op(options, domain, name, opset or 1)

    return {key[:2] for key in binder.collect_op_keys(proto) if not is_implemented(*key)}


def _is_built_in(domain: str, name: str, opset: int | None, first_type: int | None) -> bool:
    if not (schema := find_builtin_schema(domain, name, opset)):
        return False
    all_kernels = get_builtin_kernels()
    if all_kernels is None or name == "Constant" or _is_function(domain, name):
        return True
    version, kernels = schema.since_version, all_kernels.get((domain, name), [])
    kernels = [k for k in kernels if k.version_range[0] <= version <= k.version_range[1]]
    if first_type is None or not schema.inputs:
        return bool(kernels)
    # ONNX Runtime casts float16 to float32 for an op that lacks it.
    code = onnx.TensorProto.FLOAT if first_type == onnx.TensorProto.FLOAT16 else first_type
    accepted, variable = set(map(format_tensor_type, (code, first_type))), schema.inputs[0].typeStr
    return any(accepted.intersection(k.type_constraints.get(variable, accepted)) for k in kernels)


def _is_function(domain: str, name: str) -> bool:
    if not onnx.defs.has(name, domain):
        return False
    schema = onnx.defs.get_schema(name, domain)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def find_missing(proto: onnx.ModelProto, options: SessionOptions | None = None) -> MissingOps:
    """An op of a library that is registered with `options` is not missing."""
    proto = _copy_without_weights(proto)
    # A node in a function has types and attribute values only where the function is called.
    with contextlib.suppress(ModelError):
        function_inlining.inline_functions(proto, lambda key, _: not registry.find_definition(*key))
    types, opsets = _infer_types(proto), binder.get_opset_imports(proto)
    absent = find_unimplemented(proto, options)
    functions = {(function.domain, function.name) for function in proto.functions}
    groups: dict[tuple[str, str], list[onnx.NodeProto]] = defaultdict(list)
    reasons: dict[tuple[str, str], tuple[str, ...]] = {}
    for node in walk_nodes(proto):
        key = canonicalize_domain(node.domain), node.op_type
        if (node.domain, node.op_type) in absent:
            groups[key].append(node)
        elif (node.domain, node.op_type) in functions:
            continue
        elif reason := _find_type_mismatch(node, opsets.get(key[0]), types):
            groups[key].append(node)
            reasons.setdefault(key, (reason,))
    if groups:
        types = complete_types(list(walk_nodes(proto)), set(groups), types, opsets)
    missing = MissingOps()
    for key, nodes in groups.items():
        names = tuple(node.name or next(iter(node.output), "") for node in nodes)
        near = reasons.get(key) or _describe_near_matches(*key, opsets.get(key[0]))
        stub = stubs.generate_stub(nodes, types, built_in=key in get_builtin_schemas())
        missing.append(MissingOp(*key, names, near, stub, format_replace_call(*key, nodes)))
    return missing


def _find_type_mismatch(node: onnx.NodeProto, opset: int | None, types: Types) -> str | None:
    codes = [types[name].elem_type if name in types else 0 for name in node.input]
    if definition := registry.find_definition(node.domain, node.op_type, opset):
        return _match_signature(definition.signature, node, codes)
    domain = canonicalize_domain(node.domain)
    if (domain, node.op_type) not in get_builtin_schemas():
        return None  # A library implements it, for types that only the library knows.
    first_type = next(iter(codes), None)
    if first_type and not _is_built_in(domain, node.op_type, opset, first_type):
        element = onnx.TensorProto.DataType.Name(first_type).lower()
        return f"ONNX Runtime has this op, but not for the type {element}."
    return None


def _match_signature(signature: Signature, node: onnx.NodeProto, codes: list[int]) -> str | None:
    """Return why the element types `codes` do not match `signature`, or None."""
    values = {proto.name: proto.i for proto in node.attribute}
    try:
        attributes = {
            attribute.name: attribute.coerce_value(values.get(attribute.name, attribute.default))
            for attribute in signature.shape_attributes
            if attribute.kind == "DType"
        }
        signature.infer_output_types([BY_CODE.get(code) for code in codes], attributes)
    except SignatureError as error:
        return f"It is defined, but for another type: {error}."
    except KeyError:
        pass  # The model's type information is incomplete.
    return None


def _describe_near_matches(domain: str, name: str, opset: int | None) -> tuple[str, ...]:
    known = {
        key: (schemas[0].since_version, "ONNX Runtime has")
        for key, schemas in get_builtin_schemas().items()
        if ".internal" not in key[0] and "nchwc" not in key[0]
    }
    for definition in sorted(registry.get_definitions(), key=lambda op: -op.version):
        known[definition.domain, definition.name] = definition.version, "You have defined"
    names = {known_name.lower() for _, known_name in known}
    matches = difflib.get_close_matches(name.lower(), names, MAX_NEAR_MATCHES, 0.85)
    keys = [key for key in known if key[1].lower() in matches]
    keys.sort(key=lambda key: (key[0] != domain, matches.index(key[1].lower()), key))
    lines = []
    for key in keys:
        version, subject = known[key]
        if key != (domain, name):
            relation = "in another case" if key[1].lower() == name.lower() else "a similar name"
            relation = "in another domain" if key[1] == name else relation
            lines.append(f"{subject} {_format_op_name(*key)}, {relation}.")
        elif opset is not None and version > opset:
            imported = f"the model imports version {opset}"
            lines.append(f"{subject} it from version {version}, but {imported}.")
    return tuple(lines[:MAX_NEAR_MATCHES])


def infer_known_types(proto: onnx.ModelProto) -> Types:
    """Return the types that onnx can infer, from a copy of the model without weights."""
    return _infer_types(_copy_without_weights(proto))


def _copy_without_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = copy_without_weights(proto, keep_defaults=False)
    # Inference would do arithmetic on a size of -1.
    for value in _list_values(copy):
        for dim in filter(stub_shapes.is_unknown_dimension, value.type.tensor_type.shape.dim):
            dim.Clear()
    return copy


def _list_values(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    graphs = [graph for graph in walk_graphs(proto.graph) if isinstance(graph, onnx.GraphProto)]
    return [value for graph in graphs for value in (*graph.input, *graph.value_info, *graph.output)]


def _infer_types(proto: onnx.ModelProto) -> Types:
    types = [(weight.name, get_weight_type(weight)) for weight in proto.graph.initializer]
    types += [(value.name, value.type) for value in _list_values(infer_model_types(proto))]
    return {name: type_.tensor_type for name, type_ in types if type_.tensor_type.elem_type}
