"""Loads a kernel's arguments from the call record."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.np.numpy_support import from_dtype

from ortlab.compiler.frontend.python import emit
from ortlab.compiler.frontend.python.block_type import BlockType
from ortlab.compiler.frontend.python.context import ContextType, get_array_type
from ortlab.compiler.frontend.python.emit import INT64, POINTER, TypedValue
from ortlab.compiler.frontend.python.parameters import KernelParameters
from ortlab.compiler.frontend.python.type_promotion import WEAK_FLOAT
from ortlab.compiler.specialization import Operand, Specialization, ValueType
from ortlab.schema.element_types import get_element_type
from ortlab.schema.signature import TensorParameter


class ArgumentLoader:
    """Emits the loop-invariant loads on construction, and those of a slice in `load_arguments`.

    The function of `builder` takes the call record, and then each operand's data pointer.
    """

    def __init__(
        self, context: Any, builder: Any, kernel: KernelParameters, specialization: Specialization
    ) -> None:
        self.context, self.builder, self.specialization = context, builder, specialization
        self.convention, self.names = kernel.convention, kernel.names
        self.record, *self._data = builder.function.args
        signature, symbols = self.convention.signature, self.convention.signature.symbols
        self.ports = {port.name: port for port in signature.inputs + signature.outputs}
        self.loop_index: Any = None  # The index of the current slice, set by the caller's loop.
        sizes, steps = self.load_field("sizes"), self.load_field("steps")
        self._sizes = {s: emit.load_item(builder, sizes, i) for i, s in enumerate(symbols)}
        self._steps = [emit.load_item(builder, steps, index) for index in range(len(self._data))]
        # Arrays that share a dimension get the same LLVM value for it.
        self._extents = self._sizes | {n: self._load_extent(n) for n in self.convention.blocks.tile}
        self.shapes = {
            index: self._load_shape(index, operand)
            for index, operand in enumerate(specialization.operands)
            if operand.element and operand.port.name in self.names
        }
        self._invariants = {n: self._load_invariant(n) for n in self.names if n not in self.ports}

    def load_field(self, name: str, field_type: Any = POINTER) -> Any:
        return emit.load_context_field(self.builder, self.record, name, field_type)

    def load_arguments(self) -> list[TypedValue]:
        """The kernel's arguments for the current slice."""
        return [self._invariants.get(n) or self._load_port(self.ports[n]) for n in self.names]

    def get_slice_pointer(self, index: int) -> Any:
        """The address of the current slice of the operand at `index`."""
        builder, data = self.builder, self._data[index]
        operand = self.specialization.operands[index]
        assert operand.element
        element_type = self.context.get_data_type(from_dtype(operand.element.dtype))
        if not self.convention.is_sliced(operand.port):
            return emit.offset_pointer(builder, data, 0, element_type)
        if self.convention.is_elementwise:
            elements = emit.offset_pointer(builder, data, 0, element_type)
            return builder.gep(elements, [self.loop_index], inbounds=True)
        byte_offset = builder.mul(self.loop_index, self._steps[index])
        return emit.offset_pointer(builder, data, byte_offset, element_type)

    def get_size_symbol(self, name: str) -> str | None:
        """The signature's symbol for a size or shape attribute; None for any other parameter."""
        if name in self.convention.size_indices:
            return self.convention.signature.symbols[self.convention.size_indices[name]]
        return name if name in self._sizes else None

    def load_block_strides(self, index: int) -> list[Any]:
        """The byte strides of the strided block of the operand at `index`."""
        builder, element = self.builder, self.specialization.operands[index].element
        assert element
        strides = emit.load_item(builder, self.load_field("block_strides"), index, POINTER)
        outer = [emit.load_item(builder, strides, a) for a in range(len(self.shapes[index]) - 1)]
        itemsize = INT64(element.dtype.itemsize)
        return [*(builder.mul(emit.assume_size(builder, s), itemsize) for s in outer), itemsize]

    def _load_extent(self, name: str) -> Any:
        """The current block's size in the tiled dimension `name`."""
        builder, index = self.builder, self.convention.signature.symbols.index(name)
        extent = emit.load_item(builder, self.load_field("tile_extents"), index)
        max_extent = INT64(max(self.convention.blocks.tile[name]))
        builder.assume(builder.icmp_unsigned("<=", extent, max_extent))
        return extent

    def _load_shape(self, index: int, operand: Operand) -> list[Any]:
        builder, port, tensors = self.builder, operand.port, self.load_field("inputs")
        if self.convention.get_dims(port) is None:
            rank = emit.load_tensor_field(builder, tensors, index, "rank", INT64)
            message = f"the shape function changed the rank of `{port.name}`; return it instead"
            with builder.if_then(builder.icmp_signed("!=", rank, INT64(operand.rank))):
                emit.raise_error(builder, message)
            return emit.load_trailing_dims(builder, tensors, index, operand.rank or 0)
        shape, sizes = [], emit.load_trailing_dims(builder, tensors, index, len(port.dims))
        for dim, size in zip(port.dims, sizes, strict=True):
            factors, rest = dim.split_factors(self.convention.over)
            if rest is None:
                continue
            if rest.constant is not None:
                size = INT64(rest.constant)
            elif factors or rest.symbol:
                terms = [self._extents[name] for name in rest.names]
                terms += [INT64(value) for opcode, value in rest.steps if opcode == "constant"]
                size = emit.assume_size(builder, functools.reduce(builder.mul, terms))
            shape.append(size)
        return shape

    def _load_invariant(self, name: str) -> TypedValue:
        signature, specialization = self.convention.signature, self.specialization
        if name == "ctx":
            return ContextType(specialization), self.record
        if name == "state":
            assert specialization.state
            tensors = self.load_field("state")
            return self._load_value(specialization.state, tensors, itertools.count())
        if name in self.convention.start_indices:
            starts, index = self.load_field("tile_starts"), self.convention.start_indices[name]
            start = emit.load_item(self.builder, starts, index)
            return types.int64, emit.assume_size(self.builder, start)
        if symbol := self.get_size_symbol(name):
            return types.int64, self._sizes[symbol]
        index = signature.attributes.index(signature.get_attribute(name))
        value_type = specialization.attributes[index]
        if signature.attributes[index].kind == "list[bytes]" and value_type.kind == "constant":
            item_type = types.Array(types.uint8, 1, "C", readonly=True)
            items = [self._make_byte_array(item_type, item) for item in value_type.constant]
            return self._make_unituple(item_type, items)
        return self._load_value(value_type, self.load_field("attributes"), iter([index]))

    def _make_unituple(self, item_type: Any, items: list[Any]) -> TypedValue:
        """Unlike `emit.pack_tuple`, this gives an empty tuple the item type that a loop needs."""
        tuple_type = types.UniTuple(item_type, len(items))
        return tuple_type, self.context.make_tuple(self.builder, tuple_type, items)

    def _make_byte_array(self, array_type: Any, content: bytes) -> Any:
        constant = cgutils.make_bytearray(content)
        data = self.context.insert_unique_const(self.builder.module, ".const.bytes", constant)
        return self.context.make_view(self.builder, array_type, data, [INT64(len(content))])

    def _make_constant(self, value: Any) -> TypedValue:
        context, string_type = self.context, types.unicode_type
        if isinstance(value, tuple):
            items = [context.get_constant_generic(self.builder, string_type, s) for s in value]
            return self._make_unituple(string_type, items)
        if isinstance(value, np.dtype):
            element = get_element_type(value)
            assert element
            dtype = from_dtype(element.compute_type.dtype)
            return types.NumberClass(dtype), context.get_dummy_value()
        return types.none if value is None else types.literal(value), context.get_dummy_value()

    def _load_value(
        self, value_type: ValueType, tensors: Any, indices: Iterator[int]
    ) -> TypedValue:
        """Load an attribute or the state. Each leaf consumes one of `indices` into `tensors`."""
        builder = self.builder
        if value_type.kind == "tuple":
            items = [self._load_value(item, tensors, indices) for item in value_type.items]
            return emit.pack_tuple(self.context, builder, items, value_type.constant)
        index = next(indices)
        if value_type.kind in ("none", "constant"):
            return self._make_constant(value_type.constant)
        data = emit.load_tensor_field(builder, tensors, index, "data")
        dtype = from_dtype(value_type.element.dtype) if value_type.element else WEAK_FLOAT
        if value_type.kind != "array":
            return self._load_scalar(dtype, data)
        array_type = types.Array(dtype, value_type.rank, "C", readonly=True)
        shape = emit.load_trailing_dims(builder, tensors, index, value_type.rank)
        return array_type, self.context.make_view(builder, array_type, data, shape)

    def _load_scalar(self, dtype: Any, pointer: Any) -> TypedValue:
        pointer = self.builder.bitcast(pointer, self.context.get_data_type(dtype).as_pointer())
        return dtype, self.context.unpack_value(self.builder, dtype, pointer)

    def _load_port(self, port: TensorParameter) -> TypedValue:
        items = [self._load_operand(*pair) for pair in self.specialization.get_operands(port)]
        if port.variadic and not items:
            dtype = from_dtype(self.specialization.get_element_type(port).dtype)
            rank = len(self.convention.get_dims(port) or ()) or int(port.has_unknown_rank)
            return self._make_unituple(types.Array(dtype, rank, "C") if rank else dtype, [])
        return emit.pack_tuple(self.context, self.builder, items) if port.variadic else items[0]

    def _load_operand(self, index: int, operand: Operand) -> TypedValue:
        if operand.element is None:
            return self._make_constant(None)
        pointer, shape = self.get_slice_pointer(index), self.shapes[index]
        if self.convention.is_scalar(operand.port):
            return self._load_scalar(from_dtype(operand.element.dtype), pointer)
        is_input = index < len(self.specialization.inputs)
        array_type = get_array_type(operand, len(shape), readonly=is_input)
        strides = None
        if self.convention.is_strided(operand.port):
            array_type = BlockType(array_type.dtype, array_type.ndim, readonly=is_input)
            strides = self.load_block_strides(index)
        return array_type, self.context.make_view(self.builder, array_type, pointer, shape, strides)
