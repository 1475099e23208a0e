"""Zeroes the outputs that a kernel fills, and stores those that it returns."""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.np.numpy_support import from_dtype

from ortlab.compiler.frontend.python import emit, initialization, linear_forms
from ortlab.compiler.frontend.python.arguments import ArgumentLoader
from ortlab.compiler.frontend.python.array_view import REAL_TYPES, ArrayView
from ortlab.compiler.frontend.python.emit import INT64, CallSite, TypedValue
from ortlab.errors import CompileError
from ortlab.schema.dims import Dim

_STORABLE_TYPES = {"bool": types.Boolean, "int": types.Boolean | types.Integer}


def zero_output_slices(loader: ArgumentLoader, state: Any) -> None:
    """Zero each output's slice, unless the typed IR in `state` provably writes all of it first.

    The runtime has copied any input that shares an output's memory.
    """
    convention = loader.convention
    if not convention.filled_outputs:
        return

    def convert_extent(dim: Dim) -> linear_forms.LinearForm:
        if dim.symbol in convention.blocks.tile:  # The symbol itself is the full size.
            return linear_forms.make_term(("tile", dim.symbol))
        return linear_forms.convert_dim(dim)

    shapes: dict[int, initialization.Shape] = {}
    sizes = {}
    for position, (name, numba_type) in enumerate(zip(loader.names, state.args, strict=True)):
        if name in loader.ports and isinstance(numba_type, types.Array):
            dims = convention.get_dims(loader.ports[name])
            unknown_dims = [linear_forms.make_term((position, i)) for i in range(numba_type.ndim)]
            shapes[position] = [convert_extent(dim) for dim in dims] if dims else unknown_dims
        elif name not in loader.ports and (symbol := loader.get_size_symbol(name)):
            sizes[position] = linear_forms.make_term(symbol)
    analysis = initialization.InitializationAnalysis(state, shapes, sizes)
    for port in convention.filled_outputs:
        position = loader.names.index(port.name)
        if port.name in convention.blocks.reduce:  # It accumulates over slices.
            continue
        if position in shapes and analysis.is_written_first(position):
            continue
        for index, operand in loader.specialization.get_operands(port):
            if operand.element:
                _zero_slice(loader, index, operand.element.dtype.itemsize)


def _zero_slice(loader: ArgumentLoader, index: int, itemsize: int) -> None:
    builder, shape, data = loader.builder, loader.shapes[index], loader.get_slice_pointer(index)
    if not loader.convention.is_strided(loader.specialization.operands[index].port):
        cgutils.memset(builder, data, functools.reduce(builder.mul, shape, INT64(itemsize)), 0)
        return
    strides = loader.load_block_strides(index)
    with cgutils.loop_nest(builder, shape[:-1], INT64) as indices:
        offset = functools.reduce(builder.add, map(builder.mul, indices, strides))
        row = emit.offset_pointer(builder, data, offset, ir.IntType(8))
        cgutils.memset(builder, row, builder.mul(shape[-1], INT64(itemsize)), 0)


def _combine_scalars(builder: Any, reduction: str, dtype: Any, left: Any, right: Any) -> Any:
    if isinstance(dtype, types.Boolean):
        return (builder.or_ if reduction in ("sum", "max") else builder.and_)(left, right)
    is_float = isinstance(dtype, types.Float)
    if reduction == "sum":
        return (builder.fadd if is_float else builder.add)(left, right)
    if reduction == "prod":
        return (builder.fmul if is_float else builder.mul)(left, right)
    name = f"{reduction}imum" if is_float else f"{'s' if dtype.signed else 'u'}{reduction}"
    return emit.call_intrinsic(builder, f"llvm.{name}", left, right)


def store_results(loader: ArgumentLoader, result: TypedValue) -> None:
    """Check the kernel's return value against the returned outputs, and copy it to them."""
    convention, ports = loader.convention, loader.convention.returned_outputs
    is_optional = all("ctx" in loader.names and convention.is_kernel_allocated(p) for p in ports)
    if result[0] == types.none and is_optional:
        return
    names = ", ".join(f"`{port.name}`" for port in ports or convention.written_outputs)
    if not ports:
        raise CompileError(f"  it must fill {names} and return nothing, but returns {result[0]}")

    def unpack_result(value: TypedValue, length: int, label: str) -> list[TypedValue]:
        if not isinstance(value[0], types.BaseTuple) or len(value[0]) != length:
            raise CompileError(f"  it must return a tuple of {length} for {label}, not {value[0]}")
        return emit.unpack_items(loader.builder, *value)

    values = unpack_result(result, len(ports), names) if len(ports) > 1 else [result]
    for port, value in zip(ports, values, strict=True):
        operands = loader.specialization.get_operands(port)
        items = unpack_result(value, len(operands), f"`{port.name}`") if port.variadic else [value]
        for (index, _), item in zip(operands, items, strict=True):
            _store_result(loader, index, *item)


def _store_result(loader: ArgumentLoader, index: int, numba_type: Any, value: Any) -> None:
    context, builder = loader.context, loader.builder
    operand = loader.specialization.operands[index]
    site, name, element = CallSite(context, builder), operand.port.name, operand.element
    if not element:
        return
    if isinstance(numba_type, types.Optional):
        is_valid = context.make_helper(builder, numba_type, value).valid
        with builder.if_then(builder.not_(cgutils.as_bool_bit(builder, is_valid))):
            emit.raise_error(builder, f"it returned None for `{name}`")
        numba_type, value = numba_type.type, site.cast_value((numba_type, value), numba_type.type)
    if numba_type == types.none:
        raise CompileError(f"  it returns nothing; `return` the value of `{name}`")
    is_array, dtype = isinstance(numba_type, types.Array), from_dtype(element.dtype)
    is_allocated = loader.convention.is_kernel_allocated(operand.port)
    storable = _STORABLE_TYPES.get(element.kind, REAL_TYPES)
    scalar_type = numba_type.dtype if is_array else numba_type
    if not isinstance(scalar_type, storable) or (is_array and not is_allocated):
        raise CompileError(f"  it returns {numba_type} for `{name}`, which is {element}")
    array = ArrayView(site, numba_type, value) if is_array else None
    scalar = None if array else site.cast_value((numba_type, value), dtype)
    if not is_allocated:
        pointer = loader.get_slice_pointer(index)
        if reduction := loader.convention.blocks.reduce.get(name):
            accumulated = context.unpack_value(builder, dtype, pointer)
            scalar = _combine_scalars(builder, reduction, dtype, accumulated, scalar)
        context.pack_value(builder, dtype, scalar, pointer)
        return
    output_index, shape = index - len(loader.specialization.inputs), array.shape if array else []
    data = emit.allocate_output(builder, loader.record, INT64(output_index), shape)
    if any(output_index == alias for _, alias in loader.convention.signature.alias):
        return  # The runtime fills an aliased output.
    elements = emit.offset_pointer(builder, data, 0, context.get_data_type(dtype))
    cursor = cgutils.alloca_once_value(builder, elements)
    with cgutils.loop_nest(builder, shape, INT64) as indices:
        item = array.load_element(indices, dtype) if array else scalar
        context.pack_value(builder, dtype, item, builder.load(cursor))
        builder.store(builder.gep(builder.load(cursor), [INT64(1)]), cursor)
