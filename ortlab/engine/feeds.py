"""Feeds: converting their byte order, and explaining why ONNX Runtime rejected them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from ortlab.engine.ort_values import parse_ort_type
from ortlab.schema.element_types import get_element_type


def convert_byte_order(feeds: Any) -> Any:
    """Return `feeds` in native byte order. ONNX Runtime ignores a dtype's byte order."""
    try:  # This runs on every call, so the common case allocates nothing.
        for feed in feeds.values():
            if not feed.dtype.isnative:
                break
        else:
            return feeds
    except AttributeError:
        if not isinstance(feeds, Mapping):
            return feeds
    return {
        name: list(map(_convert_array, feed)) if isinstance(feed, list) else _convert_array(feed)
        for name, feed in feeds.items()
    }


def _convert_array(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.byteswap().view(value.dtype.newbyteorder("="))
    return value


def explain_feeds(session: InferenceSession, feeds: Any) -> str | None:
    problems = "; ".join(_find_feed_problems(session, feeds))
    inputs = "".join(f"\n  {arg.name}: {_format_input_type(arg)}" for arg in session.get_inputs())
    return f"{problems}.\nThe model expects:{inputs or ' no feeds'}" if problems else None


def _format_input_type(model_input: Any) -> str:
    element = parse_ort_type(model_input.type)
    if element is None:
        return model_input.type
    dims = ", ".join("?" if size is None else str(size) for size in model_input.shape)
    return f"{'str' if element.kind == 'string' else element.dtype}[{dims}]"


def _find_feed_problems(session: InferenceSession, feeds: Any) -> Iterator[str]:
    if not isinstance(feeds, Mapping):
        yield f"the feeds must be a dict from input name to array, not {type(feeds).__name__}"
        return
    required = session.get_inputs()
    inputs = {arg.name: arg for arg in required + session.get_overridable_initializers()}
    for arg in required:
        if arg.name not in feeds and not arg.type.startswith("optional"):
            yield f"the feed '{arg.name}' is missing"
    for name, feed in feeds.items():
        if name not in inputs:
            yield f"the model has no input {name!r}"
            continue
        element = parse_ort_type(inputs[name].type)
        if not element or isinstance(feed, OrtValue | list):
            continue
        if not isinstance(feed, np.ndarray):
            yield f"the feed '{name}' is a {type(feed).__name__}, not a NumPy array"
        elif get_element_type(feed.dtype) is not element:
            yield f"the feed '{name}' is {feed.dtype}, not {element.dtype}"
        elif not _matches_shape(feed.shape, inputs[name].shape):
            yield f"the feed '{name}' has shape {feed.shape}"


def _matches_shape(shape: tuple[int, ...], declared: list[Any]) -> bool:
    if len(shape) != len(declared):
        return not declared
    sizes = zip(shape, declared, strict=True)
    return all(size == dim for size, dim in sizes if isinstance(dim, int) and dim >= 0)
