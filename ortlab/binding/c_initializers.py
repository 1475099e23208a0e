"""Formats the runtime's structs as C initializers, so that a library and a notebook share them."""

from collections.abc import Iterable
from typing import Any

from ortlab.binding.arrays import Array, TensorRecords
from ortlab.binding.devices import Device
from ortlab.binding.ffi import KERNEL_HEADER, ffi
from ortlab.binding.op_descriptor import OpDescriptor
from ortlab.binding.plans import ExecutionPlan
from ortlab.schema.element_types import STRING

RUNTIME_DIRECTORY = KERNEL_HEADER.parent
STANDALONE_DIRECTORY = RUNTIME_DIRECTORY.parent / "standalone"

# For each field that points at an array, the field that has its length.
_LENGTH_FIELDS = {
    "inputs": "input_count",
    "outputs": "output_count",
    "shape_attributes": "shape_attribute_count",
    "input_indices": "count",
    "output_indices": "count",
    "dims": "rank",
    "steps": "step_count",
    "over": "over_count",
    "tile_sizes": "over_count",
    "output_modes": "output_mode_count",
    "shape": "rank",
    "fallback_model": "fallback_model_size",
    "assumed_ranks": "input_count",
    "broadcast_targets": "symbol_count",
    "shape_sources": "output_count",
}


def format_string(content: str | bytes) -> str:
    content = content.encode(errors="replace") if isinstance(content, str) else content
    characters = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in content)
    return f'"{"".join(characters)}"'


def _format_value(value: str | int) -> str:
    """A str is C source. The lowest int64 has no literal, and a large uint64 needs a suffix."""
    if isinstance(value, str):
        return value
    return "INT64_MIN" if value == -(2**63) else f"{value:d}{'u' * (value >= 2**63)}"


def format_array(ctype: str, items: Iterable[str | int]) -> str:
    formatted = list(map(_format_value, items))
    return f"({ctype}[]){{{', '.join(formatted)}}}" if formatted else "NULL"


def format_struct(**fields: str | int) -> str:
    formatted = (f".{name} = {_format_value(value)}" for name, value in fields.items())
    return f"{{{', '.join(formatted)}}}\n"


def _format_record(record: Any, **overrides: str | int) -> str:
    """Format a struct and its pointees. A pointer of unknown length must be in `overrides`."""
    names = [name for name, _ in ffi.typeof(record).fields]
    fields = {name: _format_field(record, name) for name in names if name not in overrides}
    return format_struct(**fields, **overrides)


def _format_field(record: Any, name: str) -> str | int:
    value = getattr(record, name)
    if not isinstance(value, ffi.CData):
        return int(value)
    if ffi.typeof(value).kind == "struct":
        return _format_record(value)
    if not value:
        return "NULL"
    item = ffi.typeof(value).item
    if item.cname == "char":
        return format_string(ffi.string(value))
    items = value[0 : getattr(record, _LENGTH_FIELDS[name])]
    if item.kind == "struct":
        items = map(_format_record, items)
    return format_array(f"const {item.cname}", items)


def format_op(descriptor: OpDescriptor) -> str:
    return _format_record(descriptor.op[0], id=0, generation=0)


def format_overloads(descriptor: OpDescriptor, op: str, devices: Iterable[Device]) -> list[str]:
    """`op` is the address of the op in the library."""
    count = descriptor.op.input_count + descriptor.op.output_count
    initializers = []
    for device in devices:
        for base in descriptor.get_overloads(device=device):
            overload = ffi.cast("ortlab_overload *", base)
            types = format_array("const int64_t", overload.types[0:count])
            initializers.append(format_struct(op=op, types=types, on_gpu=overload.on_gpu))
    return initializers


def format_plan(plan: ExecutionPlan, input_count: int) -> str:
    """Format a plan without its kernel and attributes, which are set when a model loads."""
    record = plan.record[0]
    ranks = format_array("const int64_t", record.ranks[0:input_count] if record.ranks else ())
    return _format_record(record, attributes="NULL", state="NULL", ranks=ranks)


def format_tensor(value: Array | None) -> str:
    if value is None:
        return "{0}"
    records = TensorRecords([value])
    record = records.pointer[0]
    if record.type == STRING.code:
        data = format_array("const char *const", map(format_string, value.flat))
    else:
        content = value.tobytes() + bytes(8 - value.nbytes % 8)
        data = format_array("const uint64_t", memoryview(content).cast("Q"))
    return _format_record(record, data=f"(void *){data}")
