"""Op definitions, and the current kernel for each device."""

from ortlab.registry.builtin import get_builtin_schemas
from ortlab.registry.change_events import add_listener
from ortlab.registry.definition import KernelChoice, OpDefinition, SignatureBinding
from ortlab.registry.index import define_op, find_definition, get_definitions, refresh_captures
from ortlab.schema.domains import canonicalize_domain

__all__ = [
    "KernelChoice",
    "OpDefinition",
    "SignatureBinding",
    "add_listener",
    "canonicalize_domain",
    "define_op",
    "find_definition",
    "get_builtin_schemas",
    "get_definitions",
    "refresh_captures",
]
