"""Compiles a kernel's `setup` and an op's shape function, which a library runs before a kernel."""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ortlab.binding import compute_output_shapes, defer_interrupts
from ortlab.binding.devices import CUDA
from ortlab.compiler.frontend.captures import Captures, get_python_function
from ortlab.compiler.specialization import (
    CallSignature,
    Operand,
    Specialization,
    ValueType,
    get_attribute_type,
)
from ortlab.errors import CompileError, ExportError, format_location
from ortlab.export.export_target import ExportTarget
from ortlab.export.objects import PythonCodeBuilder, check_string_lists
from ortlab.kernels.compiled import CompiledKernel
from ortlab.registry import OpDefinition
from ortlab.schema.attributes import Attribute
from ortlab.schema.element_types import BY_NAME
from ortlab.schema.signature import Signature, TensorParameter, expand_variadic

_EXAMPLE_SIZES = (1, 2, 48)  # Of every dimension, in the calls that find the outputs' ranks.
_MAX_VARIED_FLAGS = 3
# The ops of a fused model have few distinct setups. Values are code, exceptions and a result type.
_compiled_functions: dict[str, tuple[list[bytes], dict[bytes, str], ValueType]] = {}


@dataclass(frozen=True)
class HostFunctionBuild:
    specialization: Specialization
    object_codes: list[bytes]  # One per CPU level.
    result_type: ValueType


class HostFunctionBuilder(PythonCodeBuilder):
    """Compiles `setup`, or with `is_shape_function` a shape function, for one kernel."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, *, is_shape_function: bool
    ) -> None:
        from ortlab.compiler.frontend.python.host_functions import prepare_shape_function

        role = "shape function" if is_shape_function else "setup"
        self.label = f"{role} `{getattr(function, '__name__', function)}`"
        python_function = get_python_function(function)
        if python_function is None:
            raise self.make_export_error("is not a plain Python function. Call it from a `def`.")
        for instruction in dis.get_instructions(python_function):
            if instruction.opname == "YIELD_VALUE" and instruction.positions:
                filename = python_function.__code__.co_filename
                location = format_location(filename, instruction.positions.lineno or 0)
                raise self.make_export_error(
                    f"is a generator:\n{location}\nA library frees the state itself. Use `return`."
                )
        self._parameter_names = inspect.signature(python_function).parameters.keys()
        if is_shape_function:
            python_function = prepare_shape_function(python_function)
        self.register_function(Captures(python_function))
        self.signature, self._is_shape_function = signature, is_shape_function
        self._builds: dict[Specialization, HostFunctionBuild | CompileError] = {}
        check_string_lists(self)

    def reads_attribute(self, attribute: Attribute) -> bool:
        return attribute.name in self._parameter_names

    def reads_input(self, port: TensorParameter) -> bool:
        return self._is_shape_function or port.name in self._parameter_names

    def specialize_call(self, call: CallSignature) -> Specialization:
        """The function gets whole tensors; or for a shape function, vectors of sizes."""
        operands = []
        ports = expand_variadic(self.signature.inputs, len(call.input_types))
        for port, element, rank in zip(ports, call.input_types, call.input_ranks, strict=False):
            if not element or not self.reads_input(port):
                operands.append(Operand(_remove_dims(port), None))
            elif self._is_shape_function:
                operands.append(Operand(_remove_dims(port), BY_NAME["Int64"], 1))
            else:
                operands.append(Operand(_remove_dims(port), element.compute_type, rank))
        attributes = tuple(
            get_attribute_type(attribute, call.attributes[attribute.name], BY_NAME["Float64"])
            if self.reads_attribute(attribute)
            else ValueType("none")
            for attribute in self.signature.attributes
        )
        return Specialization(tuple(operands), (), attributes)

    def get_or_compile(self, call: CallSignature, target: ExportTarget) -> HostFunctionBuild:
        specialization = self.specialize_call(call)
        if specialization not in self._builds:
            try:
                self._builds[specialization] = self._compile_build(specialization, target)
            except CompileError as error:
                types = "" if self._is_shape_function else _describe_inputs(specialization)
                message = f"{self.label} does not compile{types}:\n{error}"
                self._builds[specialization] = CompileError(message)
        build = self._builds[specialization]
        if isinstance(build, CompileError):
            raise build
        return build

    @defer_interrupts()
    def _compile_build(
        self, specialization: Specialization, target: ExportTarget
    ) -> HostFunctionBuild:
        from ortlab.compiler.frontend.python.host_functions import translate_host_function

        inputs = tuple(map(_remove_dims, self.signature.inputs))
        signature = Signature(inputs, (), self.signature.attributes)
        outputs = self.signature.outputs if self._is_shape_function else ()
        names = [port.name for port in inputs] + [item.name for item in signature.attributes]
        key = repr((self.captures.digest, names, specialization, outputs, target))
        if key not in _compiled_functions:
            modules, result_type = translate_host_function(
                signature,
                specialization,
                self.captures,
                target.get_cpu_target(),
                shaped_outputs=outputs,
            )
            compiled = self.compile_modules(modules, target, exact=True)
            _compiled_functions[key] = *compiled, result_type
        object_codes, exceptions, result_type = _compiled_functions[key]
        self.exceptions |= exceptions
        return HostFunctionBuild(specialization, object_codes, result_type)


def _remove_dims(port: TensorParameter) -> TensorParameter:
    return replace(port, type=replace(port.type, dims=None, loops=False))


def _describe_inputs(specialization: Specialization) -> str:
    operands = (operand for operand in specialization.inputs if operand.element)
    text = ", ".join(f"{o.port.name}: {o.element} of rank {o.rank}" for o in operands)
    return text and f" for {text}"


def create_setup_builder(kernel: CompiledKernel) -> HostFunctionBuilder | None:
    if not kernel.setup:
        return None
    if kernel.device is CUDA:
        raise ExportError(
            f"kernel `{kernel.name}` has a `setup`, which a library runs only for CPU kernels. "
            "Store its result in the model, as an input of the op."
        )
    return HostFunctionBuilder(kernel.setup, kernel.convention.signature, is_shape_function=False)


def create_shape_builder(definition: OpDefinition) -> HostFunctionBuilder | None:
    function = definition.shape_function
    if not function:
        return None
    return HostFunctionBuilder(function, definition.signature, is_shape_function=True)


def enumerate_output_ranks(
    definition: OpDefinition, call: CallSignature, *, vary_flags: bool
) -> Iterator[CallSignature]:
    """Yield `call` with the output ranks that the shape function gives for example sizes."""
    function, signature = definition.binding.descriptor.shape_function, definition.signature
    if not function or not any(port.has_unknown_rank for port in signature.outputs):
        yield call
        return
    flags = [a.name for a in signature.attributes if vary_flags and a.kind == "bool"]
    flags = [name for name in flags if call.attributes[name] is not None][:_MAX_VARIED_FLAGS]
    inputs = list(zip(call.input_types, call.input_ranks, strict=True))
    results: dict[tuple[int, ...], None] = {}
    for size, *values in itertools.product(_EXAMPLE_SIZES, *[(False, True)] * len(flags)):
        shapes = [(size,) * rank if element else None for element, rank in inputs]
        attributes = {**call.attributes, **dict(zip(flags, values, strict=True))}
        with suppress(Exception):  # The function may reject these sizes, ranks or attributes.
            outputs = compute_output_shapes(function, signature, shapes, attributes)
            if len(outputs) == len(call.output_types):
                results[tuple(len(shape or ()) for shape in outputs)] = None
    default = (max(call.input_ranks, default=0),) * len(call.output_types)
    yield from (replace(call, output_ranks=list(ranks)) for ranks in results or [default])
