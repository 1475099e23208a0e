"""Temporary changes to `SessionOptions`, which Python cannot copy."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from onnxruntime import SessionOptions

# Only a runner's main session may write the files that the user's options request.
NO_OUTPUT_FILES: dict[str, Any] = {"optimized_model_filepath": "", "enable_profiling": False}
_FATAL = 4
_STDERR = 2
# A config entry cannot be removed, so one that was absent is reset to the value that ONNX Runtime
# assumes for it. That is "" for any key not listed here.
_CONFIG_DEFAULTS = {"session.intra_op.allow_spinning": "1", "session.inter_op.allow_spinning": "1"}
_shared_options_lock = threading.RLock()


@contextmanager
def override_options(
    options: SessionOptions | None, attributes: Mapping[str, Any], config: Mapping[str, str]
) -> Iterator[SessionOptions]:
    """Yield `options`, or new ones, with these values. The caller's are restored on exit."""
    with ExitStack() as stack:
        if is_shared := options is not None:
            stack.enter_context(_shared_options_lock)
        options = options or SessionOptions()
        if options.log_severity_level < 0:
            # ONNX Runtime would print each error, with a time stamp, before raising it.
            attributes = {"log_severity_level": _FATAL, **attributes}
        for name, value in attributes.items():
            stack.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        for key, value in config.items():
            previous = get_config_entry(options, key, _CONFIG_DEFAULTS.get(key, ""))
            set_config_entry(options, key, value)
            if is_shared:
                stack.callback(set_config_entry, options, key, previous or "")
        yield options


def get_config_entry(options: SessionOptions, key: str, default: str | None = None) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return default


def set_config_entry(options: SessionOptions, key: str, value: str) -> None:
    previous = get_config_entry(options, key)
    if previous is None:
        options.add_session_config_entry(key, value)
    elif previous != value:
        # Overwriting logs a warning to the default logger, whose severity cannot be read back.
        with _shared_options_lock, _discard_native_stderr():
            options.add_session_config_entry(key, value)


@contextmanager
def _discard_native_stderr() -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # The descriptor is closed.
            original = os.dup(_STDERR)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, _STDERR)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), _STDERR)
        yield
