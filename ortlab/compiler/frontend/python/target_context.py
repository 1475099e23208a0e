"""numba's target context for kernels: exceptions, guarded operations, casts and captured arrays."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import callconv, types
from numba.core.cpu import CPUContext
from numba.np.arrayobj import populate_array

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python import conversions, emit, linkage, numpy_semantics
from ortlab.compiler.frontend.python.emit import INT64, CallSite
from ortlab.compiler.frontend.python.type_promotion import to_concrete_type


class _KernelCallConv(callconv.CPUCallConv):
    """In kernel code, an exception calls the runtime, which does not return.

    That preserves the source location, and lets LLVM hoist a bounds check out of a loop.
    """

    def return_user_exc(
        self, builder: Any, exc: Any, exc_args: Any = None, loc: Any = None, func_name: Any = None
    ) -> None:
        if emit.get_location_id(builder) is None:
            super().return_user_exc(builder, exc, exc_args, loc, func_name)
        else:
            emit.raise_error(builder, linkage.describe_exception(exc, exc_args))

    def return_dynamic_user_exc(
        self, builder: Any, exc: Any, exc_args: Any, nb_types: Any, *location: Any, **keywords: Any
    ) -> None:
        pairs = zip(exc_args, nb_types, strict=True)
        constants = tuple("..." if numba_type else value for value, numba_type in pairs)
        self.return_user_exc(builder, exc, constants, *location, **keywords)

    def return_status_propagate(self, builder: Any, status: Any) -> None:
        if (location_id := emit.get_location_id(builder)) is None:
            return super().return_status_propagate(builder, status)
        with builder.if_then(builder.not_(status.is_user_exc)):
            emit.raise_error(builder, "an exception was raised")
        exception = builder.load(status.excinfoptr)
        size = builder.sext(builder.extract_value(exception, callconv.PICKLE_BUFSZ_IDX), INT64)
        pickle = builder.extract_value(exception, callconv.PICKLE_BUF_IDX)
        emit.call_runtime(builder, "ortlab_raise", None, pickle, size, INT64(location_id))
        builder.unreachable()


class KernelTargetContext(CPUContext):
    captures: Captures
    subroutine_id: int  # 0 unless a subroutine is being compiled.

    @property
    def call_conv(self) -> Any:
        return _KernelCallConv(self)

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        key = getattr(function, "typing_key", function)
        # numba's ufuncs cannot return a weak float. A float64 has the same representation.
        if isinstance(key, np.ufunc):
            signature = signature.replace(return_type=to_concrete_type(signature.return_type))
        builtin = super().get_function(function, signature, _firstcall)
        signature = signature.as_function()  # Prepends the receiver of a method.
        guard = numpy_semantics.find_array_guard(key, signature.args)
        if not isinstance(key, np.ufunc):  # `get_ufunc_info` guards the scalars in its loop.
            guard = guard or numpy_semantics.find_scalar_guard(key, signature.args)
        if not guard or not _firstcall:
            return builtin
        return lambda builder, values, loc=None: _apply_guard(
            guard, CallSite(self, builder, signature, values), partial(builtin, builder)
        )

    def cast(self, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
        if isinstance(source_type, types.Float) and isinstance(target_type, types.Integer):
            return conversions.cast_float(builder, value, target_type)
        return super().cast(builder, value, source_type, target_type)

    def get_ufunc_info(self, ufunc: Any) -> Any:
        def emit_element(loop: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
            guard = numpy_semantics.find_scalar_guard(ufunc, signature.args)
            site = CallSite(self, builder, signature, values)
            return _apply_guard(guard, site, partial(loop, context, builder, signature))

        loops = super().get_ufunc_info(ufunc)
        return {type_codes: partial(emit_element, loop) for type_codes, loop in loops.items()}

    def make_constant_array(self, builder: Any, array_type: Any, array: Any) -> Any:
        """Refer to a captured array by address, so that the kernel reads its current elements."""
        indices = [i for i, captured in enumerate(self.captures.arrays) if captured is array]
        if not indices or not emit.is_kernel_code(builder):
            return super().make_constant_array(builder, array_type, array)
        name, module = f"{linkage.CAPTURED_ARRAY_PREFIX}{indices[0]}", builder.module
        symbol_type = ir.ArrayType(ir.IntType(8), 0)
        data = module.globals.get(name) or ir.GlobalVariable(module, symbol_type, name)
        shape, strides = list(map(INT64, array.shape)), list(map(INT64, array.strides))
        return self.make_view(builder, array_type, data, shape, strides)

    def make_view(
        self, builder: Any, array_type: Any, data: Any, shape: list[Any], strides: Any = None
    ) -> Any:
        """An array that borrows `data`. It is C-contiguous unless `strides` has byte strides."""
        itemsize = INT64(self.get_abi_sizeof(self.get_data_type(array_type.dtype)))
        if strides is None:
            strides = [itemsize] * len(shape)
            for axis in reversed(range(len(shape) - 1)):
                strides[axis] = builder.mul(strides[axis + 1], shape[axis + 1])
        array = self.make_array(array_type)(self, builder)
        data = builder.bitcast(data, array.data.type)
        return populate_array(array, data, shape, strides, itemsize, None)._getvalue()


def _apply_guard(guard: numpy_semantics.Guard | None, site: CallSite, builtin: Any) -> Any:
    if guard and emit.is_kernel_code(site.builder):
        return guard(site, builtin)
    return builtin(site.values)
