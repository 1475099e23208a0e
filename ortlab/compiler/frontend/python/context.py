"""The `ctx` parameter of a compiled Python kernel. Its value is the call record."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, errors, types, typing
from numba.np.numpy_support import from_dtype

from ortlab.compiler.frontend.python import emit, intrinsics
from ortlab.compiler.frontend.python.emit import INT64, POINTER, CallSite, call_runtime
from ortlab.compiler.frontend.python.intrinsics import FunctionCompiler, InlinedFunctionType
from ortlab.compiler.frontend.python.passed_arrays import borrow_arrays, restore_unit_strides
from ortlab.compiler.specialization import Operand, Specialization


def get_array_type(operand: Operand, rank: int, *, readonly: bool) -> Any:
    assert operand.element
    return types.Array(from_dtype(operand.element.dtype), rank, "C", readonly=readonly)


class _SpecializedType(intrinsics.IntrinsicType):
    def __init__(self, specialization: Specialization, name: str = "ctx") -> None:
        self.specialization = specialization
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self.specialization


class ContextType(_SpecializedType):
    def resolve_attribute(self, name: str) -> Any:
        if name in ("input_count", "output_count", "gpu_stream"):
            return types.int64
        return _METHODS[name](self.specialization, f"ctx.{name}") if name in _METHODS else None

    def emit_attribute(self, builder: Any, value: Any, name: str) -> Any:
        if name == "gpu_stream":
            stream = call_runtime(builder, "ortlab_gpu_stream", POINTER, value)
            return builder.ptrtoint(stream, INT64)
        return value if name in _METHODS else emit.load_context_field(builder, value, name, INT64)


class _MethodType(_SpecializedType):
    """A bound method of `ctx`. `infer_return_type` has the parameters of the method."""

    infer_return_type: Any

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        python_signature = inspect.signature(self.infer_return_type)
        argument_types = intrinsics.bind_arguments(python_signature, arguments, keywords)
        return_type = self.infer_return_type(*argument_types)
        return typing.signature(return_type, *argument_types).replace(pysig=python_signature)


def _select_operand(operands: Sequence[Operand], index: Any, method: str) -> Operand | None:
    """The operand whose type `ctx.input` or `ctx.output` returns; None if it is absent."""
    if isinstance(index, types.IntegerLiteral):
        operand = dict(enumerate(operands)).get(index.literal_value)
        return operand if operand and operand.element else None
    operand_types = {(operand.element, operand.rank) for operand in operands}
    if not isinstance(index, types.Integer) or len(operand_types) != 1:
        message = f"the {method}s differ in type or rank, so ctx.{method} needs a constant index"
        raise errors.TypingError(message)
    return operands[0]


def _get_rank(shape: Any) -> int:
    dims = emit.get_item_types(shape)
    if not all(isinstance(dim, types.Integer) for dim in dims):
        raise errors.TypingError(f"a shape is an int or a tuple of ints, not {shape}")
    return len(dims)


def _load_shape(site: CallSite, index: int) -> list[Any]:
    return list(map(site.cast_value, emit.unpack_items(site.builder, *site.get_argument(index))))


class _InputType(_MethodType):
    def infer_return_type(self, index: Any) -> Any:
        operand = _select_operand(self.specialization.inputs, index, "input")
        return get_array_type(operand, operand.rank or 0, readonly=True) if operand else types.none

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        context, builder, array_type = site.context, site.builder, site.signature.return_type
        if array_type == types.none:
            return context.get_dummy_value()
        index = site.cast_value(site.get_argument(0))
        inputs = emit.load_context_field(builder, callee, "inputs")
        cgutils.do_boundscheck(context, builder, index, INT64(len(self.specialization.inputs)))
        data = emit.load_tensor_field(builder, inputs, index, "data")
        shape = emit.load_trailing_dims(builder, inputs, index, array_type.ndim)
        return context.make_view(builder, array_type, data, shape)


class _OutputType(_MethodType):
    def infer_return_type(self, index: Any, shape: Any) -> Any:
        operand = _select_operand(self.specialization.outputs, index, "output")
        return get_array_type(operand, _get_rank(shape), readonly=False) if operand else types.none

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        if site.signature.return_type == types.none:
            return site.context.get_dummy_value()
        shape, index = _load_shape(site, 1), site.cast_value(site.get_argument(0))
        data = emit.allocate_output(site.builder, callee, index, shape)
        return site.context.make_view(site.builder, site.signature.return_type, data, shape)


class _ScratchType(_MethodType):
    def infer_return_type(self, shape: Any, dtype: Any = np.float32) -> Any:
        if not isinstance(dtype, types.DTypeSpec):
            raise errors.TypingError(f"ctx.scratch takes a dtype, not {dtype}")
        return types.Array(dtype.dtype, _get_rank(shape), "C")

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        context, builder, array_type = site.context, site.builder, site.signature.return_type
        shape = _load_shape(site, 0)
        byte_count = INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
        message = "ValueError: the size of scratch is negative or too large"
        for dim in shape:
            product = builder.smul_with_overflow(byte_count, dim)
            byte_count, has_overflow = cgutils.unpack_tuple(builder, product)
            with builder.if_then(builder.or_(has_overflow, cgutils.is_neg_int(builder, dim))):
                emit.raise_error(builder, message)
        data = call_runtime(builder, "ortlab_scratch", POINTER, callee, byte_count)
        return context.make_view(builder, array_type, data, shape)


class _LogType(_MethodType):
    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        printable_types = types.StringLiteral | types.Integer | types.Float | types.Boolean
        if keywords or not all(isinstance(argument, printable_types) for argument in arguments):
            example = 'ctx.log("row", i, "is", total)'
            raise errors.TypingError(f"ctx.log takes constant text and numbers, as in {example}")
        return typing.signature(types.none, *arguments)

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        builder, specifiers, values = site.builder, [], []
        for numba_type, value in site.arguments:
            if isinstance(numba_type, types.StringLiteral):
                specifiers.append("%s")
                values.append(emit.insert_string(builder, numba_type.literal_value))
            elif isinstance(numba_type, types.Float):
                specifiers.append("%.7g" if numba_type.bitwidth == 32 else "%.15g")
                values.append(site.cast_value((numba_type, value), types.float64))
            else:
                specifiers.append("%lu" if numba_type == types.uint64 else "%ld")
                values.append(site.cast_value((numba_type, value)))
        format_string = emit.insert_string(builder, " ".join(specifiers))
        call_runtime(builder, "ortlab_log", None, callee, format_string, *values, fixed_count=2)
        return site.context.get_dummy_value()


def _can_store_arrays(numba_type: Any) -> bool:
    """Whether a value of this type may be, or contain, a mutable container such as a list."""
    if isinstance(numba_type, types.BaseTuple):
        return any(map(_can_store_arrays, numba_type.types))
    immutable_types = types.Number | types.Boolean | types.NoneType | InlinedFunctionType
    return not isinstance(numba_type, types.Array | immutable_types)


class _ParallelForType(_MethodType):
    def infer_return_type(self, fn: Any, total: Any, num_batch: Any = 0, args: Any = ()) -> Any:
        if not (isinstance(fn, InlinedFunctionType) and isinstance(args, types.BaseTuple)):
            message = "ctx.parallel_for takes a Python function, and a tuple as `args`"
            raise errors.TypingError(message)
        _get_rank(total), _get_rank(num_batch)  # Rejects types other than integers.
        return types.none

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        builder, task = site.builder, self._define_task(compiler, site)
        closure = builder.bitcast(cgutils.alloca_once_value(builder, site.values[3]), POINTER)
        counts = map(site.cast_value, site.arguments[1:3])
        call_runtime(builder, "ortlab_parallel_for", None, callee, task, *counts, closure)
        return site.context.get_dummy_value()

    def _define_task(self, compiler: FunctionCompiler, site: CallSite) -> Any:
        """Define the callback that unpacks `args` and calls `fn`, and return its address."""
        (fn, _), _, _, (args_type, args) = site.arguments
        if len(inspect.signature(fn.function).parameters) != 1 + len(args_type):
            raise errors.TypingError(f"{fn} must take an index and the {len(args_type)} `args`")
        module = site.builder.module
        builder = emit.define_function(module, module.get_unique_name("task"), [INT64, POINTER])
        builder.function.linkage, builder.location_id = "internal", site.builder.location_id
        index, closure = builder.function.args
        packed = builder.load(emit.offset_pointer(builder, closure, 0, args.type))
        packed = restore_unit_strides(builder, args_type, packed)
        if _can_store_arrays(args_type):
            compiler.has_parallel_tasks = True
        else:  # No view can outlive the caller's array, so tasks share no reference count.
            packed = borrow_arrays(builder, args_type, packed)
        arguments = [
            (types.unliteral(item) if isinstance(item, types.Number) else item, value)
            for item, value in emit.unpack_items(builder, args_type, packed)
        ]
        compiler.emit_call(builder, fn.function, [(types.int64, index), *arguments])
        builder.ret_void()
        return builder.function.bitcast(POINTER)


_METHODS: dict[str, type[_MethodType]] = {
    "input": _InputType,
    "output": _OutputType,
    "scratch": _ScratchType,
    "log": _LogType,
    "parallel_for": _ParallelForType,
}
