"""Matches a kernel's parameters to the op's tensors, attributes and sizes."""

import dis
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ortlab.compiler.block_options import BlockOptions
from ortlab.compiler.calling_convention import CallingConvention
from ortlab.compiler.frontend.python.source_locations import Location, locate_parameter
from ortlab.errors import CompileError, SignatureError, format_location
from ortlab.schema.signature import Signature


@dataclass(frozen=True)
class KernelParameters:
    convention: CallingConvention
    names: tuple[str, ...]  # For each parameter, its name in the signature, "ctx" or "state".
    writes_all_outputs: bool = False  # By construction, so they need no zeroing and no proof.


def match_parameters(
    function: Callable[..., Any],
    signature: Signature,
    over: tuple[str, ...],
    blocks: BlockOptions,
    *,
    has_shape_function: bool,
    has_state: bool,
) -> KernelParameters:
    try:
        convention = CallingConvention(signature, over, has_shape_function, blocks=blocks)
        return _bind_names(function, convention, has_state)
    except SignatureError:
        # A kernel may also return the outputs that the shape function sizes.
        with suppress(SignatureError):
            convention = CallingConvention(signature, over, blocks=blocks)
            return _bind_names(function, convention, has_state)
        raise


def _bind_names(
    function: Callable[..., Any], convention: CallingConvention, has_state: bool
) -> KernelParameters:
    kinds = {name: p.kind for name, p in inspect.signature(function).parameters.items()}
    tensors = [port.name for port in (*convention.signature.inputs, *convention.filled_outputs)]
    keywords = convention.keyword_names + ["state"] * has_state
    keyword_only = [name for name in kinds if kinds[name] is inspect.Parameter.KEYWORD_ONLY]
    actual = [name for name in kinds if name not in keyword_only + keywords]
    expected = [name for name in tensors if name not in keyword_only]
    usage = f"({', '.join(tensors)}, *, {', '.join(keywords)})"
    if len(actual) != len(expected) or inspect.Parameter.VAR_KEYWORD in kinds.values():
        returned = ", ".join(f"`{port.name}`" for port in convention.returned_outputs)
        message = f"its parameters must be {usage}, with any of those after `*` left out"
        message += f"; it returns {returned}" if returned else ""
        unknown_names = (name for name in actual if name not in tensors)
        extra_name = next(unknown_names, None) if len(actual) > len(expected) else None
        raise create_parameter_error(function, extra_name, message)
    for name in keyword_only:
        if name not in keywords + tensors:
            hint = "give `setup=`" if name == "state" else f"its parameters can be {usage}"
            raise create_parameter_error(
                function, name, f"the op has nothing named `{name}`; {hint}"
            )
    # Tensors match by position, but another tensor's name indicates a wrong order.
    positional = dict(zip(actual, expected, strict=True))
    for name, tensor in positional.items():
        if name != tensor and name in expected:
            message = f"`{name}` is at the position of `{tensor}`; the order is {usage}"
            raise create_parameter_error(function, name, message)
    names = [positional.get(name, name) for name in kinds]
    # The parameter of a mutated input receives the output.
    return KernelParameters(convention, tuple(convention.blocks.mutates.get(n, n) for n in names))


def create_parameter_error(
    function: Callable[..., Any], name: str | None, message: str
) -> SignatureError:
    """An error at the parameter `name` of `function`, or at its `def` if `name` is None."""
    return SignatureError(message, [locate_parameter(function, name).to_diagnostic(message)])


def check_outputs_written(function: Callable[..., Any], parameters: KernelParameters) -> None:
    """Reject `out = ...` in place of `out[:] = ...`, which would leave the output unwritten."""
    code, outputs = function.__code__, {port.name for port in parameters.convention.written_outputs}
    local_names = inspect.signature(function).parameters
    for name, tensor in zip(local_names, parameters.names, strict=True):
        if tensor not in outputs:
            continue
        accesses = list(_find_accesses(code, name))
        if not accesses and "ctx" not in parameters.names:
            message = f"it never writes `{name}`; fill it, as in {name}[i] = ..."
            diagnostic = locate_parameter(function, name).to_diagnostic(message)
            raise CompileError(f"  {message}", [diagnostic])
        for index, (access, line) in enumerate(accesses, 1):
            # A store between the first and last access may bind a view, or be copied back.
            if (index == 1 and access != "LOAD") or (index == len(accesses) and access == "RESULT"):
                message = f"this only rebinds the name `{name}`; to fill it, write {name}[:] = ..."
                raise CompileError(
                    f"{format_location(code.co_filename, line)}\n  {message}",
                    [Location(code.co_filename, line).to_diagnostic(message)],
                )


def _find_accesses(code: CodeType, name: str) -> Iterator[tuple[str, int]]:
    """Each "LOAD" and "STORE" of a local, with its line. A store of `a + b` is a "RESULT"."""
    for previous, current in itertools.pairwise(dis.get_instructions(code)):
        if not re.search("FAST|DEREF|CLOSURE", current.opname):
            continue
        is_result = previous.opname == "BINARY_OP" and previous.argrepr[-1] not in "=]"
        variables = current.argval if isinstance(current.argval, tuple) else [current.argval]
        accesses = re.findall("LOAD|STORE", current.opname)
        for access, variable in zip(accesses, variables, strict=False):
            if variable == name:
                line = (current.positions and current.positions.lineno) or code.co_firstlineno
                yield "RESULT" if access == "STORE" and is_result else access, line
            is_result = False
