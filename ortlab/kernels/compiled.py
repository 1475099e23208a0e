"""The base class of compiled kernels, which build each specialization on first use."""

import inspect
import logging
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortlab import binding
from ortlab.binding import ExecutionPlan, GuardPageConfig, KernelFault, Node, PendingCall
from ortlab.compiler import specialization as spec
from ortlab.compiler.calling_convention import CallingConvention
from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python.parameters import create_parameter_error
from ortlab.compiler.specialization import CallSignature, Operand, Specialization
from ortlab.compiler.targets import CompiledObject
from ortlab.errors import CompileError, SignatureError
from ortlab.kernels.base import Kernel, select_arguments
from ortlab.schema.element_types import ElementType
from ortlab.schema.signature import TensorParameter, expand_variadic

# `setup` keeps work on large data out of calls, so a call compares at most this many items.
_MAX_POLLED_ITEMS = 2048

_logger = logging.getLogger(__name__)


class Assembly(NamedTuple):
    assembly: str
    vectorised: bool


class LoadedKernel(Protocol):
    """Machine code that stays loaded for the lifetime of this object."""

    address: int
    keeps_heap: bool

    @property
    def code(self) -> CompiledObject | Assembly: ...

    def explain_fault(self, fault: KernelFault) -> str: ...


class _Build(NamedTuple):
    loaded_kernel: LoadedKernel
    guard_pages: GuardPageConfig


class CompiledKernel(Kernel):
    accesses_full_tensors = False
    has_bounds_checks = False  # If False, each new shape runs once with guard pages.

    def __init__(
        self, name: str, convention: CallingConvention, setup: Callable[..., Any] | None
    ) -> None:
        self.name, self.convention, self.setup = name, convention, setup
        self.has_built = False
        self._builds: dict[Specialization, _Build] = {}
        self._latest_build: _Build | None = None
        self._lock = threading.RLock()
        self._captures: list[Captures] = []
        if setup:
            self._check_setup(setup)
            self._captures = [Captures(setup, contents=True, max_polled_items=_MAX_POLLED_ITEMS)]

    @abstractmethod
    def _compile_specialization(self, specialization: Specialization) -> LoadedKernel: ...

    @abstractmethod
    def _specialize(self, call_signature: CallSignature, state: Any) -> Specialization: ...

    @property
    def assembly(self) -> str:
        """The assembly of the most recently used build."""
        return self._get_latest_loaded_kernel().code.assembly

    @property
    def vectorised(self) -> bool:
        """Whether the most recently used build has a vectorized loop."""
        return self._get_latest_loaded_kernel().code.vectorised

    def _get_latest_loaded_kernel(self) -> LoadedKernel:
        if self._latest_build is None:
            self.precompile(None)
        if self._latest_build is None:
            raise CompileError(f"kernel `{self.name}` is built when it first runs")
        return self._latest_build.loaded_kernel

    @property
    def specializations(self) -> list[Specialization]:
        """The specializations built in this process."""
        return list(self._builds)

    def get_specialization(self, call_signature: CallSignature) -> Specialization:
        """Valid only for a kernel without `setup`."""
        return self._specialize(call_signature, None)

    def supports_types(self, call_signature: CallSignature) -> bool:
        """Whether this kernel's language supports the element types of `call_signature`."""
        return not call_signature.has_strings

    def precompile(self, call_signature: CallSignature | None) -> None:
        """Build eagerly, so that compile errors are raised where the kernel is defined."""
        if call_signature and self.supports_types(call_signature):
            self._get_or_compile(self._specialize(call_signature, None))
            return
        errors: dict[Specialization, CompileError] = {}
        for candidate in spec.guess_call_signatures(self.convention.signature):
            specialization = self._specialize(candidate, None)
            try:
                if specialization not in errors:
                    self._get_or_compile(specialization)
                    return
            except CompileError as error:
                errors[specialization] = error
        raise next(iter(errors.values()))

    def _get_or_compile(self, specialization: Specialization) -> _Build:
        with self._lock:
            if specialization not in self._builds:
                _logger.info("building %r for %s", self, specialization)
                loaded_kernel = self._compile_specialization(specialization)
                guard_pages = GuardPageConfig(once_per_shape=True)
                self._builds[specialization] = _Build(loaded_kernel, guard_pages)
            self._latest_build, self.has_built = self._builds[specialization], True
            return self._latest_build

    def invalidate_if_stale(self, *, thorough: bool) -> bool:
        if not thorough and not any(map(Captures.is_rebound, self._captures)):
            return False
        with self._lock:
            previous, self._captures = self._captures, list(map(Captures.recapture, self._captures))
            if all(map(Captures.is_equivalent_to, previous, self._captures)):
                return False
            self._builds, self._latest_build = {}, None
            self.generation += 1
            return True

    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        call_signature = get_call_signature(node, call)
        state, is_reusable, teardown = self._run_setup(node, call)
        specialization = self._specialize(call_signature, state)
        build = self._get_or_compile(specialization)
        plan = ExecutionPlan(
            self.name,
            build.loaded_kernel.address,
            slicing=self.convention.get_loop_mode(accesses_full_tensors=self.accesses_full_tensors),
            attributes=[
                spec.to_attribute_array(item, node.attributes[item.name], specialization.float_type)
                for item in self.convention.signature.attributes
            ],
            state=spec.flatten_state(state),
            ranks=[operand.rank for operand in specialization.inputs],
            keeps_heap=build.loaded_kernel.keeps_heap,
            explain=build.loaded_kernel.explain_fault,
        )
        plan.owned.append(build)
        plan.set_guard_pages(None if self.has_bounds_checks else build.guard_pages)
        plan.is_reusable = is_reusable
        if teardown:
            plan.on_release.callback(self._run_teardown, teardown)
        return plan

    def _specialize_operands(
        self, call_signature: CallSignature, needs_rank: Callable[[TensorParameter], bool]
    ) -> Specialization:
        if call_signature.has_strings:
            raise SignatureError("string tensors are for the NumPy body only")

        def make_operand(port: TensorParameter, element: ElementType | None, rank: int) -> Operand:
            if element is None:
                return Operand(port, None, None)
            return Operand(port, element.compute_type, rank if needs_rank(port) else None)

        signature, call = self.convention.signature, call_signature
        inputs = expand_variadic(signature.inputs, len(call.input_types))
        outputs = expand_variadic(signature.outputs, len(call.output_types))
        return Specialization(
            tuple(map(make_operand, inputs, call.input_types, call.input_ranks)),
            tuple(map(make_operand, outputs, call.output_types, call.output_ranks)),
        )

    def _check_setup(self, setup: Callable[..., Any]) -> None:
        signature = self.convention.signature
        names = [item.name for item in signature.inputs] + [a.name for a in signature.attributes]
        for name, parameter in inspect.signature(setup).parameters.items():
            if name not in names and parameter.default is parameter.empty:
                allowed = ", ".join(names)
                message = f"`setup` takes `{name}`, but can take only: {allowed}"
                raise create_parameter_error(setup, name, message)

    def get_setup_inputs(self) -> list[TensorParameter]:
        """Return the inputs that the `setup` function takes."""
        inputs = {port.name: port for port in self.convention.signature.inputs}
        return list(select_arguments(self.setup, inputs).values()) if self.setup else []

    def _run_setup(self, node: Node, call: PendingCall) -> tuple[Any, bool, Any]:
        """Return the state, whether it is reusable, and the generator if `setup` yields."""
        if not self.setup:
            return None, True, None
        arguments, is_reusable = select_arguments(self.setup, node.attributes), True
        for port in self.get_setup_inputs():
            indices = [index for index, node_port in enumerate(node.inputs) if node_port == port]
            arrays = [_to_compute_type(call.copy_input(index)) for index in indices]
            arguments[port.name] = arrays if port.variadic else arrays[0]
            is_reusable &= all(node.is_constant_input[index] for index in indices)
        result = self.setup(**arguments)
        teardown = result if inspect.isgenerator(result) else None
        state = next(teardown) if teardown else result
        # Its own side effects, such as a call counter, do not make its result stale.
        self._captures[-1] = self._captures[-1].recapture()
        return state, is_reusable, teardown

    def _run_teardown(self, teardown: Iterator[Any]) -> None:
        """Finish a `setup` that yields. Its own side effects do not make other states stale."""
        was_current = self._captures[-1].is_equivalent_to(self._captures[-1].recapture())
        next(teardown, None)
        if was_current:
            self._captures[-1] = self._captures[-1].recapture()


def _to_compute_type(array: Any) -> Any:
    is_half = array is not None and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if is_half else array


def get_call_signature(node: Node, call: PendingCall) -> CallSignature:
    attributes, shape_function = node.attributes, node.descriptor.shape_function
    output_ranks = [len(port.dims) + call.loop_rank * port.type.loops for port in node.outputs]
    if shape_function and any(port.has_unknown_rank for port in node.outputs):
        signature = node.descriptor.binding.signature
        shapes = binding.compute_output_shapes(shape_function, signature, call.shapes, attributes)
        output_ranks = [len(shape or ()) for shape in shapes]
    input_ranks = [len(shape or ()) for shape in call.shapes]
    return CallSignature(node.input_types, node.output_types, input_ranks, output_ranks, attributes)
