"""`Session`, `register` and `missing`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxruntime import SessionOptions

from ortlab.api.pickle_version import VersionCheck, reject_unversioned_pickle
from ortlab.binding.attributes import declare_string_lists
from ortlab.compiler import FUSED_DOMAIN
from ortlab.engine import Runner, binder, fused_ops, missing_ops, option_overrides, session_options
from ortlab.engine.generated_ops import define_generated_ops
from ortlab.engine.inference_api import InferenceRunner
from ortlab.engine.libraries import Libraries, add_library, resolve_library_paths
from ortlab.engine.providers import attach_provider_options
from ortlab.engine.torch_allowlist import GENERATED_DOMAIN
from ortlab.errors import OrtlabError
from ortlab.graph.source import ModelLike, read_model
from ortlab.graph.weight_spilling import embed_spilled_weights

if TYPE_CHECKING:
    from ortlab.profiling.profile import Profile
else:
    __getattr__ = partial(reject_unversioned_pickle, __name__)


class Session(InferenceRunner):
    """Runs a model like `onnxruntime.InferenceSession`, with all current and future ops.

    It has every public method of `InferenceSession`.

    Args:
        model: A path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`. It is not modified.
        sess_options: ONNX Runtime's session options.
        providers: The execution providers, as for `InferenceSession`.
        provider_options: A dict of options for each of `providers`.
        libraries: Paths of custom-op libraries to load. An op defined in this process takes
            precedence over a library's.

    Raises:
        ModelError: The model cannot be read or loaded. The message has a stub for each op that
            is not implemented.
        SignatureError: A node does not match the signature of its op.
        OrtlabError: A library cannot be loaded.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
        ...     "{ y = Relu(x) }"
        ... )
        >>> session = ortlab.Session(model)
        >>> (y,) = session.run(None, {"x": np.float32([-1, 2])})
    """

    def __init__(
        self,
        model: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        libraries: Libraries = (),
    ) -> None:
        self.libraries = resolve_library_paths(libraries)
        if self.libraries and sess_options is None:
            sess_options = SessionOptions()
        super().__init__(model, sess_options, attach_provider_options(providers, provider_options))
        for path in self.libraries:
            add_library(sess_options, path)
        self._get_session()

    def __reduce__(self) -> tuple[Any, ...]:
        from ortlab.api.pickling import serialize_op, serialize_options

        # Fused and generated ops are defined again from the model itself.
        definitions = (binding.definition for binding in self._get_session().bindings.values())
        ops = [
            serialize_op(op)
            for op in definitions
            if op.domain not in (FUSED_DOMAIN, GENERATED_DOMAIN)
        ]
        settings = serialize_options(self._options)
        state = ops, embed_spilled_weights(self.source), settings, self._providers, self.libraries
        return _unpickle_session, (VersionCheck(), state)

    def __repr__(self) -> str:
        graph = self.source.proto.graph
        bindings = self._session.bindings.values() if self._session else ()
        ops = sorted(str(binding.definition) for binding in bindings)
        return f"Session of {len(graph.node)} nodes" + (f", with {', '.join(ops)}" if ops else "")

    def get_inputs(self) -> list[Any]:
        """Describe the model's inputs, like `InferenceSession.get_inputs`.

        Returns:
            An `onnxruntime.NodeArg` for each input.
        """
        return self._get_session().inference.get_inputs()

    def get_outputs(self) -> list[Any]:
        """Describe the model's outputs, like `InferenceSession.get_outputs`.

        Returns:
            An `onnxruntime.NodeArg` for each output.
        """
        return self._get_session().inference.get_outputs()

    def get_providers(self) -> list[str]:
        """List the execution providers, like `InferenceSession.get_providers`.

        Returns:
            The provider names, in order of priority.
        """
        return self._get_session().inference.get_providers()

    def profile(
        self, feeds: Mapping[str, Any] | Callable[[Any], object], runs: int = 10
    ) -> "Profile":
        """Time every node, and every ParallelFor batch of ortlab's ops.

        Args:
            feeds: The input arrays by name, or a function that takes a session and runs it any
                number of times, such as a generation loop.
            runs: The number of timed runs, or calls of the function, after warm-up.

        Returns:
            A profile, which a notebook displays as a table and a timeline.

        Raises:
            ModelError: The model cannot run on `feeds`.
            KernelError: A kernel failed.

        Example:
            >>> model = onnx.parser.parse_model(
            ...     '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
            ...     "{ y = Relu(x) }"
            ... )
            >>> profile = ortlab.Session(model).profile({"x": np.float32([-1, 2])}, runs=3)
        """
        from ortlab.profiling.profile import profile_model

        return profile_model(self, feeds, runs=runs)


def _unpickle_session(_: None, state: tuple[Any, ...]) -> Session:
    from ortlab.api.pickling import deserialize_op, deserialize_options

    ops, source, settings, providers, libraries = state
    for serialized_op in ops:
        deserialize_op(serialized_op)
    return Session(source, deserialize_options(settings), providers, libraries=libraries)


def register(
    sess_options: SessionOptions | None = None, model: ModelLike | None = None
) -> SessionOptions:
    """Register the ops defined so far with the options of an `InferenceSession`.

    Sessions created from these options follow every later change of kernel.

    Args:
        sess_options: The options to modify. By default, new options are created.
        model: The model to be loaded. Its nodes are validated against their ops' signatures,
            and the op versions that it imports are registered instead of the newest.

    Returns:
        The options.

    Raises:
        OrtlabError: `sess_options` is not a `SessionOptions`, or already has different ops in
            one of the domains.
        SignatureError: A node of `model` does not match the signature of its op.

    Example:
        >>> import onnxruntime
        >>> @ortlab.op(domain="com.acme")
        ... def Triple(x: Float[...]) -> Float[...]:
        ...     return 3 * x
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21, "com.acme": 1]>'
        ...     "g (float[n] x) => (float[n] y) { y = com.acme.Triple(x) }"
        ... )
        >>> session = onnxruntime.InferenceSession(model.SerializeToString(), ortlab.register())
    """
    options = SessionOptions() if sess_options is None else sess_options
    if not isinstance(options, SessionOptions):
        type_name = type(options).__name__
        raise OrtlabError(f"`register` takes onnxruntime.SessionOptions, not {type_name}")
    opsets, group_names = {}, set()
    if model is not None:
        proto = fused_ops.define_fused_ops(read_model(model)).proto
        define_generated_ops(proto)
        declare_string_lists(options, binder.validate_nodes(proto))
        opsets, group_names = binder.get_opset_imports(proto), fused_ops.get_group_names(proto)
    session_options.add_ops(options, opsets, group_names)
    return options


def missing(model: ModelLike) -> missing_ops.MissingOps:
    """List the ops of a model that nothing implements.

    Args:
        model: A model or a session.

    Returns:
        A list with an item for each missing op. An item has `.domain`, `.op_type`, `.nodes`,
        `.near` (similar ops), `.stub` (the source of a definition to complete) and `.replace_call`
        (the statement that puts an op of `ortlab.ops` in its place, or "" if none fits).

    Raises:
        ModelError: The model cannot be read.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21, "com.acme": 1]>'
        ...     "g (float[n] x) => (float[n] y) { y = com.acme.Unknown(x) }"
        ... )
        >>> print(ortlab.missing(model)[0].stub)
    """
    if not isinstance(model, Runner):
        proto = read_model(model).proto
        define_generated_ops(proto)
        return missing_ops.find_missing(proto)
    try:
        model._get_session()
    except OrtlabError:  # An op was redefined since the session last loaded its model.
        with option_overrides.override_options(model._options, {}, {}) as options:
            return missing_ops.find_missing(model.source.proto, options)
    return missing_ops.MissingOps()
