"""The base class of all kernels."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ortlab.binding import ExecutionPlan, Node, PendingCall
from ortlab.binding.devices import CPU


class Kernel(ABC):
    """One implementation of an op."""

    name: str
    language: str
    source: str
    device = CPU
    generation = 0  # Incremented whenever stale builds are discarded.

    def __repr__(self) -> str:
        return f"<{self.language} kernel {self.name}>"

    @abstractmethod
    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        """Return the execution plan of `node` for inputs like those of `call`."""

    def invalidate_if_stale(self, *, thorough: bool) -> bool:
        """Discard builds whose captured values have changed. Return whether any had."""
        return False


def get_source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def select_arguments(function: Callable[..., Any], available: Mapping[str, Any]) -> dict[str, Any]:
    """The items of `available` for which `function` has a parameter."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in available.items() if name in parameters}
