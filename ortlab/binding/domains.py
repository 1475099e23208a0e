"""Custom-op domains, and adding them to `SessionOptions`."""

import itertools
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

import onnxruntime

from ortlab.binding.devices import Device
from ortlab.binding.ffi import LIBRARY_PATH, check_status, get_result, lib
from ortlab.binding.op_descriptor import OpDescriptor, TypeAssignment
from ortlab.errors import OrtlabError
from ortlab.schema.domains import PRIVATE_SEPARATOR

DomainMember = tuple[OpDescriptor, tuple[Device, ...]]  # An op and the devices it may run on.

CURRENT_DOMAIN: ContextVar["Domain"] = ContextVar("current_domain")
_serials = itertools.count(1)


class Domain:
    """A fixed set of ops under one name. Options hold it by address, so it is never freed."""

    def __init__(
        self, name: str, members: Iterable[DomainMember], fixed: TypeAssignment, private: bool
    ) -> None:
        self._serial = str(next(_serials))
        self.name = f"{name}{PRIVATE_SEPARATOR}{self._serial}" if private else name
        suffix = PRIVATE_SEPARATOR * private
        self._overloads = [
            overload
            for descriptor, devices in members
            for device in devices
            for overload in descriptor.get_overloads(fixed, suffix, device=device)
        ]
        self._handle: Any = None

    def add_to(self, options: onnxruntime.SessionOptions) -> None:
        # SessionOptions accept each domain name once, and do not expose their domains.
        key = f"ortlab.domain.{self.name}"
        try:
            registered_serial = options.get_session_config_entry(key)
        except RuntimeError:
            CURRENT_DOMAIN.set(self)
            options.register_custom_ops_library(str(LIBRARY_PATH))
            options.add_session_config_entry(key, self._serial)
            return
        if registered_serial != self._serial:
            raise OrtlabError(
                f"these options already have other ops of the domain '{self.name}', and ONNX "
                "Runtime cannot replace them; register a new SessionOptions"
            )

    def register_ops(self, options: Any) -> None:
        api = lib.ortlab_api
        if self._handle is None:
            handle = get_result("OrtCustomOpDomain *", api.CreateCustomOpDomain, self.name.encode())
            for overload in self._overloads:
                check_status(api.CustomOpDomain_Add(handle, overload))
            self._handle = handle
        check_status(api.AddCustomOpDomain(options, self._handle))


@cache
def get_domain(
    name: str, members: frozenset[DomainMember], fixed: TypeAssignment = (), private: bool = False
) -> Domain:
    """Return the domain of `members`. If `private`, its name and theirs get a unique suffix."""
    return Domain(name, members, fixed, private)
