"""Runs a NumPy kernel on copies of the inputs, and copies its results to the outputs."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ortlab.binding import numpy_buffers
from ortlab.binding.arrays import Array, pack_nibbles, read_value, write_strings
from ortlab.binding.ffi import ffi, get_address, lib
from ortlab.binding.nodes import Node
from ortlab.binding.numpy_buffers import CachedOperands, get_numpy_dtype, is_byte_addressable
from ortlab.binding.numpy_context import Context, allocate_output
from ortlab.binding.plans import ExecutionPlan
from ortlab.errors import SignatureError
from ortlab.schema.element_types import BY_CODE, NUMBER_KINDS, STRING, ElementType, get_element_type
from ortlab.schema.signature import TensorParameter

MAX_CACHED_OPERANDS = 16

KernelFunction = Callable[..., Any]

COMPUTE_FUNCTIONS: dict[int, Callable[[int, int], None]] = {}  # By the address of the plan.


class NumpyCall:
    """Calls `function` for one node."""

    def __init__(self, function: KernelFunction, node: Node, *, wants_context: bool) -> None:
        self._function = _bind_attributes(function, node.attributes)
        self._wants_context = wants_context
        self._signature = node.descriptor.binding.signature
        self._ports = node.outputs
        self._operand_cache: dict[int, CachedOperands] = {}  # By the hash of the buffers.
        elements = node.input_types + node.output_types
        self._is_simple = (
            not (wants_context or self._signature.alias)
            and len(self._signature.outputs) == 1
            and not (node.outputs[0].variadic or node.outputs[0].has_dynamic_shape)
            and all(element and is_byte_addressable(element) for element in elements)
        )

    def create_plan(self, name: str) -> ExecutionPlan:
        plan = ExecutionPlan(name, get_address(ffi.addressof(lib, "ortlab_run_python_kernel")))
        plan.record.native, plan.record.widened = False, numpy_buffers.HALF_FLOAT_TYPES
        key = get_address(plan.record)
        COMPUTE_FUNCTIONS[key] = self._compute_fast if self._is_simple else self._compute_general
        plan.on_release.callback(COMPUTE_FUNCTIONS.pop, key)
        return plan

    def _compute_fast(self, key: int, address: int) -> None:
        """Fast path with cached views: parsing the call record can cost more than the kernel."""
        operands = self._operand_cache.get(key) or self._cache_operands(key, address)
        result = self._function(*map(operator.call, operands.readers))
        if (
            type(result) is np.ndarray
            and result.dtype is operands.dtype
            and result.shape == operands.shape
        ):
            operands.output[...] = result
        else:
            self._store_results(ffi.cast("ortlab_context *", address), [result])

    def _cache_operands(self, key: int, address: int) -> CachedOperands:
        if len(self._operand_cache) >= MAX_CACHED_OPERANDS:
            self._operand_cache.clear()
        operands = self._operand_cache[key] = CachedOperands(ffi.cast("ortlab_context *", address))
        return operands

    def _compute_general(self, _key: int, address: int) -> None:
        record = ffi.cast("ortlab_context *", address)
        inputs: list[Array | None] = []
        for index, tensor in enumerate(record.inputs[0 : record.call.node.input_count]):
            if tensor.type and is_byte_addressable(BY_CODE[tensor.type]):
                inputs.append(numpy_buffers.create_input_reader(tensor, index)())
            else:
                inputs.append(read_value(tensor.value) if tensor.type else None)
        context = Context(record, inputs)
        try:
            result = self._function(*inputs, **({"ctx": context} if self._wants_context else {}))
        finally:
            context.close()
        results = self._flatten_results(result, bool(context.allocated_outputs))
        for index, output in context.allocated_outputs.items():
            if results[index] is None:
                results[index] = output
        self._store_results(record, results)
        for source, index in self._signature.alias:
            _check_alias(self._ports[index], inputs[source], results[index])

    def _flatten_results(self, result: Any, has_outputs: bool) -> list[Any]:
        declared = self._signature.outputs
        if result is None and has_outputs:
            return [None] * len(self._ports)
        results = [result] if len(declared) == 1 else _unpack_results(result, len(declared))
        if declared[-1].variadic:
            results[-1:] = _unpack_results(results[-1], len(self._ports) - len(declared) + 1)
        return results

    def _store_results(self, record: Any, results: list[Any]) -> None:
        arrays = {
            index: _convert_result(self._ports[index], BY_CODE[code], result)
            for index, result in enumerate(results)
            if (code := record.outputs[index].type)
        }
        # Creating an alias output reads its input, which writing another output may overwrite.
        tensors = {index: allocate_output(record, index, arrays[index].shape) for index in arrays}
        for index, tensor in tensors.items():
            self._write_output(index, tensor, arrays[index])

    def _write_output(self, index: int, tensor: Any, array: Array) -> None:
        element = BY_CODE[tensor.type]
        if element is STRING:
            write_strings(tensor.value, array.flat)
        elif index in (output for _, output in self._signature.alias):
            pass  # The runtime has already copied an alias.
        elif is_byte_addressable(element):
            numpy_buffers.view_output(tensor)[...] = array
        elif array.size:
            packed = pack_nibbles(array)
            ffi.memmove(tensor.data, packed, packed.size)


def _bind_attributes(function: KernelFunction, attributes: dict[str, Any]) -> KernelFunction:
    lists = {name: value for name, value in attributes.items() if isinstance(value, list)}
    if not lists:
        return partial(function, **attributes) if attributes else function

    def call_with_copies(*inputs: Any, **context: Any) -> Any:
        copies = {name: value.copy() for name, value in lists.items()}  # Kernels may mutate them.
        return function(*inputs, **attributes | copies, **context)

    return call_with_copies


def _unpack_results(result: Any, count: int) -> list[Any]:
    actual = len(result) if isinstance(result, tuple | list) else f"a {type(result).__name__}"
    if actual != count:
        raise SignatureError(f"the kernel must return {count} outputs, not {actual}")
    return list(result)


def _convert_result(port: TensorParameter, element: ElementType, result: Any) -> Array:
    """Cast `result` to the output's type. Raises if its kind or its range does not fit."""
    if result is None:
        raise SignatureError(f"the kernel returned None for `{port.name}`")
    array = np.asarray(result, object if element is STRING else None)
    if element is STRING:
        is_compatible = all(isinstance(item, str | bytes) for item in array.flat)
    else:
        kinds = NUMBER_KINDS[: NUMBER_KINDS.index(element.kind) + 1]
        result_type = get_element_type(array.dtype)
        is_compatible = result_type is not None and result_type.kind in kinds
    if not is_compatible and array.size:
        actual = "something other than strings" if element is STRING else array.dtype
        raise SignatureError(f"the kernel returned {actual} for `{port.name}`, which is {element}")
    converted = array.astype(get_numpy_dtype(element), copy=False)
    if element.kind == "int" and converted is not array and array.size:
        limits = ml_dtypes.iinfo(element.dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise SignatureError(f"output `{port.name}` has values outside the range of {element}")
    return converted


def _check_alias(port: TensorParameter, source: Any, result: Any) -> None:
    source, result = np.ravel(source), np.ravel(result)
    is_same_buffer = source.ctypes.data == result.ctypes.data
    if not (is_same_buffer or np.array_equal(source, result, equal_nan=source.dtype != object)):
        raise SignatureError(
            f"`{port.name}` is an alias, so it must equal its input's elements in order"
        )
