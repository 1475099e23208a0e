"""Lowers numba's typed IR to LLVM IR, overriding the instructions whose semantics differ."""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import errors, types, utils

from ortlab.compiler.frontend.python import conversions, emit, intrinsics, matmul, type_promotion
from ortlab.compiler.frontend.python.arrays.fusion import ArrayLowerer
from ortlab.compiler.frontend.python.emit import CallSite, TypedValue
from ortlab.compiler.frontend.python.linkage import encode_location
from ortlab.compiler.frontend.python.overload_resolution import find_overload, get_receiver_types
from ortlab.compiler.frontend.python.typing_context import is_constant_comparison
from ortlab.compiler.targets.base import LIBRARY_SUM_FLAG

# These intrinsics propagate NaN from either operand, as np.maximum and np.minimum do.
_MINMAX_INTRINSICS: dict[Any, str] = dict.fromkeys((max, np.maximum), "llvm.maximum")
_MINMAX_INTRINSICS |= dict.fromkeys((min, np.minimum), "llvm.minimum")


class Lowerer(ArrayLowerer):
    """`metadata` has `is_library` and `caller_location`, the default location ID."""

    library: intrinsics.FunctionCompiler

    def lower_inst(self, inst: Any) -> None:
        self.builder.location_id = self._find_location_id()
        try:
            super().lower_inst(inst)
        except NotImplementedError as error:  # It has no source location.
            raise errors.UnsupportedError(str(error), loc=inst.loc) from None

    def _find_location_id(self) -> int:
        for index, function in enumerate(self.context.captures.functions):
            code = function.__code__
            lines = (line for _, _, line in code.co_lines())
            if code.co_filename == self.loc.filename and self.loc.line in lines:
                return encode_location(index, code, self.loc.line, self.context.subroutine_id)
        return int(self.metadata["caller_location"])

    def _load_typed(self, variable: Any) -> TypedValue:
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _load_constant(self, value: Any) -> TypedValue:
        numba_type = intrinsics.get_constant_type(value)
        return numba_type, self.context.get_constant_generic(self.builder, numba_type, value)

    def _cast_typed(self, source: TypedValue, numba_type: Any) -> Any:
        return self.context.cast(self.builder, source[1], source[0], numba_type)

    def lower_print(self, inst: Any) -> None:
        message = "a compiled kernel cannot print; take `*, ctx` and call ctx.log"
        raise errors.UnsupportedError(message, loc=inst.loc)

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        signature, variables = self.fndesc.calltypes[expr], (expr.lhs, expr.rhs)
        if is_constant_comparison(op, signature.args):
            return ir.IntType(1)(op(*(literal.literal_value for literal in signature.args)))
        if overload := find_overload(op, signature.args, {}):
            values = [self.loadvar(variable.name) for variable in variables]
            arguments = list(zip(signature.args, values, strict=True))
            result = self.library.emit_call(self.builder, overload, arguments)
            return self._cast_typed((signature.return_type, result), resty)
        operand_types = [self.typeof(variable.name) for variable in variables]
        are_integers = all(isinstance(operand, types.Integer) for operand in operand_types)
        if are_integers and op in type_promotion.COMPARISONS and types.uint64 in operand_types:
            # numba would compare a uint64 with a signed integer as floats.
            operands = map(self._extend_to_128_bits, variables)
            return self.builder.icmp_signed(utils.OPERATORS_TO_BUILTINS[op], *operands)
        result = super().lower_binop(resty, expr, op)
        if "nsw" in getattr(result, "flags", ()):  # Overflow wraps, as in NumPy.
            result.flags = [flag for flag in result.flags if flag != "nsw"]
        if self.metadata["is_library"] and getattr(result, "opname", None) == "fadd":
            result.flags = [LIBRARY_SUM_FLAG]
        return result

    def _extend_to_128_bits(self, variable: Any) -> Any:
        extend = self.builder.sext if self.typeof(variable.name).signed else self.builder.zext
        return extend(self.loadvar(variable.name), ir.IntType(128))

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        if not matmul.is_packed_matrix(self.typeof(value.name)):
            return super().lower_getitem(resty, expr, value, index, signature)
        overload = matmul.find_overload(operator.getitem, signature.args)
        arguments = [self._load_typed(value), self._load_typed(index)]
        return self.library.emit_call(self.builder, overload, arguments)

    def lower_setitem(self, target_var: Any, index_var: Any, value_var: Any, signature: Any) -> Any:
        site, target_type = CallSite(self.context, self.builder), self.typeof(target_var.name)
        conversions.check_store(site, target_type, *self._load_typed(value_var))
        return super().lower_setitem(target_var, index_var, value_var, signature)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        owner = self.typeof(expr.value.name) if expr.op == "getattr" else None
        if isinstance(owner, intrinsics.IntrinsicType):
            return owner.emit_attribute(self.builder, self.loadvar(expr.value.name), expr.attr)
        if isinstance(owner, types.Function) and isinstance(resty, intrinsics.IntrinsicType):
            return self.context.get_dummy_value()  # A method of a ufunc.
        if isinstance(owner, types.Module):
            value = getattr(owner.pymod, expr.attr, None)
            if intrinsics.is_intrinsic_constant(value):
                return self._cast_typed(self._load_constant(value), resty)
        return super().lower_expr(resty, expr)

    def lower_call(self, resty: Any, expr: Any) -> Any:
        callee, signature = self.typeof(expr.func.name), self.fndesc.calltypes[expr]
        receiver_types = get_receiver_types(callee)
        argument_types = [*receiver_types, *signature.args]
        keywords = {name: self.typeof(variable.name) for name, variable in expr.kws}
        if overload := find_overload(callee, argument_types, keywords):
            values = [self.loadvar(expr.func.name)] if receiver_types else []
            values += self.fold_call_args(callee, signature, list(expr.args), expr.vararg, ())
            arguments = list(zip(argument_types, values, strict=True))
            result = self.library.emit_call(self.builder, overload, arguments)
        elif isinstance(callee, intrinsics.IntrinsicType):
            values = self._load_arguments(signature, expr)
            site = CallSite(self.context, self.builder, signature, values)
            result = callee.emit_call(self.library, site, self.loadvar(expr.func.name))
        elif (
            (intrinsic := _MINMAX_INTRINSICS.get(getattr(callee, "typing_key", None)))
            and not expr.vararg
            and all(isinstance(self.typeof(variable.name), types.Number) for variable in expr.args)
            and isinstance(signature.return_type, types.Float)
        ):
            values = [self._cast_var(variable, signature.return_type) for variable in expr.args]
            result = reduce(partial(emit.call_intrinsic, self.builder, intrinsic), values)
        else:
            return super().lower_call(resty, expr)
        return self._cast_typed((signature.return_type, result), resty)

    def _load_arguments(self, signature: Any, call: Any) -> list[Any]:
        """The value for each parameter of `signature`, cast to its type."""
        arguments = list(map(self._load_typed, call.args))
        if call.vararg:
            arguments += emit.unpack_items(self.builder, *self._load_typed(call.vararg))
        if signature.pysig:
            keywords = {name: self._load_typed(variable) for name, variable in call.kws}
            pack_varargs = partial(emit.pack_tuple, self.context, self.builder)
            arguments = intrinsics.bind_arguments(
                signature.pysig, arguments, keywords, self._load_constant, pack_varargs
            )
        return [self._cast_typed(*pair) for pair in zip(arguments, signature.args, strict=True)]
