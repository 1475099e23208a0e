"""Registering ops with the options of an `InferenceSession`, whose model cannot be rewritten."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from onnxruntime import SessionOptions

from ortlab import registry
from ortlab.binding import get_domain
from ortlab.binding.domains import DomainMember
from ortlab.compiler import FUSED_DOMAIN
from ortlab.console import emit_warning
from ortlab.engine.option_overrides import get_config_entry, set_config_entry
from ortlab.registry import OpDefinition

_DISABLED_OPTION = "optimization.disable_specified_optimizers"

# These optimizers match an op by name alone, ignoring its domain.
_OPTIMIZER_BY_OP_NAME = {
    "Identity": "EliminateIdentity",
    "Shape": "ConstantFolding",
    "Expand": "ExpandElimination",
    "Where": "WhereDummyDq",
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), "WeightBiasQuantization"),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), "NoopElimination"),
}
# An optimizer that cannot be disabled aborts the process if one of these has a single input.
_BINARY_OP_NAMES = ("Add", "Sub", "Mul", "Div", "Gather")


def add_ops(
    options: SessionOptions, opsets: Mapping[str, int], group_names: Collection[str]
) -> None:
    """Register the newest version of each op that `opsets` allows.

    Of the fused ops, only `group_names` are registered: any other could override a function that
    was edited but kept its name.
    """
    if group_names:  # An `InferenceSession` has no `add_unfused_retry`.
        options.enable_mem_reuse = False
    members_by_domain: dict[str, set[DomainMember]] = defaultdict(set)
    for definition in registry.get_definitions():
        domain, name, binding = definition.domain, definition.name, definition.binding
        is_newest = definition is registry.find_definition(domain, name, opsets.get(domain))
        if not is_newest or (domain == FUSED_DOMAIN and name not in group_names):
            continue
        if _is_unsafe(definition):
            emit_warning(
                f"{definition} is left out: an InferenceSession would mistake it for the built-in "
                f"{name}. Rename it, or use ortlab.Session.",
                stacklevel=3,
            )
        else:
            members_by_domain[domain].add((binding.descriptor, binding.get_devices()))
    for domain, members in members_by_domain.items():
        get_domain(domain, frozenset(members), (), False).add_to(options)
    names = {descriptor.name for members in members_by_domain.values() for descriptor, _ in members}
    optimizers = {_OPTIMIZER_BY_OP_NAME[name] for name in names & _OPTIMIZER_BY_OP_NAME.keys()}
    # ONNX Runtime assumes that any op of the default domain is deterministic.
    if "" in members_by_domain:
        optimizers.add("CommonSubexpressionElimination")
    _disable_optimizers(options, optimizers)
    registry.refresh_captures()


def collides_with_builtin(definition: OpDefinition) -> bool:
    """Whether a session with default options could mistake the op for a built-in op."""
    return definition.name in _OPTIMIZER_BY_OP_NAME or _is_unsafe(definition)


def _is_unsafe(definition: OpDefinition) -> bool:
    name, inputs = definition.name, definition.signature.inputs
    min_input_count = sum(port.type.min_arity or port.is_required for port in inputs)
    return name == "Constant" or (name in _BINARY_OP_NAMES and min_input_count < 2)


def _disable_optimizers(options: SessionOptions, optimizers: set[str]) -> None:
    disabled = set(filter(None, (get_config_entry(options, _DISABLED_OPTION) or "").split(";")))
    if optimizers - disabled:
        set_config_entry(options, _DISABLED_OPTION, ";".join(sorted(disabled | optimizers)))
