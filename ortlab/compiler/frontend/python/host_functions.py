"""Generates the entry function of a `setup` or a shape function, for an exported library.

The entry reads its arguments from a call record, like a kernel. It passes each leaf of the result
to `linkage.APPEND_RESULT_SYMBOL`, which returns the memory for it.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from numba.core import cgutils, errors, types
from numba.cpython.listobj import ListInstance
from numba.np.numpy_support import as_dtype

from ortlab.compiler.calling_convention import CallingConvention
from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python import emit, intrinsics, linkage, shape_type
from ortlab.compiler.frontend.python.arguments import ArgumentLoader
from ortlab.compiler.frontend.python.array_view import REAL_TYPES, ArrayView, is_real_array
from ortlab.compiler.frontend.python.bounds_checks import propagate_boundscheck
from ortlab.compiler.frontend.python.diagnostics import translate_error
from ortlab.compiler.frontend.python.emit import INT64, POINTER, CallSite, TypedValue
from ortlab.compiler.frontend.python.parameters import KernelParameters
from ortlab.compiler.frontend.python.program import Program
from ortlab.compiler.frontend.python.type_promotion import WEAK_FLOAT, to_concrete_type
from ortlab.compiler.specialization import Specialization, ValueType
from ortlab.compiler.targets.base import Target
from ortlab.errors import CompileError, format_location
from ortlab.schema.element_types import BY_NAME, ElementType, get_element_type
from ortlab.schema.signature import Signature, TensorParameter

_SIZE_TYPE = BY_NAME["Int64"]


def prepare_shape_function(function: FunctionType) -> FunctionType:
    """Return a copy of `function` in which `tuple` accepts a sequence of any length."""
    scope = {"tuple": shape_type.convert_to_shape, **function.__globals__}
    code, defaults = function.__code__, function.__defaults__
    copy = FunctionType(code, scope, function.__name__, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def translate_host_function(
    signature: Signature,
    specialization: Specialization,
    captures: Captures,
    target: Target,
    *,
    shaped_outputs: tuple[TensorParameter, ...] = (),
) -> tuple[list[str], ValueType]:
    """Return the unoptimized LLVM modules of the first function in `captures`, and its result type.

    `signature` has the inputs and attributes of the call record. With `shaped_outputs` it is their
    shape function, and each input is a vector of sizes. Otherwise it is a `setup`.
    """
    with propagate_boundscheck(True), warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.NumbaWarning)
        program = Program(captures, boundscheck=True)
        try:
            with program.context.push_code_library(program):
                result_type = _define_entry(program, signature, specialization, shaped_outputs)
        except CompileError:
            raise
        except Exception as error:  # numba's compile errors have no common base class.
            raise translate_error(error, captures, ()) from None
        runtime = target.generate_reference_counting(atomic=False)
        return [runtime, *program.serialize_modules()], result_type


def _define_entry(
    program: Program,
    signature: Signature,
    specialization: Specialization,
    shaped_outputs: tuple[TensorParameter, ...],
) -> ValueType:
    module, function = program.create_ir_module(linkage.ENTRY_SYMBOL), program.captures.functions[0]
    input_count = len(specialization.inputs)
    builder = emit.define_function(module, "call", [POINTER] * (1 + input_count))
    callee = builder.function
    callee.linkage, builder.location_id = "internal", -1
    site = CallSite(program.context, builder)
    names = *(p.name for p in signature.inputs), *(a.name for a in signature.attributes)
    parameters = KernelParameters(CallingConvention(signature), names)
    loader = ArgumentLoader(program.context, builder, parameters, specialization)
    values = dict(zip(names, loader.load_arguments(), strict=True))
    bind_arguments = _bind_shape_arguments if shaped_outputs else _bind_setup_arguments
    arguments = _order_arguments(site, function, bind_arguments(site, signature, values))
    state = program.infer_types(function, [numba_type for numba_type, _ in arguments])
    result = state.return_type, program.emit_call(builder, function, arguments)
    writer = _ResultWriter(site, function)
    result_type = ValueType("none")
    if shaped_outputs:
        writer.store_shapes(shaped_outputs, result)
    else:
        result_type = writer.store_state(*result)
    builder.ret_void()  # The library reclaims the heap after the call.

    emit.define_entry(module, callee, input_count)
    program.add_ir_module(module)
    return result_type


_Arguments = tuple[list[TypedValue], dict[str, TypedValue]]  # Positional, and by keyword.


def _bind_setup_arguments(
    site: CallSite, signature: Signature, values: dict[str, TypedValue]
) -> _Arguments:
    inputs = {port.name: values[port.name] for port in signature.inputs}
    return [], inputs | _convert_attributes(site, signature, values, types.List(types.int64))


def _bind_shape_arguments(
    site: CallSite, signature: Signature, values: dict[str, TypedValue]
) -> _Arguments:
    vectors = (emit.unpack_items(site.builder, *values[port.name]) for port in signature.inputs)
    shapes = [_convert_to_list(site, shape_type.SHAPE, v) for items in vectors for v in items]
    return shapes, _convert_attributes(site, signature, values, shape_type.SHAPE)


def _convert_attributes(
    site: CallSite, signature: Signature, values: dict[str, TypedValue], integer_list: Any
) -> dict[str, TypedValue]:
    """A kernel gets a list attribute as an array, for which `+` and `*` have other meanings."""
    list_types = {
        "list[int]": integer_list,
        "list[float]": types.List(WEAK_FLOAT),
        "list[bool]": types.List(types.boolean),
    }
    return {
        attribute.name: _convert_to_list(site, list_types[attribute.kind], values[attribute.name])
        if attribute.kind in list_types
        else values[attribute.name]
        for attribute in signature.attributes
    }


def _convert_to_list(site: CallSite, list_type: Any, vector: TypedValue) -> TypedValue:
    if vector[0] == types.none:
        return vector
    array = ArrayView(site, *vector)
    result = ListInstance.allocate(site.context, site.builder, list_type, array.shape[0])
    result.size = array.shape[0]
    with cgutils.for_range(site.builder, array.shape[0]) as loop:
        result.inititem(loop.index, array.load_element([loop.index], array.type.dtype))
    return list_type, result.value


def _order_arguments(
    site: CallSite, function: FunctionType, arguments: _Arguments
) -> list[TypedValue]:
    """Return one value for each of the function's parameters, as numba expects."""
    declared, (positional, keywords) = inspect.signature(function), arguments
    keywords = {name: value for name, value in keywords.items() if name in declared.parameters}

    def load_default(value: Any) -> TypedValue:
        numba_type = intrinsics.get_constant_type(value)
        return numba_type, site.context.get_constant_generic(site.builder, numba_type, value)

    pack_varargs = partial(emit.pack_tuple, site.context, site.builder)
    return intrinsics.bind_arguments(declared, positional, keywords, load_default, pack_varargs)


class _ResultWriter:
    def __init__(self, site: CallSite, function: FunctionType) -> None:
        self._site, self._code = site, function.__code__

    def _make_error(self, message: str) -> CompileError:
        last_line = max(line or 0 for _, _, line in self._code.co_lines())
        return CompileError(f"{format_location(self._code.co_filename, last_line)}\n  {message}")

    def _append_result(self, element: ElementType | None, shape: list[Any]) -> Any:
        builder = self._site.builder
        dims = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, shape, INT64))
        code, rank = INT64(element.code if element else 0), INT64(len(shape))
        arguments = builder.function.args[0], code, rank, builder.bitcast(dims, POINTER)
        return emit.call_runtime(builder, linkage.APPEND_RESULT_SYMBOL, POINTER, *arguments)

    def store_state(self, numba_type: Any, value: Any) -> ValueType:
        """Store the leaves as `flatten_state` does, and return what `get_value_type` would."""
        site = self._site
        if isinstance(numba_type, types.BaseTuple):
            pairs = emit.unpack_items(site.builder, numba_type, value)
            items = tuple(self.store_state(*pair) for pair in pairs)
            tuple_class = getattr(numba_type, "instance_class", tuple)
            return ValueType("tuple", constant=tuple_class, items=items)
        if numba_type == types.none:
            self._append_result(None, [])
            return ValueType("none")
        source = ArrayView(site, numba_type, value) if is_real_array(numba_type) else None
        if not source and not isinstance(numba_type, REAL_TYPES):
            raise self._make_error(
                f"it returns {numba_type}; a kernel's state is numbers, numeric arrays and tuples "
                "of them, with the same types on every path"
            )
        dtype = to_concrete_type(types.unliteral(numba_type.dtype if source else numba_type))
        element, shape = get_element_type(as_dtype(dtype)), source.shape if source else []
        array_type = types.Array(dtype, len(shape), "C")
        data = self._append_result(element, shape)
        view = site.context.make_view(site.builder, array_type, data, shape)
        destination = ArrayView(site, array_type, view)
        if source:
            destination.copy_from(source)
        else:
            scalar = site.cast_value((numba_type, value), dtype)
            site.context.pack_value(site.builder, dtype, scalar, destination.array.data)
        if numba_type == WEAK_FLOAT:
            return ValueType("weak")
        return ValueType("array" if shape else "scalar", element, len(shape))

    def store_shapes(self, outputs: tuple[TensorParameter, ...], result: TypedValue) -> None:
        """Store one vector of sizes for each of a node's outputs."""
        store_last = self._store_shape
        if outputs[-1].variadic:
            store_last = partial(self._visit_items, lambda _, item: self._store_shape(item))
        if len(outputs) == 1:
            store_last(result)
            return
        if not isinstance(result[0], types.BaseTuple) or len(result[0]) != len(outputs):
            raise self._make_error(f"it returns {result[0]}, not a tuple of {len(outputs)} shapes")
        *first, last = emit.unpack_items(self._site.builder, *result)
        for shape in first:
            self._store_shape(shape)
        store_last(last)

    def _store_shape(self, shape: TypedValue) -> None:
        site, builder = self._site, self._site.builder
        if shape[0] == types.none:  # For an absent output.
            self._append_result(None, [])
            return

        def store_size(index: Any, size: TypedValue) -> None:
            if not isinstance(size[0], types.Integer):
                raise self._make_error(f"it returns {shape[0]}, which is not a shape")
            builder.store(site.cast_value(size), builder.gep(sizes, [index]))

        data = self._append_result(_SIZE_TYPE, [self._get_length(shape)])
        sizes = builder.bitcast(data, INT64.as_pointer())
        self._visit_items(store_size, shape)

    def _get_length(self, sequence: TypedValue) -> Any:
        if isinstance(sequence[0], types.BaseTuple):
            return INT64(len(sequence[0]))
        if not isinstance(sequence[0], types.List):
            raise self._make_error(f"it returns {sequence[0]} where it needs a tuple or a list")
        return ListInstance(self._site.context, self._site.builder, *sequence).size

    def _visit_items(self, visit: Callable[[Any, TypedValue], None], sequence: TypedValue) -> None:
        """Emit `visit(index, item)` for each item of a tuple or a list."""
        context, builder = self._site.context, self._site.builder
        if isinstance(sequence[0], types.BaseTuple):
            for index, item in enumerate(emit.unpack_items(builder, *sequence)):
                visit(INT64(index), item)
            return
        with cgutils.for_range(builder, self._get_length(sequence)) as loop:
            value = ListInstance(context, builder, *sequence).getitem(loop.index)
            visit(loop.index, (sequence[0].dtype, value))
