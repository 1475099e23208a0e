"""Selects the kernels of an op that go into a library, and the specializations of each."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ortlab import registry
from ortlab.binding.devices import CUDA, DEVICES, Device
from ortlab.binding.plans import UNLIMITED
from ortlab.compiler.block_options import TileSizes
from ortlab.compiler.specialization import CallSignature
from ortlab.engine.session_options import collides_with_builtin
from ortlab.engine.torch_allowlist import GENERATED_DOMAIN
from ortlab.errors import CompileError, ExportError, OrtlabError, SignatureError
from ortlab.export import export_requests
from ortlab.export.export_requests import ExportRequest, NodeSignature
from ortlab.export.export_target import ExportTarget
from ortlab.export.host_functions import (
    create_setup_builder,
    create_shape_builder,
    enumerate_output_ranks,
)
from ortlab.export.objects import ObjectBuilder, create_builder
from ortlab.export.variants import Build, KernelBuilders, Variant
from ortlab.kernels.base import Kernel
from ortlab.kernels.compiled import CompiledKernel
from ortlab.registry import KernelChoice, OpDefinition
from ortlab.schema.element_types import STRING

logger = logging.getLogger(__name__)

MAX_GUESSES = 32  # Specializations of a kernel that no model or call has requested.
MAX_NODE_SIGNATURES = 1024  # Searched for those guesses; many share one specialization.

_Example = tuple[Variant, CallSignature]  # A variant, and a call that selects it.
CompileReference = Callable[[OpDefinition, Mapping[str, Any]], CompiledKernel]


@dataclass(frozen=True)
class ExportedKernel:
    builders: KernelBuilders
    element_counts: range
    builds: list[Build]
    tile: TileSizes = ()

    @property
    def builder(self) -> ObjectBuilder:
        return self.builders.kernel_builder


@dataclass(frozen=True)
class ExportedOp:
    definition: OpDefinition
    # For each device: the kernels tuned for some sizes, then at most one for any size.
    kernels: dict[Device, list[ExportedKernel]]

    @property
    def default_kernels(self) -> list[ExportedKernel]:
        """Each device's kernel for inputs of any size."""
        return [kernels[-1] for kernels in self.kernels.values() if kernels]


def build_op(
    request: ExportRequest, target: ExportTarget, compile_reference: CompileReference
) -> ExportedOp:
    definition = request.definition
    binding = definition.binding
    registry.refresh_captures([binding], thorough=True)
    try:
        if definition.domain == GENERATED_DOMAIN:
            raise ExportError(
                "it calls PyTorch. Replace that operator by an op: the report of "
                "ortlab.torch.export_model has a cell to start from."
            )
        if not binding.get_current_kernels():
            raise ExportError("it has no kernel. Give it a body, or add one with `.kernel`.")
        if collides_with_builtin(definition):
            raise ExportError(
                f"ONNX Runtime's optimizer would treat it as the built-in {definition.name}, in "
                "any domain. Use another name."
            )
        shape_builder = create_shape_builder(definition)
        built: dict[Kernel, ExportedKernel] = {}
        for kernel in binding.get_active_kernels():
            _reject_failed_check(definition, kernel)
            if compiled := _get_compiled_kernel(request, kernel, compile_reference):
                setup_builder, name = create_setup_builder(compiled), compiled.name
                builders = KernelBuilders(
                    create_builder(compiled, target), setup_builder, shape_builder
                )
                builds = _compile_builds(builders, request, target)
                built[kernel] = ExportedKernel(builders, range(UNLIMITED), builds)
                logger.info("Built %s, kernel %s: %d builds", definition, name, len(builds))
    except (ExportError, CompileError, SignatureError) as error:
        raise ExportError(f"Cannot export {definition}: {error}") from None
    # Tuned batch counts are dropped, since they do not carry over to the deployment machine.
    defaults = [KernelChoice(range(UNLIMITED), kernel) for kernel in binding.get_current_kernels()]
    kernels: dict[Device, list[ExportedKernel]] = {device: [] for device in DEVICES}
    for choice in filter(lambda choice: choice.kernel in built, [*binding.tuning, *defaults]):
        exported = replace(
            built[choice.kernel], element_counts=choice.element_counts, tile=choice.tile
        )
        kernels[choice.kernel.device].append(exported)
    return ExportedOp(definition, kernels)


def _reject_failed_check(definition: OpDefinition, kernel: Kernel) -> None:
    check = definition.status.checks.get(kernel.name)
    if check and check.fault and check.applies_to(kernel):
        raise ExportError(
            f"kernel `{kernel.name}` failed its last check:\n{check.fault}\nCorrect it and run "
            f"{definition.name}.check again, or select another kernel with {definition.name}.use."
        )


def _get_compiled_kernel(
    request: ExportRequest, kernel: Kernel, compile_reference: CompileReference
) -> CompiledKernel | None:
    """Compile `kernel` if it is NumPy code. Return None if it is only a CUDA kernel's reference."""
    definition = request.definition
    if isinstance(kernel, CompiledKernel):
        return kernel
    for port in definition.signature.inputs + definition.signature.outputs:
        if set(port.type.elements) == {STRING} and not port.type.optional:
            raise ExportError(
                f"`{port.name}` holds strings, which only the NumPy body can take.\n"
                "A library has no Python. Pass the text as UTF-8 bytes, in a UInt8 tensor."
            )
    example = request.nodes[0] if request.nodes else definition.binding.call_signature
    items = example.attributes.items() if example else ()
    attributes = {name: value for name, value in items if value is not None}
    try:
        return compile_reference(definition, attributes)
    except OrtlabError as error:
        if CUDA in definition.binding.current_kernels and not definition.binding.tuning:
            return None
        other_names = [name for name, other in definition.kernels.items() if other is not kernel]
        hint = (
            f'Choose a compiled kernel, as with {definition.name}.use("{other_names[-1]}").'
            if other_names
            else f"Write a kernel with @{definition.name}.kernel, or in C."
        )
        raise ExportError(
            f"its current kernel is the NumPy body, which cannot be compiled.\n{error}\n{hint}"
        ) from None


def _compile_builds(
    builders: KernelBuilders, request: ExportRequest, target: ExportTarget
) -> list[Build]:
    kernel, definition = builders.kernel_builder.kernel, request.definition
    builds: dict[Variant, Build] = {}
    errors: dict[Variant, CompileError] = {}

    def try_build(variant: Variant, call: CallSignature | None, is_example: bool = True) -> None:
        if variant in builds or variant in errors:
            return
        try:
            build = builders.compile_build(variant, call, target)
            builds[variant] = build if is_example else replace(build, example=None)
        except CompileError as error:
            logger.debug("Skipped %s of kernel %s: %s", variant.kernel, kernel.name, error)
            errors[variant] = error

    for node in request.nodes:
        variants = dict(_enumerate_variants(builders, definition, node, vary_flags=False))
        for variant, call in variants.items():
            try_build(variant, call)
        if variants and builds.keys().isdisjoint(variants):
            raise errors[next(iter(variants))]
    if request.is_general:
        for variant, call in _guess_variants(builders, definition):
            try_build(variant, call)
    keys = {build.key for build in builds.values()}
    last_call = definition.binding.call_signature
    if last_call and kernel.supports_types(last_call):
        variant = builders.get_variant(last_call)
        if request.is_general or builders.get_build_key(variant) in keys:
            try_build(variant, last_call, is_example=False)
    # A kernel's specialization does not determine those of the host functions.
    for specialization in [] if builders.host_builders else kernel.specializations:
        if request.is_general or builders.get_build_key(Variant(specialization)) in keys:
            try_build(Variant(specialization), None)
    if not builds:
        raise next(iter(errors.values()), ExportError("no type fits its signature."))
    key_order = list(dict.fromkeys(build.key for build in builds.values()))
    return sorted(builds.values(), key=lambda build: key_order.index(build.key))


def _enumerate_variants(
    builders: KernelBuilders, definition: OpDefinition, node: NodeSignature, *, vary_flags: bool
) -> Iterator[_Example]:
    if STRING in (*node.input_types, *node.output_types):
        raise ExportError(
            "string tensors are for the NumPy body only. Turn them into numbers before the model."
        )
    kernel = builders.kernel_builder.kernel
    calls = export_requests.enumerate_call_signatures(kernel.convention.signature, node)
    for call in filter(kernel.supports_types, calls):
        for ranked_call in enumerate_output_ranks(definition, call, vary_flags=vary_flags):
            yield builders.get_variant(ranked_call), ranked_call


def _guess_variants(builders: KernelBuilders, definition: OpDefinition) -> Iterator[_Example]:
    guesses: dict[Variant, CallSignature] = {}
    kernel = builders.kernel_builder.kernel
    nodes = export_requests.enumerate_node_signatures(kernel.convention.signature, kernel.device)
    for node in itertools.islice(nodes, MAX_NODE_SIGNATURES):
        if len(guesses) < MAX_GUESSES:
            for variant, call in _enumerate_variants(builders, definition, node, vary_flags=True):
                guesses.setdefault(variant, call)
    return itertools.islice(guesses.items(), MAX_GUESSES)
