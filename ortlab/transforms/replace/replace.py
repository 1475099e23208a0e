"""`replace`: substitutes a custom op for an op type, or for each match of a region."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onnx import ModelProto
from onnxruntime import GraphOptimizationLevel

from ortlab import registry
from ortlab.engine import Runner
from ortlab.engine.fusion_regressions import OpCounts, describe_lost_fusions, is_too_large
from ortlab.errors import ModelError, OrtlabError
from ortlab.graph import LoadedModel, ModelLike, op_schemas, read_model, validate_structure
from ortlab.graph.function_inlining import OperatorKey, inline_functions
from ortlab.graph.message_formatting import describe_node, format_count, format_list
from ortlab.graph.traversal import walk_nodes
from ortlab.registry import OpDefinition
from ortlab.transforms.region import Region
from ortlab.transforms.replace import replace_op_type, rewrite
from ortlab.transforms.replace.pattern import Pattern
from ortlab.transforms.replace.replace_subgraph import find_subgraph_replacements
from ortlab.transforms.replace.replacement import ReplaceContext, Replacement

_MAX_LISTED = 3


def replace_with_op(
    model: ModelLike, target: str | Region, definition: OpDefinition, attributes: Mapping[str, Any]
) -> tuple[LoadedModel, list[str]]:
    """Return an edited copy of `model`, and the lines of the report."""
    if not isinstance(target, str | Region):
        raise ModelError(f"`target` must be an op type or a Region, not {target!r:.80}.")
    source = read_model(model)
    validate_structure(source.proto, "edit")
    if isinstance(target, str):
        context, replacements, report = _match_op_type(source, target, definition, attributes)
    else:
        context, replacements, report = _match_region(source, target, definition, attributes)

    counts_before = None
    if is_too_large(source):
        report.append("The model is too large to check for fusions that this costs ONNX Runtime.")
    else:
        # The original may not load, if it has an unimplemented op. It then has no fusions to lose.
        with suppress(OrtlabError):
            counts_before = _count_ops(source)
    _import_domain(source.proto, definition, replacements)
    if retained := rewrite.apply_replacements(context.graphs, replacements, context.names):
        listed = format_list([describe_node(node) for node in retained], _MAX_LISTED)
        count = format_count(len(retained), "node")
        report.append(f"Kept {count} that others still read: {listed}.")
    validate_structure(source.proto, "edit")
    if counts_before and (cost := _describe_edit_cost(counts_before, source)):
        report.append(cost)
    return source, report


def _count_ops(source: LoadedModel) -> OpCounts:
    return Runner(source).count_ops(
        # ORT_ENABLE_ALL depends on the CPU, and the report must not.
        graph_optimization_level=GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        intra_op_num_threads=1,
        log_severity_level=4,
    )


def _describe_edit_cost(counts_before: OpCounts, edited: LoadedModel) -> str | None:
    try:
        lost = describe_lost_fusions(counts_before, _count_ops(edited))
    except OrtlabError as error:
        return f"The new model does not load as it is: {error}"
    return lost and f"This costs ONNX Runtime's own fusions: it {lost}."


_PlannedEdit = tuple[ReplaceContext, list[Replacement], list[str]]


def _match_op_type(
    source: LoadedModel, target: str, definition: OpDefinition, attributes: Mapping[str, Any]
) -> _PlannedEdit:
    key = replace_op_type.resolve_op_type(source.proto, target, definition)
    _inline_candidates(source.proto, {key}, definition)
    context = ReplaceContext(source, definition, attributes)
    replacements = [*replace_op_type.find_op_type_replacements(context, key)]
    if not replacements:
        raise ModelError(f"The model has {target} nodes only in functions that never run.")
    count = format_count(len(replacements), f"{key[1]} node")
    report = [f"Replaced {count} with {definition.name}."]
    if flattened := sum(len(replacement.new_nodes) > 1 for replacement in replacements):
        report.append(
            f"{flattened} of them may span several axes, as before opset 13: "
            "there the op gets a matrix, with axis=1."
        )
    return context, replacements, report


def _match_region(
    source: LoadedModel, region: Region, definition: OpDefinition, attributes: Mapping[str, Any]
) -> _PlannedEdit:
    context = ReplaceContext(source, definition, attributes)
    pattern = Pattern(context.graphs, region)
    operators = {op_schemas.get_operator(step.node) for step in pattern.steps}
    if _inline_candidates(source.proto, operators, definition):
        context = ReplaceContext(source, definition, attributes)
        pattern = Pattern(context.graphs, region)

    replacements, promoted, near_misses = find_subgraph_replacements(context, pattern)
    count = format_count(len(replacements), "place")
    size = format_count(len(pattern.steps), "node")
    report = [f"Replaced {count} of {size} with {definition.name}."]
    if promoted:
        ports = definition.signature.inputs[len(pattern.inputs) :]
        pairs = (f"{p.name} = {name!r}" for p, name in zip(ports, promoted, strict=False))
        report.append(f"Constants became inputs; in the example, {', '.join(pairs)}.")
    if mismatches := [*map(str, near_misses)]:
        listed = format_list(mismatches, _MAX_LISTED, "\n  ")
        report.append(f"Left {format_count(len(mismatches), 'similar place')} alone:\n  {listed}")
    return context, replacements, report


def _inline_candidates(model: ModelProto, operators: set[OperatorKey], op: OpDefinition) -> bool:
    """Inline the functions that reach all `operators`, except the op's own fallback function."""
    op_key = (op.domain, op.name)
    return inline_functions(model, lambda key, reachable: key != op_key and operators <= reachable)


def _import_domain(model: ModelProto, op: OpDefinition, replacements: list[Replacement]) -> None:
    """Import the op's domain at its version, unless that changes how other nodes resolve."""
    domain, version = op.domain, op.version
    imported = op_schemas.get_opsets(model).get(domain)
    if imported is None:
        model.opset_import.add(domain=domain, version=version)
        return
    resolved = registry.find_definition(domain, op.name, imported)
    if resolved is not None and resolved.version == version:
        return
    replaced = {id(node) for replacement in replacements for node in replacement.old_nodes}
    for node in walk_nodes(model):
        if op_schemas.get_node_domain(node) == domain and id(node) not in replaced:
            before = registry.find_definition(domain, node.op_type, imported)
            after = registry.find_definition(domain, node.op_type, version)
            if before is None or before is not after:
                raise ModelError(
                    f"{op.name} is version {version} of the domain {domain!r}, but the "
                    f"model imports version {imported} for {describe_node(node)}."
                )
    for opset in model.opset_import:
        if op_schemas.get_node_domain(opset) == domain:
            opset.version = version
