"""Converts a node's attributes to Python values. `runtime/node.c` reads them at creation."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from onnx import AttributeProto, NodeProto

from ortlab.binding.arrays import copy_tensor, read_value
from ortlab.binding.ffi import ApiError, check_status, ffi, get_result, lib
from ortlab.errors import SignatureError
from ortlab.schema.attributes import Attribute
from ortlab.schema.element_types import BY_CODE


class _StringLists(threading.local):
    """The string lists that shape inference read from the model that this thread is loading.

    The C API exposes string lists only during inference, where it does not identify the node.
    """

    def __init__(self) -> None:
        self.seen: dict[tuple[int, str], set[tuple[bytes, ...] | None]] = {}
        self.is_consumed = False


_string_lists = _StringLists()
# By the id of their owner, then by attribute name and NUL-joined content.
_declared_lists: dict[int, dict[tuple[str, bytes], set[tuple[bytes, ...]]]] = {}


def declare_string_lists(owner: object, nodes: Iterable[NodeProto]) -> None:
    """Record the string lists of `nodes` for as long as `owner` is alive.

    The C API joins a list with NULs, so only the model can tell a separator from an item's NUL.
    """
    if id(owner) not in _declared_lists:
        weakref.finalize(owner, _declared_lists.pop, id(owner), None)
    declared = _declared_lists.setdefault(id(owner), {})
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if content := b"".join(item + b"\0" for item in attribute.strings):
            declared.setdefault((attribute.name, content), set()).add(tuple(attribute.strings))


def _split_string_list(attribute: Attribute, content: bytes) -> tuple[bytes, ...] | None:
    """The items of a NUL-joined list, or None if their boundaries are ambiguous."""
    key = attribute.name, content
    candidates = set().union(*(lists.get(key, ()) for lists in list(_declared_lists.values())))
    if candidates:
        return candidates.pop() if len(candidates) == 1 else None
    items = tuple(content.split(b"\0")[:-1])
    return None if attribute.kind == "list[bytes]" and len(items) > 1 else items


def _create_ambiguity_error(attribute: Attribute) -> SignatureError:
    return SignatureError(
        f"ONNX Runtime's C API does not give the item boundaries of `{attribute.name}`; pass the "
        "model to `ortlab.register(options, model=...)`, or use ortlab.Session"
    )


def read_in_inference(op_id: int, context: Any, attribute: Attribute) -> Any:
    """Return the value, or None if absent. Raises if it cannot be read during inference."""
    api, name = lib.ortlab_api, attribute.name.encode()
    if _string_lists.is_consumed:
        _string_lists.seen, _string_lists.is_consumed = {}, False
    try:
        handle = get_result("OrtOpAttr *", api.ShapeInferContext_GetAttribute, context, name)
    except ApiError:
        return None
    stored_type, size = get_result("OrtOpAttrType", api.OpAttr_GetType, handle), ffi.new("size_t *")
    with contextlib.suppress(ApiError):  # This call fails, but sets `size`.
        check_status(api.ReadOpAttr(handle, stored_type, ffi.NULL, 0, size))
    buffer = ffi.new("char[]", size[0] + 1)
    check_status(api.ReadOpAttr(handle, stored_type, buffer, size[0], size))
    content = ffi.unpack(buffer, size[0])
    if stored_type != lib.ORT_OP_ATTR_STRINGS:
        return attribute.from_node(_decode_content(stored_type, content))
    items = _split_string_list(attribute, content)
    _string_lists.seen.setdefault((op_id, attribute.name), set()).add(items)
    if items is None:
        raise _create_ambiguity_error(attribute)
    return attribute.from_node(items)


def read_at_creation(
    node: Any, info: Any, attribute: Attribute, strings: Mapping[str, Any] | None
) -> Any:
    """Return the value, or None if absent. `strings` has the node's string lists, if known."""
    _string_lists.is_consumed = True
    if strings and attribute.name in strings:
        return attribute.from_node(strings[attribute.name])
    record = ffi.new("ortlab_tensor *")
    stored_type = lib.ortlab_read_attribute(node, info, attribute.name.encode(), record)
    if stored_type == lib.ORT_OP_ATTR_UNDEFINED:
        return None
    if stored_type == lib.ORT_OP_ATTR_STRINGS:
        return _resolve_empty_list(node.op.id, attribute, is_known_empty=strings is not None)
    if record.value:
        with ffi.gc(record.value, lib.ortlab_api.ReleaseValue) as value:
            attribute.check_onnx_type(AttributeProto.TENSOR)
            return attribute.from_node(read_value(value))
    type_name = ffi.string(ffi.cast("OrtOpAttrType", stored_type)).removeprefix("ORT_OP_ATTR_")
    attribute.check_onnx_type(AttributeProto.AttributeType.Value(type_name))
    content = copy_tensor(record.data, BY_CODE[record.type], [record.size]).tobytes()
    return attribute.from_node(_decode_content(stored_type, content))


def _decode_content(stored_type: int, content: bytes) -> Any:
    if stored_type == lib.ORT_OP_ATTR_STRING:
        return content
    is_integer = stored_type in (lib.ORT_OP_ATTR_INT, lib.ORT_OP_ATTR_INTS)
    items = memoryview(content).cast("q" if is_integer else "f").tolist()
    return items[0] if stored_type in (lib.ORT_OP_ATTR_INT, lib.ORT_OP_ATTR_FLOAT) else items


def _resolve_empty_list(op_id: int, attribute: Attribute, *, is_known_empty: bool) -> Any:
    """At node creation a string list reads as empty, so use the value from shape inference."""
    seen = set() if is_known_empty else _string_lists.seen.get((op_id, attribute.name), set())
    if seen or not attribute.kind.startswith("list"):
        attribute.check_onnx_type(AttributeProto.STRINGS if seen else AttributeProto.INTS)
    if None in seen:
        raise _create_ambiguity_error(attribute)
    if len(seen) > 1:
        raise SignatureError(
            f"nodes of this op have different lists for `{attribute.name}`, and ONNX Runtime's C "
            "API does not identify their nodes; use ortlab.Session"
        )
    return attribute.from_node(next(iter(seen), ()))
