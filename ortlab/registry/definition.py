"""Op definitions and their signature bindings, which refer to each other."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx

from ortlab.binding import BoundOpDescriptor, ExecutionPlan, Node, PendingCall
from ortlab.binding.devices import CPU, CUDA, DEVICES, Device
from ortlab.binding.nodes import PinnedKernel
from ortlab.binding.plans import UNLIMITED
from ortlab.compiler.block_options import TileSizes
from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.specialization import CallSignature
from ortlab.errors import CompileError, KernelError, OrtlabError, SignatureError
from ortlab.kernels.base import Kernel, select_arguments
from ortlab.kernels.compiled import CompiledKernel, get_call_signature
from ortlab.kernels.numpy_kernel import REFERENCE, NumpyKernel
from ortlab.registry import change_events, kernel_status
from ortlab.schema.signature import Signature

Names = str | Sequence[str | None]

_CPU_NODE_HINT = (
    f'this node is on the CPU. Pass "{CUDA.execution_provider}" in `providers`; if you did, add a '
    "NumPy body, as ONNX Runtime keeps shape computations on the CPU"
)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelChoice:
    """The kernel to run when the inputs' total element count is in `element_counts`."""

    element_counts: range
    kernel: Kernel
    batch_count: int = 0
    tile: TileSizes = ()  # Empty for the kernel's default.


class OpDefinition:
    """An op, identified by domain, name and version, across all its redefinitions."""

    binding: "SignatureBinding"  # That of the latest definition.

    def __init__(self, domain: str, name: str, version: int) -> None:
        self.domain, self.name, self.version = domain, name, version
        # Sessions may still use any of these. The most recently activated one is last.
        self.bindings: dict[Hashable, SignatureBinding] = {}
        self.status = kernel_status.KernelStatus()
        self._shape_functions: dict[Signature, tuple[Callable[..., Any], str]] = {}  # With digests.

    def __repr__(self) -> str:
        return f"{self.domain}::{self.name}" if self.domain else self.name

    @property
    def signature(self) -> Signature:
        return self.binding.signature

    @property
    def kernels(self) -> dict[str, Kernel]:
        return self.binding.kernels

    @property
    def current(self) -> Kernel | None:
        """The current kernel on the CPU."""
        return self.binding.current_kernels.get(CPU)

    @property
    def reference(self) -> NumpyKernel | None:
        kernel = self.kernels.get(REFERENCE)
        return kernel if isinstance(kernel, NumpyKernel) else None

    @property
    def shape_function(self) -> Callable[..., Any] | None:
        """The function passed to `Op.shape` for the current signature."""
        return self._shape_functions.get(self.signature, (None, ""))[0]

    def get_runnable_kernels(self) -> tuple[dict[str, Kernel], str]:
        """Return the kernels that can run in this process, and a message about the others."""
        runnable, messages = dict(self.kernels), []
        for device in DEVICES:
            names = [name for name, kernel in self.kernels.items() if kernel.device is device]
            if names and (reason := device.get_unavailable_reason()):
                runnable = {name: kernel for name, kernel in runnable.items() if name not in names}
                messages.append(f"{', '.join(names)} cannot run here: {reason}")
        return runnable, "; ".join(messages)

    def update_definition(self, signature: Signature, reference: NumpyKernel | None) -> None:
        binding = self._activate_binding(signature)
        self.status.compile_errors.clear()
        if reference:
            binding.kernels[REFERENCE] = reference
            binding.select_kernel(reference)
            return
        binding.kernels.pop(REFERENCE, None)
        retained = [kernel for kernel in binding.get_current_kernels() if kernel.name != REFERENCE]
        binding.set_current_kernels([*binding.kernels.values(), *retained])

    def set_shape_function(self, function: Callable[..., Any]) -> None:
        current_kernels = self.binding.get_current_kernels()
        self._shape_functions[self.signature] = function, Captures(function, contents=True).digest
        self._activate_binding(self.signature).set_current_kernels(current_kernels)

    def _activate_binding(self, signature: Signature) -> "SignatureBinding":
        # ONNX Runtime folds inferred shapes into a session, so each shape function has a binding.
        function, digest = self._shape_functions.get(signature, (None, ""))
        shape_function = partial(_call_shape_function, function) if function else None
        key = signature.key, digest
        shared = (other.kernels for other in self.bindings.values() if other.signature == signature)
        binding = self.bindings.pop(key, None)
        binding = binding or SignatureBinding(self, signature, next(shared, {}), shape_function)
        binding.signature, binding.descriptor.shape_function = signature, shape_function
        self.binding = self.bindings[key] = binding
        return binding

    def get_kernel(self, name: str) -> Kernel:
        if name not in self.kernels:
            names = ", ".join(self.kernels) or "none"
            raise OrtlabError(f"{self.name} has no kernel `{name}`; it has: {names}")
        return self.kernels[name]

    def remove_kernel(self, name: str) -> None:
        """Remove a kernel, or the compile error of one that was never added."""
        if name == REFERENCE and self.reference:
            raise OrtlabError(
                f"`{name}` is the reference of {self.name}; to remove it, define the op with `...`"
            )
        if name not in self.status.compile_errors:
            self.get_kernel(name)
        self.status.discard_results(name)
        self.kernels.pop(name, None)
        for binding in self.bindings.values():
            if binding.kernels is self.kernels:
                binding.deselect_removed_kernels()

    def make_node(self, inputs: Names, outputs: Names, /, **attributes: Any) -> onnx.NodeProto:
        """`name=` names the node, unless the op has an attribute called `name`."""
        declared = [attribute.name for attribute in self.signature.attributes]
        name = None if "name" in declared else attributes.pop("name", None)
        inputs, outputs = _to_name_list(inputs), _to_name_list(outputs)
        node = onnx.helper.make_node(self.name, inputs, outputs, name=name, domain=self.domain)
        with self.prefix_errors():
            for key, value in attributes.items():
                attribute = self.signature.get_attribute(key)
                if value is not None:
                    node.attribute.append(attribute.to_proto(value))
                elif attribute.default is not None:
                    attribute.coerce_value(value)
        self.check_node(node)
        return node

    def check_node(self, node: onnx.NodeProto) -> None:
        """Validate the node's arity and attributes against the signature."""
        signature, output = self.signature, next(filter(None, node.output), "")
        location = f" in node '{node.name}'" if node.name else f" in the node that makes '{output}'"
        with self.prefix_errors("" if node.name == self.name else location):
            signature.check_arity(list(map(bool, node.input)), list(map(bool, node.output)))
            for attribute in node.attribute:
                signature.get_attribute(attribute.name).check_onnx_type(attribute.type)
            signature.with_defaults({attribute.name: attribute for attribute in node.attribute})

    @contextmanager
    def prefix_errors(self, location: str = "") -> Iterator[None]:
        """Prefix the message of a `SignatureError` with the op's name and `location`."""
        try:
            yield
        except SignatureError as error:
            raise SignatureError(f"{self.name}{location}: {error}") from None


class SignatureBinding:
    """One signature of an op, with its kernels and their selection. Sessions bind to this."""

    def __init__(
        self,
        definition: OpDefinition,
        signature: Signature,
        kernels: dict[str, Kernel],
        shape_function: Callable[..., Any] | None,
    ) -> None:
        self.definition = definition
        self.signature = signature  # With the latest attribute defaults.
        self.kernels = kernels  # Shared by bindings whose signatures differ only in defaults.
        self.current_kernels: dict[Device, Kernel] = {}  # In order of selection.
        self.preferred_device = CPU  # That of the last selected kernel; direct calls run on it.
        # An `InferenceSession` cannot move nodes off a device, so it keeps running these.
        self._last_kernels: dict[Device, Kernel] = {}
        self.tuning: Sequence[KernelChoice] = ()
        self.call_signature: CallSignature | None = None  # The latest; new kernels build for it.
        name, version = definition.name, definition.version
        self.descriptor = BoundOpDescriptor(name, version, self, shape_function)
        self._rollback: tuple[CompiledKernel, dict[str, Kernel], Callable[[], None]] | None = None

    def add_kernel(self, kernel: CompiledKernel) -> None:
        if kernel.name == REFERENCE:
            raise SignatureError(f"the name {REFERENCE!r} is reserved for the NumPy reference")
        if (device := self.kernels.get(kernel.name, kernel).device) is not kernel.device:
            raise SignatureError(f"the name is already used by a {device.display_name} kernel")
        try:
            kernel.precompile(self.call_signature)
        except CompileError as error:
            self.definition.status.compile_errors[kernel.name] = str(error)
            raise
        self.definition.status.compile_errors.pop(kernel.name, None)
        rollback = kernel, dict(self.kernels), self.save_selection()
        self._rollback = None if kernel.has_built else rollback
        self.kernels[kernel.name] = kernel
        self.select_kernel(kernel)

    def set_current_kernels(
        self, kernels: Sequence[Kernel], tuning: Sequence[KernelChoice] = ()
    ) -> None:
        """For each device, select the last of `kernels` that runs on it."""
        current: dict[Device, Kernel] = {}
        for kernel in kernels:
            current.pop(kernel.device, None)
            current[kernel.device] = kernel
        self.current_kernels, self.tuning = current, tuning
        self.preferred_device = next(reversed(current), CPU)
        self._last_kernels |= {device: current[device] for device in current.keys() - {CPU}}
        self.descriptor.invalidate_plans()
        change_events.notify_listeners()

    def select_kernel(self, kernel: Kernel) -> None:
        """Selecting the NumPy reference deselects the kernels of all devices."""
        others = [] if kernel.name == REFERENCE else self.get_current_kernels()
        self.set_current_kernels([*others, kernel], () if kernel.device is CPU else self.tuning)

    def save_selection(self) -> Callable[[], None]:
        """Return a function that restores the current kernel selection."""
        return partial(self._restore_selection, self.get_current_kernels(), self.tuning)

    def deselect_removed_kernels(self) -> None:
        self._rollback = None
        self._restore_selection(self.get_current_kernels(), self.tuning)

    def _restore_selection(self, kernels: Sequence[Kernel], tuning: Sequence[KernelChoice]) -> None:
        """A removed kernel is replaced by the reference, or else by its device's last kernel."""
        candidates = sorted(self.kernels.values(), key=lambda kernel: kernel.name == REFERENCE)
        fallbacks = {kernel.device: kernel for kernel in candidates}
        selected = (k if k.name in self.kernels else fallbacks.get(k.device) for k in kernels)
        is_complete = all(choice.kernel.name in self.kernels for choice in tuning)
        self.set_current_kernels(list(filter(None, selected)), tuning if is_complete else ())

    def get_current_kernels(self) -> list[Kernel]:
        """Return the current kernel of each device, in order of selection."""
        return list(self.current_kernels.values())

    def get_devices(
        self, available: Collection[Device] = DEVICES, pinned: PinnedKernel | None = None
    ) -> tuple[Device, ...]:
        """Return the CPU, and each of `available` that has the `pinned` or a current kernel."""
        devices = [pinned.device] if pinned else self.current_kernels
        return CPU, *(device for device in devices if device is not CPU and device in available)

    def get_active_kernels(self) -> list[Kernel]:
        tuned = [choice.kernel for choice in self.tuning]
        return list(dict.fromkeys(tuned + self.get_current_kernels()))

    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        choice, overrides = self._choose_kernel(node, call), node.overrides
        try:
            plan = choice.kernel.create_plan(node, call)
        except CompileError as error:
            self.definition.status.compile_errors[choice.kernel.name] = str(error)
            self._roll_back_kernel(choice.kernel)
            raise
        plan.restrict_inputs(choice.element_counts, overrides.batch_count or choice.batch_count)
        plan.set_tile_sizes(choice.tile)
        plan.set_guard_pages(overrides.guard_pages)
        return plan

    def _choose_kernel(self, node: Node, call: PendingCall) -> KernelChoice:
        any_size = range(UNLIMITED)
        if pinned := node.overrides.kernels.get(self.definition):
            assert isinstance(pinned, Kernel)
            if pinned.device is not node.device:
                raise KernelError(f"kernel `{pinned.name}` cannot run this node's types")
            return KernelChoice(any_size, pinned)
        call_signature = self.call_signature = get_call_signature(node, call)
        if kernel := self._last_kernels.get(node.device):
            return KernelChoice(any_size, kernel)
        current = self.current_kernels.get(CPU)
        if current is None and self.current_kernels:
            reason = CUDA.get_unavailable_reason() or _CPU_NODE_HINT
            raise KernelError(f"the op has only CUDA kernels, and {reason}")
        if current is None:
            raise KernelError("the op has no kernel yet; give it a body, or add one with `.kernel`")
        if call_signature.has_strings and REFERENCE in self.kernels:
            return KernelChoice(any_size, self.kernels[REFERENCE])
        tuned = (choice for choice in self.tuning if call.element_count in choice.element_counts)
        return next(tuned, KernelChoice(any_size, current))

    def _roll_back_kernel(self, kernel: Kernel) -> None:
        """A kernel that takes `state` is built on its first run. If that fails, remove it."""
        if self._rollback:
            added, kernels, restore_selection = self._rollback
            if added is kernel is self.current_kernels.get(CPU) and not added.has_built:
                _logger.info("removing %r of %s: its first build failed", kernel, self.definition)
                self.kernels.clear()
                self.kernels.update(kernels)
                restore_selection()


def _call_shape_function(function: Callable[..., Any], /, *shapes: Any, **attributes: Any) -> Any:
    return function(*shapes, **select_arguments(function, attributes))


def _to_name_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else [name or "" for name in names]
