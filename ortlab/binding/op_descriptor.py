"""Converts a signature to the runtime's `ortlab_op`, and to ONNX Runtime's `OrtCustomOp`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from ortlab.binding.devices import CPU, CUDA, Device
from ortlab.binding.ffi import allocate_permanent, ffi, get_constant, lib
from ortlab.errors import SignatureError
from ortlab.schema.attributes import REQUIRED, Attribute
from ortlab.schema.dims import Dim
from ortlab.schema.element_types import ElementType, get_element_type
from ortlab.schema.signature import Signature, TensorParameter

MAX_OVERLOADS = 512

_op_ids = itertools.count()

# The element type of each of some type variables.
TypeAssignment = tuple[tuple[str, ElementType], ...]
TypeMap = dict[str, ElementType]


class OpDescriptor:
    """One op under one signature. It lives as long as the process."""

    def __init__(
        self, name: str, version: int, signature: Signature, *, has_shape_function: bool
    ) -> None:
        self.name, self._signature = name, signature
        self._overloads: dict[tuple[TypeAssignment, str, Device], list[Any]] = {}
        ports = _create_ports(signature)
        op = self.op = allocate_permanent("ortlab_op *")
        op.id, op.name, op.version = next(_op_ids), _intern_string(name), version
        op.input_count, op.output_count = len(signature.inputs), len(signature.outputs)
        op.inputs, op.outputs = ports, ports + op.input_count
        op.symbol_count = len(signature.symbols)
        op.shape_attributes = shape_attributes = _create_shape_attributes(signature)
        op.shape_attribute_count = len(shape_attributes)
        op.inplace_map, op.alias_map = _create_map(signature.inplace), _create_map(signature.alias)
        op.has_shape_function = has_shape_function

    def set_fallback(
        self,
        model: bytes,
        assumed_ranks: Sequence[int] = (),
        shape_sources: Sequence[int] = (),
        broadcast_targets: Sequence[int] = (),
    ) -> None:
        """Set the fields of `ortlab_op` that have these names. An empty sequence checks nothing."""
        if assumed_ranks:
            self.op.assumed_ranks = allocate_permanent("int64_t[]", list(assumed_ranks))
        if shape_sources:
            self.op.shape_sources = allocate_permanent("uint64_t[]", list(shape_sources))
        if broadcast_targets:
            self.op.broadcast_targets = allocate_permanent("int64_t[]", list(broadcast_targets))
        self.op.fallback_model_size = len(model)
        self.op.fallback_model = allocate_permanent("uint8_t[]", list(model))

    def invalidate_plans(self) -> None:
        """Make every node create a new plan on its next call."""
        self.op.generation += 1

    def get_overloads(
        self, fixed: TypeAssignment = (), suffix: str = "", *, device: Device = CPU
    ) -> list[Any]:
        key = fixed, suffix, device
        if key not in self._overloads:
            assignments = _enumerate_assignments(self._signature, dict(fixed))
            if device is CUDA:
                restrict = partial(_restrict_to_cuda, self._signature)
                assignments = itertools.chain.from_iterable(map(restrict, assignments))
            self._overloads[key] = [
                self._create_overload(assignment, suffix, device) for assignment in assignments
            ]
        return self._overloads[key]

    def _create_overload(self, assignment: TypeMap, suffix: str, device: Device) -> Any:
        codes = []
        for port in self._signature.inputs + self._signature.outputs:
            assigned = assignment.get(port.type.variable or "")
            elements = [assigned] if assigned else port.type.elements
            codes.append(elements[0].code if len(elements) == 1 else 0)
        overload = allocate_permanent("ortlab_overload *")
        overload.op, overload.types = self.op, allocate_permanent("int64_t[]", codes)
        overload.name, overload.on_gpu = _intern_string(self.name + suffix), device is CUDA
        lib.ortlab_fill_callbacks(overload)
        return ffi.addressof(overload, "base")


def _enumerate_assignments(signature: Signature, fixed: TypeMap) -> Iterator[TypeMap]:
    """Yield the type combinations to register, so that outputs are typed even with no shape.

    Inference cannot set a type alone, and ONNX Runtime's fallback is the type of the last generic
    input. If that would be wrong, all families but one get an overload for each member.
    """
    types = [port.type for port in signature.inputs]
    generic = [t for t in types if len(t.elements) > 1 and t.variable not in fixed]
    families = {tensor.variable: tensor.elements for tensor in generic if tensor.variable}
    output_families = {port.type.variable or "" for port in signature.outputs} & families.keys()
    is_last = generic and not generic[-1].optional and output_families == {generic[-1].variable}
    if is_last or not output_families:
        families = {}
    elif not any(tensor_type.is_mixed for tensor_type in generic):
        del families[max(sorted(output_families), key=lambda variable: len(families[variable]))]
    return _expand_families(fixed, families)


def _restrict_to_cuda(signature: Signature, assignment: TypeMap) -> Iterator[TypeMap]:
    """Exclude the types that CUDA kernels do not support, so that such nodes run on the CPU."""
    families = {}
    for tensor in (port.type for port in signature.inputs):
        supported = [element for element in tensor.elements if element.is_supported_on_cuda]
        if tensor.variable and len(supported) < len(tensor.elements):
            families[tensor.variable] = supported
    if all(element.is_supported_on_cuda for element in assignment.values()):
        yield from _expand_families(assignment, families)


def _expand_families(fixed: TypeMap, families: dict[str, Any]) -> Iterator[TypeMap]:
    """Yield `fixed` with each combination of the members of the other families."""
    families = {name: members for name, members in families.items() if name not in fixed}
    if math.prod(map(len, families.values())) > MAX_OVERLOADS:
        families = {}  # Node creation then rejects a wrongly inferred type.
    for elements in itertools.product(*families.values()):
        yield fixed | dict(zip(families, elements, strict=True))


@cache
def _intern_string(text: str) -> Any:
    return allocate_permanent("char[]", text.encode())


def _create_map(pairs: Sequence[tuple[int, int]]) -> Any:
    sides = [allocate_permanent("int[]", side) for side in zip(*pairs, strict=True)]
    record = ffi.new("ortlab_map *", [len(pairs), *sides])
    if pairs and lib.ortlab_intern_map(record) < 0:
        raise SignatureError(
            f"a process can have {lib.ORTLAB_MAX_MAPS} different inplace and alias maps"
        )
    return record[0]


def _create_dim(dim: Dim, symbols: list[str]) -> tuple[Any, ...]:
    steps = [
        (get_constant(opcode), symbols.index(value) if isinstance(value, str) else value)
        for opcode, value in dim.steps
    ]
    symbol = symbols.index(dim.symbol) if dim.symbol else -1
    return _intern_string(dim.text), symbol, len(steps), allocate_permanent("ortlab_step[]", steps)


def _create_ports(signature: Signature) -> Any:
    attribute_names = [attribute.name for attribute in _get_type_attributes(signature)]
    aliases = {signature.outputs[output].name: source for source, output in signature.alias}
    type_inputs = {p.type.variable: i for i, p in enumerate(signature.inputs) if p.is_required}

    def create_port(port: TensorParameter) -> dict[str, Any]:
        tensor, attribute = port.type, port.type.type_attribute
        dims = [_create_dim(dim, signature.symbols) for dim in port.dims]
        return {
            "name": _intern_string(port.name),
            "text": _intern_string(str(tensor)),
            "optional": tensor.optional,
            "variadic": port.variadic,
            "is_mixed": tensor.is_mixed,
            "on_host": tensor.host,
            "loops": tensor.loops,
            "has_unknown_rank": port.has_unknown_rank,
            "has_dynamic_shape": port.has_dynamic_shape,
            "min_arity": tensor.min_arity or 0,
            "type_input": type_inputs.get(tensor.variable, -1) if tensor.variable else -1,
            "type_attribute": attribute_names.index(attribute) if attribute else -1,
            "alias": aliases.get(port.name, -1),
            "rank": len(port.dims),
            "dims": allocate_permanent("ortlab_dim[]", dims),
        }

    ports = [create_port(port) for port in signature.inputs + signature.outputs]
    return allocate_permanent("ortlab_port[]", ports)


def _get_type_attributes(signature: Signature) -> list[Attribute]:
    return [attribute for attribute in signature.shape_attributes if attribute.kind == "DType"]


def _create_shape_attributes(signature: Signature) -> Any:
    """Return a row for each type attribute, and then for each symbol that an attribute binds."""
    rows: list[tuple[Any, ...]] = []
    for attribute in _get_type_attributes(signature):
        has_default = attribute.default is not REQUIRED
        code = getattr(get_element_type(attribute.default), "code", 0) if has_default else 0
        rows.append((_intern_string(attribute.name), -1, has_default, code))
    defaults = {a.name: a.default for a in signature.attributes if a.default is not REQUIRED}
    sizes = signature.get_attribute_sizes(defaults)
    for symbol in signature.attribute_symbols:
        default = symbol in sizes, sizes.get(symbol, 0)
        rows.append((_intern_string(symbol), signature.symbols.index(symbol), *default))
    return allocate_permanent("ortlab_shape_attribute[]", rows)
