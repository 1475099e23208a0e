"""Type inference around missing ops. ONNX infers forward only, and stops at an unknown op."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, TensorProto, TypeProto

from ortlab import registry
from ortlab.graph.traversal import get_subgraphs
from ortlab.registry import builtin, canonicalize_domain
from ortlab.schema.element_types import BY_CODE
from ortlab.schema.signature import expand_variadic

Types = Mapping[str, TypeProto.Tensor]
# Tensors that share one element type, and the codes that it may have.
_Constraint = tuple[Sequence[str], Iterable[int]]
_Parameter = tuple[str, str | None, list[int]]  # A tensor, its type variable, and allowed codes.

_CODES = {builtin.format_tensor_type(code): code for code in TensorProto.DataType.values()}
_ALL_CODES = frozenset(_CODES.values())
_DEFAULT_CODES = (TensorProto.FLOAT, TensorProto.INT64, *BY_CODE)
_SHAPE_PRESERVING_OPS = frozenset(
    {"Abs", "Cast", "CastLike", "Ceil", "Clip", "Cos", "CumSum", "Dropout", "Elu", "Erf", "Exp"}
    | {"Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LayerNormalization", "LeakyRelu"}
    | {"Log", "LogSoftmax", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu"}
    | {"Sigmoid", "Sign", "Sin", "Softmax", "Softplus", "Sqrt", "Tanh", "BatchNormalization"}
)


@dataclass(eq=False)
class _TypeVariable:
    names: list[str]
    codes: frozenset[int]


class _Solver:
    def __init__(self) -> None:
        self.variables: dict[str, _TypeVariable] = {}

    def get_codes(self, name: str) -> frozenset[int]:
        return self.variables[name].codes if name in self.variables else _ALL_CODES

    def get_code(self, name: str) -> int | None:
        codes = self.get_codes(name)
        return min(codes) if len(codes) == 1 else None

    def add_constraint(self, names: Sequence[str], allowed: Iterable[int]) -> None:
        """A constraint that contradicts earlier ones is ignored."""
        names = list(filter(None, names))
        variables = {self.variables.setdefault(n, _TypeVariable([n], _ALL_CODES)) for n in names}
        codes = frozenset(allowed).intersection(*(variable.codes for variable in variables))
        if not variables or not codes:
            return
        merged = max(variables, key=lambda variable: len(variable.names))
        merged.codes = codes
        for variable in variables - {merged}:
            merged.names += variable.names
            self.variables.update(dict.fromkeys(variable.names, merged))


def complete_types(
    nodes: list[NodeProto], missing: set[tuple[str, str]], known: Types, opsets: dict[str, int]
) -> Types:
    """`known`, and what follows from the consumers of tensors. `nodes` are in topological order.

    An output of a missing op that may still have several types gets the most likely one.
    """
    solver = _Solver()
    for name, tensor in known.items():
        solver.add_constraint([name], [tensor.elem_type])
    missing_nodes = []
    for node in nodes:
        domain = canonicalize_domain(node.domain)
        if (domain, node.op_type) in missing:
            missing_nodes.append(node)
            continue
        for names, codes in _list_constraints(node, domain, opsets.get(domain)):
            solver.add_constraint(names, codes)
    _choose_output_types(solver, missing_nodes)

    solved = {name: solver.get_code(name) for name in solver.variables}
    types = {name: TypeProto.Tensor(elem_type=code) for name, code in solved.items() if code}
    shapes = {name: tensor.shape for name, tensor in known.items() if tensor.HasField("shape")}
    pairs = [
        (node.input[0], node.output[0])
        for node in nodes
        if node.op_type in _SHAPE_PRESERVING_OPS and not canonicalize_domain(node.domain)
        if node.input and node.output
    ]
    for source, target in [*(pair[::-1] for pair in reversed(pairs)), *pairs]:
        if source in shapes:
            shapes.setdefault(target, shapes[source])
    for name in types.keys() & shapes.keys():
        types[name].shape.CopyFrom(shapes[name])
    return types


def _choose_output_types(solver: _Solver, nodes: Sequence[NodeProto]) -> None:
    """Prefer the type that an equal node has, then that of an input, then a default."""

    def get_key(node: NodeProto, index: int) -> tuple[Any, ...]:
        return node.domain, node.op_type, index, *map(solver.get_code, node.input[:1])

    for node in nodes:
        for index, name in enumerate(node.output):
            if not name or solver.get_code(name):
                continue
            key = get_key(node, index)
            # The input type of a later node may be unknown, because it depends on this output.
            keys = key, (*key[:3], None)
            peers = [peer for peer in nodes if peer.op_type == node.op_type]
            outputs = [(peer, peer.output[index]) for peer in peers if index < len(peer.output)]
            similar = [output for peer, output in outputs if get_key(peer, index) in keys]
            preferred = [*map(solver.get_code, [*similar, *node.input[:1]]), *_DEFAULT_CODES]
            codes = solver.get_codes(name)
            allowed = [code for code in preferred if code and code in codes]
            solver.add_constraint([name], allowed[:1])


def _list_constraints(node: NodeProto, domain: str, opset: int | None) -> Iterator[_Constraint]:
    if definition := registry.find_definition(domain, node.op_type, opset):
        signature = definition.signature
        parameters = [
            (name, port.type.variable, [element.code for element in port.type.elements])
            for names, ports in ((node.input, signature.inputs), (node.output, signature.outputs))
            for name, port in zip(names, expand_variadic(ports, len(names)), strict=False)
        ]
    elif schema := builtin.find_builtin_schema(domain, node.op_type, opset):
        parameters = list(_match_parameters(node.input, schema.inputs))
        parameters += _match_parameters(node.output, schema.outputs)
        yield from _list_subgraph_constraints(node)
    else:
        return
    first_names: dict[str, str] = {}
    for name, variable, codes in parameters:
        if name:
            yield [name, first_names.setdefault(variable, name) if variable else name], codes


def _match_parameters(names: Sequence[str], formals: Sequence[Any]) -> Iterator[_Parameter]:
    """Pair each tensor with its formal parameter. The last one may be variadic."""
    for name, formal in zip(names, [*formals, *list(formals[-1:]) * len(names)], strict=False):
        variable = formal.typeStr if formal.isHomogeneous else None
        yield name, variable, [_CODES[text] for text in formal.types if text in _CODES]


def _list_subgraph_constraints(node: NodeProto) -> Iterator[_Constraint]:
    """The inputs and outputs of a control-flow node align with the last ones of its subgraphs."""
    if node.op_type not in ("If", "Loop", "Scan"):
        return
    for graph in get_subgraphs(node):
        for names, values in ((node.input, graph.input), (node.output, graph.output)):
            for name, value in zip(reversed(names), reversed(values), strict=False):
                yield [name, value.name], _ALL_CODES
