"""Pickling ops as their source functions, which the receiving process compiles again.

An op follows its latest definition, so an older pickle must never undo a newer one. Each records
the process that defined the op, and a serial number that increases when its content changes.
"""

import hashlib
import io
import os
import pickle
import threading
import uuid
from collections.abc import Hashable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import cloudpickle
from onnxruntime import SessionOptions

from ortlab import registry
from ortlab.errors import OrtlabError
from ortlab.kernels import generated, numpy_kernel, python_kernel
from ortlab.kernels.compiled import CompiledKernel
from ortlab.kernels.native import NativeKernel
from ortlab.registry import KernelChoice, OpDefinition
from ortlab.schema import attributes, element_types

Identity = tuple[str, str, int]

_origin = uuid.uuid4().hex
_lock = threading.RLock()
_in_progress: set[OpDefinition] = set()


class SerializedOp(NamedTuple):
    identity: Identity
    origin: str
    serial: int
    content: bytes


_sent: dict[OpDefinition, tuple[bytes, int]] = {}  # The last digest and serial number.
# The last op received, without its content, and the definition's state after loading it.
_received: dict[Identity, tuple[SerializedOp, Hashable]] = {}


def _get_state(definition: OpDefinition) -> Hashable:
    binding = definition.binding
    return binding, tuple(binding.get_current_kernels()), *binding.kernels.values(), *binding.tuning


def _get_identity(definition: OpDefinition) -> Identity:
    return definition.domain, definition.name, definition.version


def _get_if_unchanged(definition: OpDefinition) -> SerializedOp | None:
    serialized, state = _received.get(_get_identity(definition), (None, None))
    return serialized if state == _get_state(definition) else None


def _reset_after_fork() -> None:
    """A forked worker inherits its ops from the parent, which may since have redefined them."""
    global _origin, _lock
    for definition in registry.get_definitions():
        inherited = SerializedOp(_get_identity(definition), _origin, 0, b"")
        serialized = _get_if_unchanged(definition) or inherited
        _received[serialized.identity] = serialized, _get_state(definition)
    _origin, _lock = uuid.uuid4().hex, threading.RLock()
    _in_progress.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def serialize_op(definition: OpDefinition) -> SerializedOp:
    identity = _get_identity(definition)
    with _lock:
        if definition in _in_progress:  # A recursive reference.
            return SerializedOp(identity, _origin, 0, b"")
        _in_progress.add(definition)
        try:
            content = _dump_definition(definition)
        finally:
            _in_progress.remove(definition)
        if received := _get_if_unchanged(definition):
            # Forwarded: keep its origin. The received content may have omitted an enclosing op.
            return received._replace(content=content)
        digest = hashlib.sha256(content).digest()
        last_digest, serial = _sent.get(definition, (b"", 0))
        _sent[definition] = digest, serial + (digest != last_digest)
        return SerializedOp(identity, _origin, _sent[definition][1], content)


def deserialize_op(serialized: SerializedOp) -> OpDefinition:
    with _lock:
        previous, _ = _received.get(serialized.identity, (None, None))
        last_serial = previous.serial if previous and previous.origin == serialized.origin else -1
        is_outdated = last_serial >= serialized.serial
        if serialized.content and not is_outdated and serialized.origin != _origin:
            state = _get_state(_load_definition(serialized))
            _received[serialized.identity] = serialized._replace(content=b""), state
        definition = registry.find_definition(*serialized.identity)
        assert definition
        return definition


class _Pickler(cloudpickle.Pickler):
    """Pickles by name the singletons that signatures compare by identity."""

    def persistent_id(self, value: Any) -> str | None:
        if value is attributes.REQUIRED:
            return "REQUIRED"
        return value.name if type(value) is element_types.ElementType else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return element_types.BY_NAME.get(name, attributes.REQUIRED)


def _dump_definition(definition: OpDefinition) -> bytes:
    binding, file = definition.binding, io.BytesIO()
    reference = definition.reference.function if definition.reference else numpy_kernel.empty_body
    kernels = [kernel for kernel in binding.kernels.values() if isinstance(kernel, CompiledKernel)]
    calls = list(map(_get_constructor_call, kernels))
    current_names = [kernel.name for kernel in binding.get_current_kernels()]
    tuning = [(c.element_counts, c.kernel.name, c.batch_count, c.tile) for c in binding.tuning]
    pickler = _Pickler(file)
    try:
        # The signature is a separate pickle, so the op exists before a function refers to it.
        pickler.dump(replace(binding.signature))
        pickler.dump((reference, definition.shape_function, calls, current_names, tuning))
    except OrtlabError:  # From another op, which this one calls.
        raise
    except Exception as error:
        raise OrtlabError(f"{definition} uses a value that does not pickle: {error}") from None
    return file.getvalue()


def _get_constructor_call(kernel: CompiledKernel) -> tuple[type, tuple[Any, ...], dict[str, Any]]:
    convention = kernel.convention
    options: dict[str, Any] = {"setup": kernel.setup}
    if isinstance(kernel, generated.TracedKernel):
        return generated.TracedKernel, (kernel.reference, convention.signature), {}
    if isinstance(kernel, generated.GeneratedKernel):
        return generated.GeneratedKernel, (kernel.source, convention.signature), {}
    if isinstance(kernel, python_kernel.PythonKernel):
        options |= {"exact": kernel.exact, "boundscheck": kernel.has_bounds_checks}
        options |= {"over": convention.over, "has_shape_function": convention.has_shape_function}
        options |= asdict(convention.blocks)
        return python_kernel.PythonKernel, (kernel.function, convention.signature), options
    assert isinstance(kernel, NativeKernel)
    options |= {"name": kernel.name, "language": kernel.language, "flags": kernel.flags}
    options["first_line"] = kernel.listing.first_line
    return type(kernel), (kernel.source, replace(convention)), options


def _load_definition(serialized: SerializedOp) -> OpDefinition:
    reader = _Unpickler(io.BytesIO(serialized.content))
    signature = reader.load()
    existing = registry.find_definition(*serialized.identity)
    if not existing or existing.version != serialized.identity[2]:
        registry.define_op(numpy_kernel.empty_body, signature, *serialized.identity)
    reference, shape_function, constructor_calls, current_names, tuning = reader.load()
    definition = registry.define_op(reference, signature, *serialized.identity)
    if shape_function:
        definition.set_shape_function(shape_function)
    kernels = definition.kernels
    for constructor, arguments, options in constructor_calls:
        kernel = constructor(*arguments, **options)
        kernels[kernel.name] = kernel
    choices = [KernelChoice(sizes, kernels[name], *options) for sizes, name, *options in tuning]
    current_kernels = [kernels[name] for name in current_names if name in kernels]
    definition.binding.set_current_kernels(current_kernels, choices)
    return definition


def serialize_options(options: SessionOptions | None) -> dict[str, Any] | None:
    """Return the readable properties of `options`, which cannot itself be pickled."""
    names = [name for name, member in vars(SessionOptions).items() if isinstance(member, property)]
    return options and {name: getattr(options, name) for name in names}


def deserialize_options(settings: dict[str, Any] | None) -> SessionOptions | None:
    if settings is None:
        return None
    options = SessionOptions()
    for name, value in settings.items():
        if value != getattr(options, name):
            setattr(options, name, value)
    return options
