"""Validating the requested execution providers, and initializing the CUDA provider."""

import contextlib
import io
from functools import cache
from typing import Any

import onnx
import onnxruntime

from ortlab.binding import cuda
from ortlab.binding.devices import CUDA
from ortlab.binding.distributions import describe_overwritten_distribution
from ortlab.console import emit_warning
from ortlab.engine.option_overrides import NO_OUTPUT_FILES, override_options
from ortlab.errors import ModelError


def get_provider_names(providers: Any) -> list[str]:
    """Each provider is a name, or a pair of a name and options."""
    return [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]


def attach_provider_options(providers: Any, provider_options: Any) -> Any:
    """Return `providers` as pairs of a name and its entry in `provider_options`, if any."""
    if not providers or not provider_options or isinstance(providers, str):
        return providers
    if not isinstance(provider_options, list | tuple) or len(provider_options) != len(providers):
        raise ModelError("`provider_options` must be a list with a dict for each of `providers`")
    if not all(isinstance(provider, str) for provider in providers):
        raise ModelError("`providers` must have only names if `provider_options` is given")
    return list(zip(providers, provider_options, strict=True))


def resolve_provider_names(options: onnxruntime.SessionOptions | None, providers: Any) -> list[str]:
    """Return the providers that a session will have. `providers` overrides those in `options`."""
    if providers or options is None or not options.has_providers():
        return get_provider_names(providers)
    # The options cannot list their providers, but a session can.
    header = '<ir_version: 8, opset_import: ["": 17]> probe (float[1] x) => (float[1] y)'
    model = onnx.parser.parse_model(header + "{ y = Neg(x) }").SerializeToString()
    with override_options(options, NO_OUTPUT_FILES, {}) as probe_options:
        return onnxruntime.InferenceSession(model, probe_options).get_providers()


def filter_usable_providers(providers: Any) -> Any:
    """Remove an unavailable CUDA provider with a warning, or raise if no other is listed."""
    if isinstance(providers, str):
        raise ModelError(f"`providers` must be a list of providers, as in {list(CUDA.providers)}")
    for name in get_provider_names(providers):
        if name != cuda.PROVIDER and (cause := describe_overwritten_distribution(name)):
            emit_warning(f"Cannot use {name}: {cause}.", stacklevel=4)
    reason = cuda.PROVIDER in get_provider_names(providers) and CUDA.get_unavailable_reason()
    if not reason:
        return providers
    remaining = [entry for entry in providers if get_provider_names([entry]) != [cuda.PROVIDER]]
    if not remaining:
        prepare_cuda()  # Raises, with the reason.
    emit_warning(f"Going on without {cuda.PROVIDER}: {reason}.", stacklevel=4)
    return remaining


def prepare_cuda() -> None:
    if reason := cuda.get_unavailable_reason():
        raise ModelError(f"Cannot use {cuda.PROVIDER}: {reason}.")
    _load_cuda_libraries()


@cache
def _load_cuda_libraries() -> None:
    """The libraries that pip installs are not on the loader's search path."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints each missing library.
        onnxruntime.preload_dlls()


def validate_cuda_session(session: onnxruntime.InferenceSession) -> None:
    """Raise if ONNX Runtime silently fell back to the CPU, or `run` would return no outputs."""
    if cuda.PROVIDER not in session.get_providers():
        raise ModelError(
            f"onnxruntime-gpu could not start {cuda.PROVIDER}, and has logged why. It usually "
            'lacks a CUDA library, which `pip install "onnxruntime-gpu[cuda,cudnn]"` brings.'
        )
    if session.get_provider_options()[cuda.PROVIDER].get("enable_cuda_graph") == "1":
        raise ModelError(
            "`enable_cuda_graph` needs IOBinding with fixed buffers, which `Session.run` does not "
            "use, and a replayed graph ignores hot swaps. "
            "Create an `InferenceSession` with the options from `ortlab.register()`."
        )
