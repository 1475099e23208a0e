"""The user's permission for model files to call a third party's operators."""

from typing import Any

from torch._ops import OpOverload

from ortlab.engine.torch_operators import allow_operator
from ortlab.errors import OrtlabError
from ortlab.torch.replacements import get_dispatched_functions


def allow_operators(*operators: Any) -> None:
    """Let the generated nodes of any model in this process call these third-party operators.

    A file chooses the arguments. Allow only an operator that validates them and has no side
    effects, unless you trust every model that the process loads.

    Args:
        *operators: Operators or overloads of `torch.ops`, or `torch.library.custom_op` functions.

    Raises:
        OrtlabError: If an operator modifies an argument, returns something other than tensors, or
            is an `aten` or `prims` operator outside the fixed allowlist.

    Example:
        >>> import torch, ortlab.torch
        >>> @torch.library.custom_op("example::halve", mutates_args=())
        ... def halve(x: torch.Tensor) -> torch.Tensor:
        ...     return x / 2
        >>> ortlab.torch.allow_operators(torch.ops.example.halve)
    """
    for operator in operators:
        overloads = get_dispatched_functions(operator)
        if not overloads or not isinstance(overloads[0], OpOverload):
            raise OrtlabError(
                f"`allow_operators` takes operators of torch.ops, not {operator!r:.60}."
            )
        for overload in overloads:
            allow_operator(overload)
