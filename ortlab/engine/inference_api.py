"""The methods of `InferenceSession` other than `run`, on a model that may be reloaded."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from onnxruntime import InferenceSession, IOBinding, OrtValue, RunOptions, SessionOptions

from ortlab import registry
from ortlab.binding import get_original_exception
from ortlab.console import emit_warning
from ortlab.engine import ort_values
from ortlab.engine.feeds import convert_byte_order
from ortlab.engine.loaded_session import BOUND_FEEDS, Feeds, LoadedSession
from ortlab.engine.ort_values import OutputNames
from ortlab.engine.providers import attach_provider_options, filter_usable_providers
from ortlab.engine.runner import Runner
from ortlab.errors import ModelError
from ortlab.registry import change_events


class SessionBinding(IOBinding):
    """An `IOBinding` that records its session, and takes the same arrays as `Session.run`."""

    def __init__(self, owner: Runner, session: LoadedSession) -> None:
        super().__init__(session.inference)
        self.owner, self.loaded_session = owner, session
        self._converted_inputs: dict[str, OrtValue] = {}  # They own the memory that is bound.

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        value = ort_values.convert_feeds(convert_byte_order({name: arr_on_cpu}))[name]
        if isinstance(value, OrtValue):
            self._converted_inputs[name] = value
            self.bind_ortvalue_input(name, value)
        else:
            super().bind_cpu_input(name, value)

    def copy_outputs_to_cpu(self) -> list[Any]:
        if ort_values.has_native_outputs(self.loaded_session.inference, None):
            return list(super().copy_outputs_to_cpu())
        return list(map(ort_values.convert_result, self.get_outputs()))


class InferenceRunner(Runner):
    """A `Runner` with every public method of `InferenceSession`."""

    # Destroying a session joins its threads while holding the GIL, which a callback needs.
    _async_sessions: frozenset[LoadedSession] = frozenset()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def io_binding(self) -> IOBinding:
        """Create an `IOBinding`. It is valid until the model is reloaded."""
        return SessionBinding(self, self._select_session(None))

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run the model, like `InferenceSession.run_with_iobinding`."""
        if not isinstance(iobinding, SessionBinding) or iobinding.owner is not self:
            raise ModelError("`iobinding` must come from this session's `io_binding()`")
        session = self._select_session(None)
        if iobinding.loaded_session is not session:
            raise ModelError(
                "The model was reloaded after `iobinding` was created, because an op's signature "
                "or the providers changed. Call `io_binding()` again, and bind the same values."
            )
        self._invoke(
            session, BOUND_FEEDS, session.inference.run_with_iobinding, iobinding, run_options
        )

    def run_with_ort_values(
        self,
        output_names: OutputNames,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Run the model, like `InferenceSession.run_with_ort_values`."""
        session, feeds = self._select_session(output_names), input_dict_ort_values
        run = session.inference.run_with_ort_values
        return list(self._invoke(session, feeds, run, output_names, feeds, run_options))

    def run_with_ortvaluevector(self, *arguments: Any, **keywords: Any) -> None:
        """Run the model, like `InferenceSession.run_with_ortvaluevector`."""
        session = self._select_session(None)
        run = functools.partial(session.inference.run_with_ortvaluevector, **keywords)
        self._invoke(session, BOUND_FEEDS, run, *arguments)

    def run_async(
        self,
        output_names: OutputNames,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Start a run, like `InferenceSession.run_async`."""
        session, feeds = self._select_session(output_names), convert_byte_order(input_feed)
        if not ort_values.has_native_outputs(session.inference, output_names):
            raise ModelError(
                "`run_async` cannot return an element type that NumPy lacks, such as bfloat16. "
                "Omit that output from `output_names`, or call `run` in a thread."
            )
        with self._lock:
            self._async_sessions |= {session}

        def deliver_results(results: list[Any], _: object, message: str) -> None:
            if message:
                message = str(get_original_exception(RuntimeError(message)) or "") or message
            callback(results, user_data, message)

        def start_run(run: Callable[..., None]) -> None:
            values = ort_values.convert_feeds(feeds)
            # `values` is the user data, so that its buffers outlive the run.
            run(output_names, values, deliver_results, values, run_options)

        self._invoke(session, feeds, start_run, session.inference.run_async)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Reload the model with other providers. If that fails, the session is unchanged."""
        providers = filter_usable_providers(attach_provider_options(providers, provider_options))
        with self._lock:
            self._session = LoadedSession(self.source, self._options, providers)
            self._providers, self._exposing_session, self._optimized = providers, None, None
            vars(self).pop("device", None)

    def get_session_options(self) -> SessionOptions:
        """Return `sess_options`, without the entries that ortlab sets during a load."""
        return self._options or SessionOptions()

    def enable_fallback(self) -> None:
        """Warn: ONNX Runtime's fallback would reload the model without ortlab's settings."""
        message = "`enable_fallback` has no effect: catch the error, and call `set_providers`."
        emit_warning(message, stacklevel=2)

    def _select_session(self, output_names: OutputNames) -> LoadedSession:
        is_current = self._revision == change_events.revision  # Read before `_session`.
        session = (is_current and self._session) or self._get_session()
        if output_names and not session.outputs.issuperset(output_names):
            return self._get_exposing_session(output_names)
        return session

    def _invoke(
        self, session: LoadedSession, feeds: Feeds, run: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call `run` with current kernels. `feeds` are used to explain an error."""
        registry.refresh_captures(session.bindings.values())
        try:
            return run(*arguments)
        except Exception as error:
            failure = error
        raise session.translate_error(failure, feeds)


def _create_delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(InferenceSession, name))
    def call_method(self: InferenceRunner, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._get_session().inference, name)(*arguments, **keywords)

    call_method.__doc__ = call_method.__doc__ or f"Call `InferenceSession.{name}`."
    return call_method


# Not `__getattr__`, which would slow every attribute lookup in `run`.
for _name, _ in inspect.getmembers(InferenceSession, inspect.isfunction):
    if not _name.startswith("_") and not hasattr(InferenceRunner, _name):
        setattr(InferenceRunner, _name, _create_delegate(_name))
