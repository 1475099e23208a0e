"""Defining ops for the fused groups that a model stores as functions."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx

from ortlab import registry
from ortlab.binding import get_original_exception
from ortlab.binding.devices import CPU
from ortlab.compiler import FUSED_DOMAIN
from ortlab.console import emit_warning
from ortlab.engine import binder, option_overrides
from ortlab.engine.providers import get_provider_names
from ortlab.errors import OrtlabError
from ortlab.graph import LoadedModel, walk_nodes
from ortlab.kernels.numpy_kernel import empty_body
from ortlab.registry.library import load_template_class

_UNFUSED_DOMAIN = "ortlab.unfused"  # Has no ops, so its functions run as written.
_BUFFER_REUSE_ERROR = "Shape mismatch attempting to re-use buffer"

RunFunction = Callable[..., list[Any]]  # Takes the arguments of `InferenceSession.run`.


def define_fused_ops(source: LoadedModel, providers: Any = None) -> LoadedModel:
    """Define an op for each group that the model calls. An unsupported group stays a function."""
    proto = source.proto
    functions = [function for function in proto.functions if function.domain == FUSED_DOMAIN]
    if not functions:
        return source
    from ortlab.compiler.frontend.onnx import fused_function

    called_names = get_group_names(proto)
    # A CPU kernel would force tensors to be copied from the device.
    if any(name != CPU.execution_provider for name in get_provider_names(providers)):
        return _disable_fused_ops(source, called_names)
    version, errors = binder.get_opset_imports(proto).get(FUSED_DOMAIN), {}
    for function in (function for function in functions if function.name in called_names):
        try:
            if version not in fused_function.VERSIONS:
                raise OrtlabError(f"its format, {version}, is not one that this ortlab reads")
            define_fused_op(function.SerializeToString())
        except OrtlabError as error:
            errors[function.name] = error
    if not errors:
        return source
    name, reason = next(iter(errors.items()))
    suffix = f", like {len(errors) - 1} more" * (len(errors) > 1)
    emit_warning(f"The fused group {name!r:.80} runs unfused{suffix}: {reason}.", stacklevel=2)
    return _disable_fused_ops(source, set(errors))


def get_group_names(proto: onnx.ModelProto) -> set[str]:
    """The op types of the nodes that call a fused group."""
    return {node.op_type for node in walk_nodes(proto) if node.domain == FUSED_DOMAIN}


def add_unfused_retry(
    run: RunFunction, source: LoadedModel, load_model: Callable[..., RunFunction]
) -> RunFunction:
    """Wrap `run`, so that a run which fails in ONNX Runtime's buffer reuse is repeated unfused.

    ONNX Runtime plans that reuse from the model's annotations. Fusion changes the plan, so wrong
    annotations that were harmless before may now pair tensors of different sizes.
    """

    @functools.cache
    def load_unfused() -> RunFunction:
        unfused = _disable_fused_ops(source, get_group_names(source.proto))
        return load_model(unfused, enable_mem_reuse=False, **option_overrides.NO_OUTPUT_FILES)

    def run_with_retry(*arguments: Any) -> list[Any]:
        try:
            return run(*arguments)
        except Exception as error:
            if _BUFFER_REUSE_ERROR not in str(error):
                raise
            get_original_exception(error)  # Discards it.
        return load_unfused()(*arguments)

    return run_with_retry


@functools.cache
def define_fused_op(serialized: bytes) -> registry.OpDefinition:
    from ortlab.compiler.frontend.onnx import fused_function, template
    from ortlab.compiler.targets import get_host_target
    from ortlab.kernels.generated import GeneratedKernel

    function = onnx.FunctionProto.FromString(serialized)
    assumed_ranks = shape_sources = targets = tuple[int, ...]()
    options: dict[str, Any] = {}
    if template.is_template(function):
        generated, signature = template.parse_template_function(
            function, load_template_class, has_bfloat16=get_host_target().has_bfloat16_products
        )
        source, targets = generated.source, generated.get_broadcast_targets(signature)
        options = {"over": generated.over, "tile": generated.tile or None}
    else:
        computation = fused_function.parse_fused_function(function)
        source, signature = computation.generate_source(), computation.signature
        assumed_ranks, shape_sources = computation.assumed_ranks, computation.shape_sources
    if existing := registry.find_definition(FUSED_DOMAIN, function.name):
        return existing
    fallback = fused_function.build_fallback_model(function, signature).SerializeToString()
    kernel = GeneratedKernel(source, signature, **options)
    kernel.precompile(None)
    op = registry.define_op(empty_body, signature, FUSED_DOMAIN, function.name, 1)
    op.binding.descriptor.set_fallback(fallback, assumed_ranks, shape_sources, targets)
    op.binding.add_kernel(kernel)
    return op


def _disable_fused_ops(source: LoadedModel, names: set[str]) -> LoadedModel:
    """Move these functions to a domain in which no op from another model can override them."""
    proto = binder.copy_proto(source.proto)
    for function in proto.functions:
        if function.domain == FUSED_DOMAIN and function.name in names:
            function.domain = _UNFUSED_DOMAIN
    for node in walk_nodes(proto):
        if node.domain == FUSED_DOMAIN and node.op_type in names:
            node.domain = _UNFUSED_DOMAIN
    proto.opset_import.add(domain=_UNFUSED_DOMAIN, version=1)
    return replace(source, proto=proto)
