"""numba types whose attributes and calls ortlab types and lowers itself."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Protocol

import numpy as np
from numba.core import errors, types, typing
from numba.core.datamodel import models, register_default
from numba.core.registry import cpu_target

from ortlab.compiler.frontend.captures import get_python_function
from ortlab.compiler.frontend.python import numpy_overloads, type_promotion
from ortlab.compiler.frontend.python.emit import CallSite, TypedValue

MAX_TUPLE_LENGTH = 1000  # numba's limit.


class FunctionCompiler(Protocol):
    """Compiles the Python functions that a kernel calls. Typing and lowering recurse through it."""

    has_parallel_tasks: bool  # Whether several threads may refer to one array.

    def infer_types(self, function: FunctionType, argument_types: Sequence[Any]) -> Any:
        """Return numba's compiler state, which has the typed IR and `return_type`."""

    def emit_call(self, builder: Any, function: FunctionType, arguments: list[TypedValue]) -> Any:
        """Lower `function` for the types of `arguments`, call it, and return its result."""


class IntrinsicType(types.Opaque):
    """Its values are opaque pointers. Subclasses override the operations that they support."""

    def __init_subclass__(cls) -> None:
        register_default(cls)(models.OpaqueModel)

    def resolve_attribute(self, name: str) -> Any:
        return None

    def emit_attribute(self, builder: Any, value: Any, name: str) -> Any:
        return value

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        raise errors.TypingError(f"{self.name} cannot be called")

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        raise NotImplementedError


def is_intrinsic_constant(value: Any) -> bool:
    """Whether `get_constant_type` differs from numba's typing for this module attribute."""
    is_function = value is np.einsum or bool(get_python_function(value))
    return is_function or type(value) in (float, tuple, list)


def get_constant_type(value: Any) -> Any:
    if isinstance(value, IntrinsicType):
        return value
    if function := get_python_function(value):
        return InlinedFunctionType(function)
    if value is np.einsum:
        return EinsumType("np.einsum")
    if value is reversed:
        return ReversedType(numpy_overloads.reverse_items)
    value = _freeze_lists(value)
    numba_type = cpu_target.typing_context.resolve_value_type(value)
    return type_promotion.weaken_constant_type(value, numba_type)


def _freeze_lists(value: Any) -> Any:
    """A captured list is a compile-time constant, like a tuple."""
    if type(value) not in (list, tuple):
        return value
    if len(value) > MAX_TUPLE_LENGTH:
        limit = f"a list or tuple may have {MAX_TUPLE_LENGTH} items, not {len(value)}"
        raise errors.TypingError(f"{limit}; make it an np.array")
    return tuple(map(_freeze_lists, value))


def bind_arguments(
    python_signature: inspect.Signature,
    arguments: Sequence[Any],
    keywords: Any,
    convert_default: Callable[[Any], Any] = get_constant_type,
    pack_varargs: Callable[[Any], Any] = types.BaseTuple.from_types,
) -> list[Any]:
    """The argument for each parameter. numba's own folding mishandles keyword-only parameters."""
    try:
        bound = python_signature.bind(*arguments, **dict(keywords)).arguments
    except TypeError as error:
        raise errors.TypingError(str(error)) from None
    for name, parameter in python_signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            bound[name] = pack_varargs(bound.get(name, ()))
        elif name not in bound:
            bound[name] = convert_default(parameter.default)
    return [bound[name] for name in python_signature.parameters]


class EinsumType(IntrinsicType):
    """numba has no type for `np.einsum`. `arrays` types and lowers its calls."""

    typing_key = staticmethod(np.einsum)


class InlinedFunctionType(IntrinsicType):
    """A plain Python function, compiled with the kernel that calls it."""

    def __init__(self, function: Any) -> None:
        self.function = function
        super().__init__(f"function {function.__name__}")

    @property
    def key(self) -> Any:
        return self.function

    def select_function(self, argument_types: Sequence[Any]) -> Any:
        return self.function

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        python_signature = inspect.signature(self.function, follow_wrapped=False)
        argument_types = [
            argument if isinstance(argument, types.StringLiteral) else types.unliteral(argument)
            for argument in bind_arguments(python_signature, arguments, keywords)
        ]
        state = compiler.infer_types(self.select_function(argument_types), argument_types)
        return typing.signature(state.return_type, *argument_types).replace(pysig=python_signature)

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        function = self.select_function(site.signature.args)
        return compiler.emit_call(site.builder, function, site.arguments)


class ReversedType(InlinedFunctionType):
    """The built-in `reversed`, which numba lacks."""

    def select_function(self, argument_types: Sequence[Any]) -> Any:
        is_range = isinstance(argument_types[0], types.RangeType)
        return numpy_overloads.reverse_range if is_range else self.function
