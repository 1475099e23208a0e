"""An `InferenceSession` with ops bound to it and errors translated."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import ModelProto, ValueInfoProto
from onnxruntime import InferenceSession, RunOptions, SessionOptions

from ortlab import registry
from ortlab.binding import Domain, SessionOverrides, cuda, get_original_exception
from ortlab.binding.devices import CPU, CUDA, Device, get_device
from ortlab.compiler import FUSED_DOMAIN
from ortlab.engine import binder, fused_ops, generated_ops, missing_ops
from ortlab.engine.external_initializers import (
    has_external_data,
    is_external_data_error,
    serialize_with_original_locations,
)
from ortlab.engine.feeds import convert_byte_order, explain_feeds
from ortlab.engine.option_overrides import override_options
from ortlab.engine.ort_values import DeviceResidentRun, OutputNames, get_run_function
from ortlab.engine.providers import prepare_cuda, resolve_provider_names, validate_cuda_session
from ortlab.errors import KernelError, ModelError
from ortlab.graph import LoadedModel, get_output_names, weights
from ortlab.graph.session_serialization import DATA_DIRECTORY_OPTION, serialize_for_session
from ortlab.graph.validation import find_validation_issues

Feeds = Mapping[str, Any]
BOUND_FEEDS: Feeds = {}  # A sentinel for inputs that Python cannot inspect.


class LoadedSession:
    def __init__(
        self,
        source: LoadedModel,
        options: SessionOptions | None = None,
        providers: Any = None,
        outputs: Sequence[str] = (),
        overrides: SessionOverrides | None = None,
        config: Mapping[str, str] | None = None,
        domains: Sequence[Domain] = (),
        **settings: Any,
    ) -> None:
        """`outputs` are intermediate tensors to expose; `settings` are options attributes."""
        provider_names = resolve_provider_names(options, providers)
        original_source, source = source, fused_ops.define_fused_ops(source, provider_names)
        generated_ops.define_generated_ops(source.proto)
        self.keys = binder.collect_op_keys(source.proto)
        self.bindings = binder.get_current_bindings(self.keys)
        self._overrides = overrides or SessionOverrides()
        self.devices = {CPU, *map(get_device, provider_names)}
        self._op_devices = self._get_op_devices()
        is_shared = options is not None
        bound = binder.bind_ops(source.proto, self.bindings, self._op_devices, shared=is_shared)
        if CUDA in self.devices:
            prepare_cuda()
        proto = bound.proto
        declared = get_output_names(proto.graph)
        if extra_outputs := [name for name in dict.fromkeys(outputs) if name not in declared]:
            proto = binder.copy_proto(proto) if proto is source.proto else proto
            proto.graph.output.extend(ValueInfoProto(name=name) for name in extra_outputs)
            weights.densify_initializers(replace(source, proto=proto), extra_outputs)
        overrides = replace(self._overrides, string_lists=bound.string_lists)
        bound_source = replace(source, proto=proto)

        def create_session(serialize: Callable[[LoadedModel], Any]) -> InferenceSession:
            with (
                serialize(bound_source) as (content, directory),
                override_options(options, settings, _add_directory(config, directory)) as current,
                overrides.activate(),
            ):
                for domain in (*bound.domains, *domains):
                    domain.add_to(current)
                try:
                    return InferenceSession(content, current, providers, enable_fallback=False)
                except Exception as error:
                    original = get_original_exception(error)
                    raise original or _make_load_error(source.proto, current, error) from None

        try:
            self.inference = create_session(serialize_for_session)
        except ModelError as error:
            if options is None or not has_external_data(source):
                raise
            try:  # The options may provide the tensors.
                self.inference = create_session(serialize_with_original_locations)
            except ModelError as retry_error:
                # The first error describes missing weights better.
                raise (
                    error if is_external_data_error(source, retry_error) else retry_error
                ) from None
        if CUDA in self.devices:
            validate_cuda_session(self.inference)
        self.outputs = frozenset(get_output_names(proto.graph))
        self.call: fused_ops.RunFunction = get_run_function(self.inference)
        if any(binding.definition.domain == FUSED_DOMAIN for binding in self.bindings.values()):
            # A reference to `self` would form a cycle, and delay freeing the session's weights.
            arguments = options, providers, outputs, self._overrides, config, domains

            def load_model(model: LoadedModel, **changed_settings: Any) -> fused_ops.RunFunction:
                return LoadedSession(model, *arguments, **settings | changed_settings).call

            self.call = fused_ops.add_unfused_retry(self.call, original_source, load_model)

    def is_current(self) -> bool:
        has_same_bindings = binder.get_current_bindings(self.keys) == self.bindings
        return has_same_bindings and self._op_devices == self._get_op_devices()

    def _get_op_devices(self) -> dict[registry.SignatureBinding, tuple[Device, ...]]:
        pinned = self._overrides.kernels
        return {
            binding: binding.get_devices(self.devices, pinned.get(binding.definition))
            for binding in self.bindings.values()
        }

    def run(self, names: OutputNames, feeds: Feeds, options: RunOptions | None = None) -> list[Any]:
        registry.refresh_captures(self.bindings.values())
        feeds = convert_byte_order(feeds)
        try:
            return self.call(names, feeds, options)
        except Exception as error:
            failure = error
        # Outside the handler, so that the original error is not chained.
        raise self.translate_error(failure, feeds)

    def make_timed_call(self, feeds: Feeds) -> Callable[[], object]:
        """Run once, and return a call to time. On the GPU, it excludes host-device copies."""
        feeds = convert_byte_order(feeds)
        self.run(None, feeds)
        if CUDA in self.devices:
            return DeviceResidentRun(self.inference, feeds)
        return partial(self.call, None, feeds, None)

    def translate_error(self, error: Exception, feeds: Feeds) -> BaseException:
        failure = get_original_exception(error)
        if not failure and CUDA in self.devices and (context_loss := cuda.detect_context_loss()):
            return KernelError(
                f"The run failed: {context_loss}. CUDA reports faults asynchronously, so any "
                "node may be the cause; `compute-sanitizer python ...` finds its line."
            )
        if failure:
            return failure
        explanation = None if feeds is BOUND_FEEDS else explain_feeds(self.inference, feeds)
        return ModelError(explanation or _strip_prefix(error))


def _add_directory(config: Mapping[str, str] | None, directory: object) -> dict[str, str]:
    return {**(config or {}), **({DATA_DIRECTORY_OPTION: str(directory)} if directory else {})}


def _strip_prefix(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()


def _make_load_error(proto: ModelProto, options: SessionOptions, error: Exception) -> ModelError:
    message = f"ONNX Runtime cannot load the model: {_strip_prefix(error)}"
    issues = [issue.message for issue in find_validation_issues(proto) if issue.kind != "opset"]
    if issues:
        return ModelError("\n".join([*issues[:10], message]))
    missing = missing_ops.find_missing(proto, options)
    return ModelError(f"{missing}\n\n{message}" if missing else message)
