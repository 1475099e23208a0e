"""The Python state of a node in a live session, and of one of its calls."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from ortlab.binding.arrays import Array, get_shape, read_value
from ortlab.binding.attributes import read_at_creation
from ortlab.binding.cuda import Event
from ortlab.binding.devices import CPU, CUDA, Device
from ortlab.binding.ffi import check_status, ffi, lib, read_string
from ortlab.binding.file_pages import release_file_pages
from ortlab.binding.op_descriptor import OpDescriptor
from ortlab.binding.plans import ExecutionPlan, GuardPageConfig
from ortlab.binding.recorder import BatchRecorder
from ortlab.errors import SignatureError
from ortlab.schema.element_types import BY_CODE, ElementType
from ortlab.schema.signature import Signature, expand_variadic

MAX_OPERANDS = 1024

ShapeFunction = Callable[..., Any]

DESCRIPTORS: dict[int, "BoundOpDescriptor"] = {}  # By `ortlab_op.id`.
NODES: dict[int, "Node"] = {}
_node_ids = itertools.count(1)


class PinnedKernel(Protocol):
    """A kernel that a session uses instead of the op's current one."""

    @property
    def device(self) -> Device: ...


@dataclass(frozen=True)
class SessionOverrides:
    """Settings for the nodes of one session, which override the registry's."""

    kernels: Mapping[Hashable, PinnedKernel] = field(default_factory=dict)  # By op definition.
    batch_count: int = 0
    recorder: BatchRecorder | None = None
    guard_pages: GuardPageConfig | None = None
    string_lists: Mapping[str, Mapping[str, Any]] | None = None  # By node, then by attribute.
    events: dict[str, Event] = field(default_factory=dict)  # By node; see cuda_event_op.py.

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply these overrides to the nodes that are created inside the `with` block."""
        token = _active_overrides.set(self)
        try:
            yield
        finally:
            _active_overrides.reset(token)


_active_overrides: ContextVar[SessionOverrides] = ContextVar("overrides")


class PendingCall:
    """The inputs of a call that is waiting for a plan."""

    def __init__(self, record: Any) -> None:
        self._tensors, self._node = record.tensors, record.node
        self.element_count: int = record.element_count
        self.loop_rank: int = record.sizes.loop_rank
        inputs = record.tensors[0 : record.node.input_count]
        self.shapes = [get_shape(tensor) if tensor.type else None for tensor in inputs]

    def copy_input(self, index: int) -> Array | None:
        tensor = self._tensors[index]
        device = CUDA if self._node.gpu and not self._node.ports[index].on_host else CPU
        if not tensor.type:
            return None
        array = read_value(tensor.value, device)
        if device is CPU and BY_CODE[tensor.type].bits == 8 * array.itemsize:
            release_file_pages(int(ffi.cast("uintptr_t", tensor.origin)), array.nbytes)
        return array


class PlanProvider(Protocol):
    """The owner of an op's kernels."""

    signature: Signature

    def create_plan(self, node: "Node", call: PendingCall) -> ExecutionPlan: ...


class BoundOpDescriptor(OpDescriptor):
    """A descriptor whose nodes get their plans from `binding`."""

    def __init__(
        self, name: str, version: int, binding: PlanProvider, shape_function: ShapeFunction | None
    ) -> None:
        super().__init__(name, version, binding.signature, has_shape_function=bool(shape_function))
        self.binding, self.shape_function = binding, shape_function
        DESCRIPTORS[self.op.id] = self


class Node:
    def __init__(self, record: Any) -> None:
        self.record, self.descriptor = record, DESCRIPTORS[record.op.id]
        self.overrides = _active_overrides.get(SessionOverrides())
        self.device = CUDA if record.gpu else CPU
        self.name = read_string(record.name)
        self._plans: list[ExecutionPlan] = []
        self._retired: list[ExecutionPlan] = []
        self._transient: dict[int, ExecutionPlan] = {}
        self._lock = threading.RLock()
        record.id = next(_node_ids)
        NODES[record.id] = self

    def __str__(self) -> str:
        if self.name:
            return f"node '{self.name}'"
        return f"the node that makes '{read_string(self.record.output_name)}'"

    def initialize(self, info: Any) -> None:
        """Validate the parsed operands, and read and validate the attributes."""
        record, signature = self.record, self.descriptor.binding.signature
        counts = record.actual_input_count, record.actual_output_count
        if sum(counts) > MAX_OPERANDS:
            raise SignatureError(f"a node may have at most {MAX_OPERANDS} inputs and outputs")
        types = [BY_CODE.get(code) for code in record.types[0 : record.operand_count]]
        self.input_types = types[: record.input_count]
        self.output_types = types[record.input_count :]
        signature.check_arity(*map(_get_presence, (self.input_types, self.output_types), counts))
        self.inputs = expand_variadic(signature.inputs, counts[0])
        self.outputs = expand_variadic(signature.outputs, counts[1])
        self.is_constant_input = [
            not element or _is_constant(info, i) for i, element in enumerate(self.input_types)
        ]
        lists = self.overrides.string_lists
        strings = None if lists is None else lists.get(self.name, {})
        self._explicit_attributes = {
            attribute.name: value
            for attribute in signature.attributes
            if (value := read_at_creation(record, info, attribute, strings)) is not None
        }
        self._check_output_types()
        if self.overrides.recorder:
            record.recorder = self.overrides.recorder.attach_node(record.id, self.name)

    @property
    def attributes(self) -> dict[str, Any]:
        """The node's attributes, with the defaults of the op's current signature."""
        return self.descriptor.binding.signature.with_defaults(self._explicit_attributes)

    def _check_output_types(self) -> None:
        signature = self.descriptor.binding.signature
        inferred_types = signature.infer_output_types(self.input_types, self.attributes)
        for port, actual in zip(self.outputs, self.output_types, strict=True):
            expected = inferred_types[signature.outputs.index(port)]
            if actual and actual not in ([expected] if expected else port.type.elements):
                raise SignatureError(
                    f"`{port.name}` must be {expected or port.type.spelling}, but ONNX Runtime "
                    f"infers {actual}; declare the shapes of the node's inputs, or use "
                    "ortlab.Session"
                )

    def assign_plan(self, call: Any) -> None:
        """Set the plan of `call`, and cache it for later calls."""
        with self._lock:
            generation = self.descriptor.op.generation
            current = [plan for plan in self._plans if plan.record.generation == generation]
            inputs = PendingCall(call)
            # Another thread may have created it before this one acquired the lock.
            matching = (p for p in current if p.matches_inputs(inputs.element_count, inputs.shapes))
            if not (plan := next(matching, None)):
                plan = self.descriptor.binding.create_plan(self, inputs)
                plan.record.generation = generation
                if plan.is_reusable:
                    self._install_plan(plan, current)
                else:
                    if previous := self._transient.pop(threading.get_ident(), None):
                        previous.on_release.close()
                    self._transient[threading.get_ident()] = plan
            call.plan = plan.record

    def _install_plan(self, plan: ExecutionPlan, current: list[ExecutionPlan]) -> None:
        plan.record.next = current[0].record if current else ffi.NULL
        self.record.plans = plan.record
        self._retired += [old for old in self._plans if old not in current]
        self._plans = [plan, *current]
        if self.record.running == 1:  # This is the only running call, so no retired plan is in use.
            for unused in (*self._retired, *self._transient.values()):
                unused.on_release.close()
            self._retired, self._transient = [], {}

    def release_all_plans(self) -> None:
        for plan in (*self._plans, *self._retired, *self._transient.values()):
            plan.on_release.close()

    def find_plan(self, record: Any) -> ExecutionPlan | None:
        plans = (*self._plans, *self._retired, *self._transient.values())
        return next((plan for plan in plans if plan.record == record), None)


def _get_presence(types: list[ElementType | None], count: int) -> list[bool]:
    """Whether each of `count` operands is present. Those beyond the signature have no type."""
    return [index >= len(types) or types[index] is not None for index in range(count)]


def _is_constant(info: Any, index: int) -> bool:
    is_constant, value = ffi.new("int *"), ffi.new("OrtValue **")
    check_status(lib.ortlab_api.KernelInfoGetConstantInput_tensor(info, index, is_constant, value))
    return bool(is_constant[0])
