"""The kernel that runs an op's NumPy reference implementation."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from ortlab.binding import ExecutionPlan, Node, NumpyCall, PendingCall
from ortlab.kernels.base import Kernel, get_source

REFERENCE = "numpy"


class NumpyKernel(Kernel):
    name = REFERENCE
    language = "numpy"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.wants_context = "ctx" in inspect.signature(function).parameters

    @property
    def source(self) -> str:  # type: ignore[override]
        return get_source(self.function)

    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        numpy_call = NumpyCall(self.function, node, wants_context=self.wants_context)
        return numpy_call.create_plan(self.name)


def has_empty_body(function: Callable[..., Any]) -> bool:
    """Whether the body is `...`, with or without a docstring."""
    opnames = "RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"
    return all(
        instruction.opname in opnames
        and (instruction.argval is None or instruction.opname == "RESUME")
        for instruction in dis.get_instructions(function)
    )


def empty_body() -> None:
    """The function that defines an op without a reference implementation."""
