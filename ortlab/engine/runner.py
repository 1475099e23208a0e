"""Running a model, reloading it when its ops are redefined, and exposing intermediate tensors."""

import difflib
import logging
import tempfile
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import GraphOptimizationLevel, RunOptions, SessionOptions

from ortlab import registry
from ortlab.binding import PRIVATE_SEPARATOR, SessionOverrides
from ortlab.binding.devices import CPU, Device, get_device
from ortlab.console import print_output
from ortlab.engine import binder, compiled_subgraphs, fused_ops, fusion_regressions, missing_ops
from ortlab.engine.external_initializers import apply_data_directory
from ortlab.engine.feeds import convert_byte_order
from ortlab.engine.fusion_regressions import OpCounts, count_ops
from ortlab.engine.loaded_session import Feeds, LoadedSession
from ortlab.engine.option_overrides import NO_OUTPUT_FILES, override_options
from ortlab.engine.ort_values import OutputNames
from ortlab.engine.providers import filter_usable_providers, resolve_provider_names
from ortlab.errors import ModelError
from ortlab.graph.message_formatting import format_list
from ortlab.graph.source import LoadedModel, ModelLike, read_model
from ortlab.graph.traversal import get_inputs_and_initializers, get_output_names, walk_nodes
from ortlab.graph.weight_spilling import read_model_with_spilling, spill_weights
from ortlab.registry import change_events

_WEIGHTS_OPTION = "session.optimized_model_external_initializers_file_name"
_MIN_SPILLED_FUSED_BYTES = 1 << 24

_logger = logging.getLogger(__name__)


class Runner:
    """Loads the model lazily."""

    def __init__(
        self,
        model: ModelLike | LoadedModel,
        sess_options: SessionOptions | None = None,
        providers: Any = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            type_name = type(sess_options).__name__
            raise ModelError(f"`sess_options` must be SessionOptions, not {type_name}")
        # A saved optimized model would refer to the temporary file.
        is_saved = sess_options is not None and sess_options.optimized_model_filepath
        source = read_model(model) if is_saved else read_model_with_spilling(model)
        # Fused groups pack their weights, and ONNX Runtime then needs only to map the originals.
        if not (is_saved or isinstance(model, LoadedModel)) and fused_ops.get_group_names(
            source.proto
        ):
            source = spill_weights(source.proto, _MIN_SPILLED_FUSED_BYTES) or source
        self.source = apply_data_directory(source, sess_options)
        binder.assign_node_names(self.source.proto)
        self._options, self._providers = sess_options, filter_usable_providers(providers)
        self._lock = threading.RLock()
        self._revision = -1
        self._session: LoadedSession | None = None
        self._exposing_session: LoadedSession | None = None
        self._optimized: onnx.ModelProto | None = None

    @cached_property
    def device(self) -> Device:
        """The device of the first execution provider."""
        return next(map(get_device, resolve_provider_names(self._options, self._providers)), CPU)

    def with_model(self, source: LoadedModel) -> "Runner":
        """Return a runner for another model, with the same options and providers."""
        return Runner(source, self._options, self._providers)

    def find_unimplemented(self, proto: onnx.ModelProto) -> set[tuple[str, str]]:
        """Return the ops of `proto` that nothing implements, not even this runner's libraries."""
        with override_options(self._options, NO_OUTPUT_FILES, {}) as options:
            return missing_ops.find_unimplemented(proto, options)

    def load_session(
        self,
        outputs: Sequence[str] = (),
        overrides: SessionOverrides | None = None,
        config: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> LoadedSession:
        """Return a separate session that also returns the tensors named in `outputs`."""
        self._check_names(outputs)
        arguments = self._options, self._providers, outputs, overrides, config
        return LoadedSession(self.source, *arguments, **NO_OUTPUT_FILES | settings)

    def run(
        self, output_names: OutputNames, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        """Run the model, like `InferenceSession.run`.

        Args:
            output_names: The tensors to return: any tensors of the main graph. None selects
                the model's outputs.
            input_feed: The input arrays by name.
            run_options: ONNX Runtime's options for this run.

        Returns:
            One value for each name in `output_names`.

        Raises:
            ModelError: A name is unknown, or the feeds do not match the model's inputs.
            KernelError: A kernel failed.
            CompileError: A kernel does not compile for these inputs.

        Example:
            >>> model = onnx.parser.parse_model(
            ...     '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
            ...     "{ t = Neg(x)  y = Relu(t) }"
            ... )
            >>> t, y = ortlab.Session(model).run(["t", "y"], {"x": np.float32([-1, 2])})
        """
        is_current = self._revision == change_events.revision  # Read before `_session`.
        session = (is_current and self._session) or self._get_session()
        if output_names and not session.outputs.issuperset(output_names):
            session = self._get_exposing_session(output_names)
            return session.run(output_names, input_feed, run_options)
        if session.bindings:
            registry.refresh_captures(session.bindings.values())
        input_feed = convert_byte_order(input_feed)
        try:  # Inlines `session.run`: an extra call is measurable on a tiny model.
            return session.call(output_names, input_feed, run_options)
        except Exception as error:
            failure = error
        self._check_names(output_names or ())
        raise session.translate_error(failure, input_feed)

    def _get_session(self) -> LoadedSession:
        with self._lock:
            revision = change_events.revision
            if self._session is None or not self._session.is_current():
                reason = "an op's signature or device changed" if self._session else "first use"
                _logger.info("loading the model: %s", reason)
                self._session = LoadedSession(self.source, self._options, self._providers)
                self._exposing_session = self._optimized = None
            self._revision = revision
            return self._session

    def _check_names(self, names: Sequence[str]) -> None:
        if isinstance(names, str):
            raise ModelError(f"`output_names` must be a list of output names, as in [{names!r}]")
        if not names:
            return
        graph = self.source.proto.graph
        tensor_names = {name for node in graph.node for name in node.output}
        tensor_names.update(get_inputs_and_initializers(graph))
        for name in names:
            if name not in tensor_names or not name:
                outputs = [n.output[0] for n in graph.node if n.name == name and n.output]
                matches = outputs or difflib.get_close_matches(str(name), tensor_names, n=1)
                hint = f"; did you mean {matches[0]!r}?" if matches else ""
                raise ModelError(f"the main graph has no tensor {name!r}{hint}")

    def _get_exposing_session(self, names: Sequence[str]) -> LoadedSession:
        with self._lock:
            if not (self._exposing_session and self._exposing_session.outputs.issuperset(names)):
                self._exposing_session = self.load_session(names)
                if notice := self._describe_exposure_cost(names):
                    print_output(notice)
            return self._exposing_session

    def _describe_exposure_cost(self, names: Sequence[str]) -> str | None:
        graph = self.source.proto.graph
        interface = {*get_inputs_and_initializers(graph), *get_output_names(graph)}
        if not (exposed := [name for name in names if name not in interface]):
            return None
        subject = f"Exposing {format_list(list(map(repr, exposed)), 3)}"
        effect = "so this run may be slower and round differently"
        if fusion_regressions.is_too_large(self.source):
            return f"{subject} may undo a fusion, {effect}. The model is too large to check."
        try:
            before = count_ops(self.source.proto, self.get_optimized_model())
            lost = fusion_regressions.describe_lost_fusions(before, self.count_ops(names))
        except ModelError:  # Some providers cannot save an optimized graph.
            return None
        adjacent = [node.op_type for node in graph.node if {*node.input, *node.output} & {*exposed}]
        op_types = format_list(list(dict.fromkeys(adjacent)), 4)
        return lost and f"{subject} undid a fusion at {op_types}, {effect}: ONNX Runtime {lost}."

    def count_ops(self, outputs: Sequence[str] = (), **settings: Any) -> OpCounts:
        """The model's op counts if it also returns `outputs`; `settings` are session options."""
        with tempfile.TemporaryDirectory(prefix="ortlab-") as directory:
            optimized = self.write_optimized_model(Path(directory), outputs, **settings)
        return count_ops(self.source.proto, optimized.proto)

    def get_optimized_model(self) -> onnx.ModelProto:
        """The model as ONNX Runtime runs it, without its larger weights."""
        with self._lock:
            if self._session is not None:
                self._get_session()
            if self._optimized is None:
                with tempfile.TemporaryDirectory(prefix="ortlab-") as directory:
                    try:
                        self._optimized = self.write_optimized_model(Path(directory)).proto
                    except ModelError as error:
                        if compiled_subgraphs.SAVE_ERROR not in str(error):
                            raise
                        self._optimized = self._reconstruct_partitioned_model(Path(directory))
            return self._optimized

    def _reconstruct_partitioned_model(self, directory: Path) -> onnx.ModelProto:
        """The model as the providers receive it, with one node for each compiled subgraph."""
        session = self.load_session(config=compiled_subgraphs.RECORD_ASSIGNMENT).inference
        subgraphs = compiled_subgraphs.get_compiled_subgraphs(session)
        names = session.get_providers()
        del session  # Frees its weights before the next load.
        source = fused_ops.define_fused_ops(self.source, names)
        providers = [name for name in names if name in compiled_subgraphs.KERNEL_PROVIDERS]
        # Only the basic optimizations run before partitioning.
        user_level = (self._options or SessionOptions()).graph_optimization_level
        level = min(user_level, GraphOptimizationLevel.ORT_ENABLE_BASIC, key=int)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Specified 'providers'")  # Overrides the options.
                runner = Runner(source, self._options, providers)
                proto = runner.write_optimized_model(
                    directory, graph_optimization_level=level
                ).proto
        except ModelError:  # Only the compiling provider implements some node.
            proto = binder.copy_proto(source.proto)
        compiled_subgraphs.collapse_subgraphs(proto, subgraphs)
        return proto

    def write_optimized_model(
        self, directory: Path, outputs: Sequence[str] = (), **settings: Any
    ) -> LoadedModel:
        """The model as ONNX Runtime runs it. Its larger weights may be written to `directory`."""
        path = str(directory / "optimized.onnx")
        config = {_WEIGHTS_OPTION: "weights", "session.save_model_format": "ONNX"}
        self.load_session(outputs, config=config, optimized_model_filepath=path, **settings)
        proto = onnx.load(path, load_external_data=False)
        for entry in [entry for entry in proto.opset_import if PRIVATE_SEPARATOR in entry.domain]:
            proto.opset_import.remove(entry)
        for message in (*walk_nodes(proto), *proto.opset_import):
            message.domain = registry.canonicalize_domain(message.domain)
        for node in walk_nodes(proto):
            node.op_type = node.op_type.removesuffix(PRIVATE_SEPARATOR)
        return LoadedModel(proto, directory)
