"""The table of all ops defined in this process."""

import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

from ortlab.binding import PRIVATE_SEPARATOR, defer_interrupts
from ortlab.errors import SignatureError
from ortlab.kernels.numpy_kernel import NumpyKernel, has_empty_body
from ortlab.registry import builtin, change_events, onnx_schemas
from ortlab.registry.definition import OpDefinition, SignatureBinding
from ortlab.registry.library import LIBRARY_DOMAIN, load_library_member
from ortlab.schema.domains import canonicalize_domain
from ortlab.schema.signature import Signature

MAX_VERSION = 1000  # ONNX Runtime's limit for a custom domain.

_definitions: dict[tuple[str, str], dict[int, OpDefinition]] = {}
_logger = logging.getLogger(__name__)


@defer_interrupts()
def define_op(
    function: Callable[..., Any], signature: Signature, domain: str, name: str, version: int
) -> OpDefinition:
    _check_identity(domain, name, version)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise SignatureError("the body must return its outputs; it cannot yield or be async")
    domain = canonicalize_domain(domain)
    versions = _definitions.setdefault((domain, name), {})
    is_new = version not in versions
    definition = versions.get(version) or OpDefinition(domain, name, version)
    reference = None if has_empty_body(function) else NumpyKernel(function)
    definition.update_definition(signature, reference)
    onnx_schemas.register_schema(definition)
    if is_new:
        versions[version] = definition
        change_events.notify_listeners()
    return definition


def _check_identity(domain: str, name: str, version: int) -> None:
    for text in (domain, name):
        if not isinstance(text, str) or not text.isprintable():
            raise SignatureError(f"a domain and a name must be printable text, not {text!r}")
    if not name or PRIVATE_SEPARATOR in domain:
        raise SignatureError(
            f"a name cannot be empty, and a domain cannot have {PRIVATE_SEPARATOR!r}"
        )
    if not isinstance(version, int) or not 1 <= version <= MAX_VERSION:
        raise SignatureError(f"the version must be an int from 1 to {MAX_VERSION}, not {version!r}")
    domain = canonicalize_domain(domain)
    is_standard = domain.startswith(builtin.STANDARD_DOMAINS[1:]) or not domain
    if is_standard and (domain, name) in builtin.get_builtin_schemas():
        raise SignatureError(
            "ONNX Runtime has a built-in op of this name and domain, and its optimizer would "
            "silently fuse yours away. Define it in a domain of your own, and put it into the "
            f'model with ortlab.replace(model, "{name}", op)'
        )


def find_definition(domain: str, name: str, opset: int | None = None) -> OpDefinition | None:
    """Return the newest version that a model importing `opset` of `domain` may use."""
    domain = canonicalize_domain(domain)
    if domain == LIBRARY_DOMAIN:
        load_library_member(name)
    versions = _definitions.get((domain, name), {})
    usable_versions = [version for version in versions if opset is None or version <= opset]
    return versions[max(usable_versions)] if usable_versions else None


def get_definitions() -> list[OpDefinition]:
    return [definition for versions in _definitions.values() for definition in versions.values()]


def refresh_captures(
    bindings: Iterable[SignatureBinding] | None = None, *, thorough: bool = False
) -> None:
    """Invalidate the kernels whose captured values have changed.

    By default this detects rebound names. With `thorough`, it also compares the values' contents.
    """
    if bindings is None:
        bindings = [binding for op in get_definitions() for binding in op.bindings.values()]
    for binding in bindings:
        for kernel in (*binding.current_kernels.values(), *binding.kernels.values()):
            if kernel.invalidate_if_stale(thorough=thorough):
                definition = binding.definition
                _logger.info("rebuilding %r of %s: a captured value changed", kernel, definition)
                for sibling in definition.bindings.values():
                    sibling.descriptor.invalidate_plans()
                change_events.notify_listeners()
