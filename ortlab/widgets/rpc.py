"""Requests from a view and their replies, independent of the transport."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ortlab.errors import OrtlabError

Method = TypeVar("Method", bound=Callable[..., Any])


def request(method: Method) -> Method:
    """Expose a method to the browser, which can call only exposed methods."""
    method.is_request = True  # type: ignore[attr-defined]
    return method


def has_request(service: object, method: str) -> bool:
    """Whether `method` is a request of `service`, or overrides one."""
    return any(hasattr(vars(base).get(method), "is_request") for base in type(service).__mro__)


def dispatch_request(service: object, method: str, parameters: Mapping[str, Any]) -> list[bytes]:
    """Call a `request` method of `service`, and encode what it returns."""
    if not has_request(service, method):
        raise OrtlabError(f"{type(service).__name__} takes no request {method!r}")
    return encode_message(getattr(service, method)(**parameters))


def encode_message(value: object) -> list[bytes]:
    """Return `value` as JSON, then one buffer per array, which the browser reads as a typed array.

    JSON has no NaN or infinity: send those in an array, or as text.
    """
    buffers: list[bytes] = []

    def serialize_item(item: object) -> object:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, bytes):  # Protobuf returns bytes for a string that is not UTF-8.
            return item.decode(errors="replace")
        if not isinstance(item, np.ndarray):
            raise TypeError(f"a {type(item).__name__} cannot be sent to a view")
        buffers.append(item.tobytes())
        return {"$array": [item.dtype.name, len(buffers)]}

    text = json.dumps(value, default=serialize_item, allow_nan=False, separators=(",", ":"))
    return [text.encode(), *buffers]
