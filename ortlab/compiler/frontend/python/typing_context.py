"""A typing context that applies ortlab's rules before it delegates to numba's."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import errors, types, typing
from numba.core.registry import cpu_target

from ortlab.compiler.frontend.python import (
    intrinsics,
    matmul,
    matrix_packing,
    overload_resolution,
    type_promotion,
)
from ortlab.compiler.frontend.python.array_view import is_mask
from ortlab.compiler.frontend.python.arrays import calls, constructors, einsum, ufunc_methods
from ortlab.compiler.frontend.python.block_type import refine_view_type
from ortlab.compiler.frontend.python.diagnostics import READ_ONLY_MESSAGE, explain_unsupported_call
from ortlab.compiler.frontend.python.emit import get_item_types
from ortlab.compiler.frontend.python.type_promotion import to_concrete_type, to_homogeneous_tuple
from ortlab.compiler.packed_matrix import is_pack_matrix

# They return items of their first argument unchanged, so weak items stay weak.
_ITEM_ACCESSORS = ("getiter", operator.getitem, enumerate, iter)
_SLICE_HINT = " (a kernel gets one slice, without the loop dimensions)"


class KernelTypingContext:
    def __init__(self, compiler: intrinsics.FunctionCompiler) -> None:
        self._compiler, self._base = compiler, cpu_target.typing_context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def resolve_value_type(self, value: Any) -> Any:
        if is_pack_matrix(value):
            return matrix_packing.PACK_MATRIX
        return matmul.MATMUL if value is np.matmul else intrinsics.get_constant_type(value)

    def resolve_getattr(self, owner: Any, name: str) -> Any:
        if isinstance(owner, intrinsics.IntrinsicType):
            return owner.resolve_attribute(name)
        if method := ufunc_methods.resolve_method(owner, name):
            return method
        value = getattr(owner.pymod, name, None) if isinstance(owner, types.Module) else None
        if intrinsics.is_intrinsic_constant(value) or value is np.matmul or is_pack_matrix(value):
            return self.resolve_value_type(value)
        owner = types.float64 if owner == type_promotion.WEAK_FLOAT else owner
        result = self._base.resolve_getattr(owner, name)
        return result.copy(readonly=True) if isinstance(value, np.ndarray) else result

    def unify_pairs(self, first: Any, second: Any) -> Any:
        unified = first != second and type_promotion.unify_types(first, second)
        return unified or self._base.unify_pairs(first, second)

    def unify_types(self, *numba_types: Any) -> Any:
        return type(self._base).unify_types(self, *numba_types)

    def resolve_setitem(self, target: Any, index: Any, value: Any) -> Any:
        _check_index(target, index)
        return self._base.resolve_setitem(target, index, to_concrete_type(value))

    def resolve_static_setitem(self, target: Any, index: Any, value: Any) -> Any:
        return self._base.resolve_static_setitem(target, index, to_concrete_type(value))

    def resolve_function_type(self, callee: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        keywords = dict(keywords)
        operands = [*overload_resolution.get_receiver_types(callee), *arguments]
        if signature := _type_array_call(callee, operands, keywords):
            return signature
        if isinstance(callee, intrinsics.IntrinsicType):
            return callee.resolve_call(self._compiler, arguments, keywords)
        if overload := overload_resolution.find_overload(callee, operands, keywords):
            return_type = self._compiler.infer_types(overload, operands).return_type
            return typing.signature(return_type, *arguments)
        function = getattr(callee, "typing_key", callee)
        if is_constant_comparison(function, arguments) or function is print:
            return typing.signature(types.none if function is print else types.boolean, *arguments)
        if function is operator.getitem:
            _check_index(*arguments)
        has_output = isinstance(function, np.ufunc) and list(keywords) == ["out"]
        if has_output and calls.are_elementwise_operands([*arguments, keywords["out"]]):
            arguments = [*arguments, keywords.pop("out")]
        keywords = {name: to_concrete_type(numba_type) for name, numba_type in keywords.items()}
        is_weak = False
        if type_promotion.is_arithmetic(function):
            arguments, is_weak = type_promotion.promote_arguments(function, arguments)
        elif function in _ITEM_ACCESSORS:
            arguments = [*map(to_homogeneous_tuple, arguments[:1]), *arguments[1:]]
        elif function is zip:
            arguments = list(map(to_homogeneous_tuple, arguments))
        elif not isinstance(function, str):
            arguments = list(map(to_concrete_type, arguments))
        try:
            signature = self._base.resolve_function_type(callee, tuple(arguments), keywords)
        except errors.TypingError as error:
            name = _get_numpy_name(callee)
            if not name or "No implementation of function" not in str(error):
                raise
            raise errors.TypingError(explain_unsupported_call(name, operands, keywords)) from None
        except ImportError as error:  # For example of SciPy. It has no source location.
            raise errors.TypingError(str(error)) from None
        except AttributeError:  # numba's way to reject `a += b` on an array.
            if function not in type_promotion.IN_PLACE_OPERATORS:
                raise
            raise errors.TypingError(_explain_in_place_error(*arguments)) from None
        if signature and function is operator.getitem:
            view_type = refine_view_type(arguments[0], arguments[1], signature.return_type)
            return signature.replace(return_type=view_type)
        if signature and is_weak:
            return signature.replace(return_type=type_promotion.to_weak_type(signature.return_type))
        return signature


def _type_array_call(callee: Any, operands: Sequence[Any], keywords: Any) -> Any:
    """The signature of a call that `arrays` implements, other than a ufunc; or None."""
    key = overload_resolution.get_callee_key(callee)
    if reduction := calls.match_reduction(callee, operands, keywords):
        return_type = reduction.return_type
    elif key is np.einsum:
        return_type = einsum.parse_einsum(operands, keywords).return_type
    else:
        bound = constructors.bind_constructor(key, operands, keywords)
        return_type = constructors.infer_constructed_type(key, bound)
    if return_type is None:
        return calls.type_selection(callee, operands, keywords)
    return typing.signature(return_type, *operands, *keywords.values())


def _get_numpy_name(callee: Any) -> str | None:
    """The user's name for a NumPy function or array method. numba reports its own."""
    key = overload_resolution.get_callee_key(callee)
    if isinstance(getattr(callee, "this", None), types.Array):
        return str(key)
    module = getattr(key, "__module__", None) or ""
    return f"np{module[5:]}.{key.__name__}" if module.partition(".")[0] == "numpy" else None


def _explain_in_place_error(target: Any, operand: Any) -> str:
    if not target.mutable:
        return READ_ONLY_MESSAGE
    operand = types.unliteral(getattr(operand, "dtype", operand))
    return f"with {operand}, this does not give {target.dtype}, so it cannot be done in place"


def _check_index(target: Any, index: Any) -> None:
    """Reject the common indexing errors, which numba reports only as a missing signature."""
    if isinstance(target, types.Number | types.Boolean):
        raise errors.TypingError(f"this is a number, and cannot be indexed{_SLICE_HINT}")
    if not isinstance(target, types.Array):
        return
    items = get_item_types(index)
    if any(isinstance(item, types.Float) for item in items):
        raise errors.TypingError("an index must be an integer; use // or int()")
    if any(is_mask(item) and item.ndim != 1 for item in items):
        raise errors.TypingError("a mask must have one dimension; use np.where, or a loop")
    index_count = sum(isinstance(item, types.Integer | types.SliceType) for item in items)
    if index_count > target.ndim:
        raise errors.TypingError(f"a {target.ndim}-d array has {index_count} indices{_SLICE_HINT}")


def is_constant_comparison(function: Any, arguments: Sequence[Any]) -> bool:
    """String attributes are literals, so their comparisons are folded at compile time."""
    are_literals = all(isinstance(argument, types.StringLiteral) for argument in arguments)
    return function in (operator.eq, operator.ne) and are_literals
