"""Running a single op, as the only node of a model."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ortlab.binding import SessionOverrides, compute_output_shapes
from ortlab.binding.arrays import Array
from ortlab.binding.devices import CPU, Device
from ortlab.engine.loaded_session import LoadedSession
from ortlab.engine.ort_values import build_single_node_model
from ortlab.errors import SignatureError
from ortlab.graph.source import LoadedModel
from ortlab.registry import OpDefinition, SignatureBinding
from ortlab.schema.element_types import NUMBER_KINDS, STRING, ElementType, get_element_type
from ortlab.schema.signature import Signature, TensorParameter, Types, expand_variadic

Keywords = Mapping[str, Any]

MAX_SESSIONS = 16  # Each owns a thread pool.

_sessions: OrderedDict[Hashable, tuple[LoadedSession, list[str]]] = OrderedDict()
_lock = threading.Lock()


@dataclass(frozen=True)
class OpInvocation:
    """The inputs and attributes of one call of an op."""

    definition: OpDefinition
    inputs: Sequence[Array | None]
    attributes: Mapping[str, Any]

    @classmethod
    def from_arguments(
        cls, definition: OpDefinition, inputs: Sequence[Any], keywords: Keywords
    ) -> "OpInvocation":
        """Build from call arguments, in which inputs may be lists, numbers or keyword arguments."""
        signature, attributes, arguments = definition.signature, dict(keywords), list(inputs)
        remaining = signature.inputs[len(arguments) :] if attributes else ()
        arguments += [attributes.pop(port.name, None) for port in remaining if not port.variadic]
        is_present = [argument is not None for argument in arguments]
        with definition.prefix_errors():
            signature.check_arity(is_present, [True] * _get_min_output_count(signature))
            ports = expand_variadic(signature.inputs, len(arguments))
            return cls(definition, _convert_inputs(ports, arguments), attributes)

    @property
    def feeds(self) -> dict[str, Array]:
        return {f"input{i}": array for i, array in enumerate(self.inputs) if array is not None}

    @property
    def element_count(self) -> int:
        return sum(array.size for array in self.feeds.values())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the largest input."""
        return max(self.feeds.values(), key=np.size).shape if self.feeds else ()

    @property
    def is_supported_on_cuda(self) -> bool:
        inputs = (get_element_type(array.dtype) for array in self.feeds.values())
        elements = *inputs, *self._infer_output_types()
        return all(element and element.is_supported_on_cuda for element in elements)

    @property
    def key(self) -> Hashable:
        """Equal for invocations that one session can run."""
        binding = self.definition.binding
        inputs = list(self.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        types = ["absent" if x is None else "str" if x.dtype == object else x.dtype for x in inputs]
        outputs = self._infer_output_types() if binding.signature.outputs[-1].variadic else ()
        return _make_key(binding, self.attributes, [*types, *outputs])

    def build_model(self, constants: Sequence[TensorParameter] = ()) -> onnx.ModelProto:
        """The inputs of the parameters in `constants` become initializers."""
        definition, make_value_info = self.definition, onnx.helper.make_tensor_value_info
        names = ["" if array is None else f"input{i}" for i, array in enumerate(self.inputs)]
        codes = [element.code for element in self._infer_output_types()]
        outputs = [make_value_info(f"output{i}", code, None) for i, code in enumerate(codes)]
        node = definition.make_node(names, [output.name for output in outputs], **self.attributes)
        node.name = definition.name
        model = build_single_node_model(node, outputs, definition.version if node.domain else 23)
        ports = expand_variadic(definition.signature.inputs, len(names))
        for name, port, array in zip(names, ports, self.inputs, strict=False):
            if array is not None and port in constants:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            elif array is not None:
                element = _require_element_type(port, array)
                model.graph.input.append(make_value_info(name, element.code, None))
        return model

    def load_session(
        self,
        overrides: SessionOverrides | None = None,
        constants: Sequence[TensorParameter] = (),
        **settings: Any,
    ) -> LoadedSession:
        """Load on the device of the kernel that `overrides` pins, or else the preferred device."""
        pinned = overrides and overrides.kernels.get(self.definition)
        device = pinned.device if pinned else _get_call_device(self.definition.binding)
        source = LoadedModel(self.build_model(constants))
        return LoadedSession(source, providers=device.providers, overrides=overrides, **settings)

    def _infer_output_types(self) -> list[ElementType]:
        signature = self.definition.signature
        with self.definition.prefix_errors():
            items = [(name, value) for name, value in self.attributes.items() if value is not None]
            values = {name: signature.get_attribute(name).coerce_value(x) for name, x in items}
            attributes = signature.with_defaults(values)
            types = [None if x is None else get_element_type(x.dtype) for x in self.inputs]
            elements = signature.infer_output_types(types, attributes)
            if signature.outputs[-1].variadic:
                elements[-1:] = self._infer_variadic_types(elements[-1], attributes)
        return [element for element in elements if element]

    def _infer_variadic_types(self, element: ElementType | None, attributes: Keywords) -> Types:
        """Without a node, the output count comes from the shape function or the reference."""
        signature, reference = self.definition.signature, self.definition.reference
        shape_function = self.definition.binding.descriptor.shape_function
        fixed_count = len(signature.outputs) - 1
        if shape_function and element:
            input_shapes = [None if array is None else array.shape for array in self.inputs]
            shapes = compute_output_shapes(shape_function, signature, input_shapes, attributes)
            return [element] * (len(shapes) - fixed_count)
        if reference and not reference.wants_context:
            result = reference.function(*map(_create_read_only_view, self.inputs), **attributes)
            outputs = result[-1] if fixed_count else result
            return [element or get_element_type(np.asarray(output).dtype) for output in outputs]
        raise SignatureError(
            "a direct call cannot tell how many outputs the op has; add a shape function or a "
            "reference implementation without `ctx`, or put `op.node(...)` in a model"
        )


def _get_call_device(binding: SignatureBinding) -> Device:
    device = binding.preferred_device
    return CPU if device is CPU or device.get_unavailable_reason() else device


def _get_min_output_count(signature: Signature) -> int:
    last = signature.outputs[-1]
    return len(signature.outputs) - 1 + (max(last.type.min_arity or 0, 1) if last.variadic else 1)


def _create_read_only_view(array: Array | None) -> Array | None:
    return None if array is None else np.broadcast_to(array, array.shape)


def _require_element_type(port: TensorParameter, array: Array) -> ElementType:
    if element := get_element_type(array.dtype):
        return element
    reason = "which ONNX Runtime does not pass to custom ops"
    raise SignatureError(f"`{port.name}` is {array.dtype}, {reason}")


def _convert_inputs(ports: list[TensorParameter], arguments: list[Any]) -> list[Array | None]:
    """Python numbers and lists are weakly typed: they adopt the signature's element type."""
    arguments += [None] * (len(ports) - len(arguments))
    arrays = [None if argument is None else np.asarray(argument) for argument in arguments]
    is_weak = [not hasattr(argument, "dtype") for argument in arguments]
    bound = {
        port.type.variable: _require_element_type(port, array)
        for port, array, is_weak_input in zip(ports, arrays, is_weak, strict=True)
        if array is not None and not is_weak_input
    }
    for index, (port, array) in enumerate(zip(ports, arrays, strict=True)):
        if array is None:
            continue
        element = _require_element_type(port, array)
        if element is STRING and not all(isinstance(item, str | bytes) for item in array.flat):
            reason = "holds objects that are neither numbers nor strings"
            raise SignatureError(f"`{port.name}` {reason}")
        if is_weak[index] and element.kind in NUMBER_KINDS:
            default_type = element if element in port.type.elements else port.type.elements[0]
            variable = port.type.variable
            target = bound.setdefault(variable, default_type) if variable else default_type
            if not array.size or target.kind in NUMBER_KINDS[NUMBER_KINDS.index(element.kind) :]:
                try:
                    element, array = target, np.asarray(arguments[index], target.dtype)
                except OverflowError as error:
                    raise SignatureError(f"`{port.name}`: {error}") from None
        if element is STRING:  # ONNX Runtime would write bytes as their repr.
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
            array = np.array(texts, object).reshape(array.shape)
        arrays[index] = array.astype(element.dtype, copy=False)
    return arrays


def _to_hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()) if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, content
    return tuple(map(_to_hashable, value)) if isinstance(value, list | tuple) else repr(value)


def call_op(definition: OpDefinition, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Run the op. The result is an array, a list or a tuple of them, as the signature declares."""
    binding = definition.binding
    outputs = binding.signature.outputs
    key = None
    has_named_inputs = keywords and not binding.signature.input_names.isdisjoint(keywords)
    if not outputs[-1].variadic and not has_named_inputs:
        # Fast path: arrays with previously seen dtypes need no conversion or validation.
        types = [value.dtype if type(value) is np.ndarray else ... for value in inputs]
        key = _make_key(binding, keywords, types)
    if cached := _sessions.get(key):
        results = cached[0].run(None, dict(zip(cached[1], inputs, strict=False)))
    else:
        invocation = OpInvocation.from_arguments(definition, inputs, keywords)
        results = _get_session(invocation).run(None, invocation.feeds)
    if outputs[-1].variadic:
        results[len(outputs) - 1 :] = [results[len(outputs) - 1 :]]
    return results[0] if len(outputs) == 1 else tuple(results)


def _get_session(invocation: OpInvocation) -> LoadedSession:
    key = invocation.key
    cached = _sessions.get(key) or (invocation.load_session(), list(invocation.feeds))
    with _lock:
        _sessions[key] = cached
        _sessions.move_to_end(key)
        if len(_sessions) > MAX_SESSIONS:
            _sessions.popitem(last=False)
    return cached[0]


def _make_key(binding: SignatureBinding, keywords: Mapping[str, Any], types: list[Any]) -> Hashable:
    items = [(name, _to_hashable(value)) for name, value in keywords.items()] if keywords else ()
    return binding, _get_call_device(binding), tuple(items), *types
