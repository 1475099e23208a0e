"""The session that a profiled function receives."""

from collections.abc import Callable
from typing import Any, NoReturn

from onnxruntime import RunOptions

from ortlab.engine import Runner
from ortlab.engine.inference_api import InferenceRunner
from ortlab.engine.loaded_session import Feeds, LoadedSession
from ortlab.engine.ort_values import OutputNames
from ortlab.errors import ModelError

Workload = Feeds | Callable[[Any], object]  # Feeds, or a function that runs a session.


class RecordedRunner(InferenceRunner):
    """Runs only `session`, which `runner` loaded, and calls `on_run` after each run."""

    def __init__(self, runner: Runner, session: LoadedSession, on_run: Callable[[], None]) -> None:
        vars(self).update(vars(runner))
        self._session, self._profiled_session, self._on_run = session, session, on_run
        self._has_run = self._has_failed_run = False

    def run_workload(self, workload: Workload) -> None:
        self._has_run = False
        if callable(workload):
            workload(self)
        else:
            self.run(None, workload)
        if self._has_failed_run:  # The trace may have an event for it, or not.
            raise ModelError("Cannot profile a function that catches the error of a failed run.")
        if not self._has_run:
            raise ModelError("The profiled function must run the session that it receives.")

    def run(
        self, output_names: OutputNames, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> Any:
        run = self._select_session(output_names).run
        return self._record_run(run, output_names, input_feed, run_options)

    def run_async(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ModelError("A profiled function cannot call `run_async`; call `run`.")

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> NoReturn:
        raise ModelError("A profiled function cannot call `set_providers`; call it first.")

    def _get_session(self) -> LoadedSession:
        return self._profiled_session

    def _get_exposing_session(self, names: Any) -> NoReturn:
        self._check_names(names)
        raise ModelError(f"A profiled function can fetch only the model's outputs, not {names!r}.")

    def _invoke(
        self, session: LoadedSession, feeds: Feeds, run: Callable[..., Any], *arguments: Any
    ) -> Any:
        return self._record_run(super()._invoke, session, feeds, run, *arguments)

    def _record_run(self, run: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = run(*arguments)
        except BaseException:
            self._has_failed_run = True
            raise
        self._has_run = True
        self._on_run()
        return result
