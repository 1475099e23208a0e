"""`fuse`: selects groups with templates first, and then loop groups among the other nodes."""

import logging
import math
import tempfile
import typing
from collections import Counter
from pathlib import Path

from ortlab.compiler import FUSED_DOMAIN
from ortlab.compiler.frontend.onnx import fused_function
from ortlab.compiler.frontend.onnx.template import Precision
from ortlab.engine import Runner, binder
from ortlab.engine.loaded_session import Feeds
from ortlab.engine.progress import ProgressCallback, show_progress
from ortlab.errors import ModelError, OrtlabError
from ortlab.graph import external_data, session_serialization, traversal, validation
from ortlab.graph.saving import OutputPath, embed_or_save
from ortlab.graph.source import LoadedModel, ModelLike, copy_model
from ortlab.graph.weight_spilling import read_model_with_spilling
from ortlab.transforms.fusion import cost_attribution, evaluation, serialization
from ortlab.transforms.fusion.candidates import CandidateFinder
from ortlab.transforms.fusion.channels_last import assign_layouts
from ortlab.transforms.fusion.report import FusedGroupReport, FusionReport
from ortlab.transforms.fusion.selection import GroupSelector

logger = logging.getLogger(__name__)


def fuse_model(
    model: ModelLike,
    feeds: Feeds | None = None,
    save_to: OutputPath | None = None,
    precision: Precision = "float32",
) -> FusionReport:
    if precision not in typing.get_args(Precision):
        raise OrtlabError(f'`precision` must be "float32" or "bfloat16", not {precision!r}')
    source = read_model_with_spilling(model)
    validation.validate_structure(source.proto, "fuse")
    version = binder.get_opset_imports(source.proto).get(FUSED_DOMAIN)
    if version not in (None, *fused_function.VERSIONS):
        raise ModelError("The model was fused in another format. Fuse the original model.")
    with tempfile.TemporaryDirectory(prefix="ortlab-") as directory, show_progress() as on_progress:
        runner = Runner(_externalize_weights(source, Path(directory).resolve()))
        del source
        selectors, rejections = _select_groups(runner, feeds, precision, on_progress)
        fusions = assign_layouts([item for selector in selectors for item in selector.fusions])
        result, errors = serialization.apply_fusions(runner.source, fusions), {}
        if feeds is not None and precision != "float32" and fusions:
            errors = evaluation.measure_output_errors(runner, runner.with_model(result), feeds)
        fused_model = embed_or_save(result, save_to)
    kept = [group for selector in selectors for group in _report_groups(selector)]
    seconds = _combine_wall_times(selectors)
    return FusionReport(fused_model, kept, rejections, seconds, feeds is not None, errors)


def _select_groups(
    runner: Runner, feeds: Feeds | None, precision: Precision, on_progress: ProgressCallback
) -> tuple[list[GroupSelector], Counter[str]]:
    """Return the selector of each pass, and the number of unfused nodes by reason."""
    on_progress(0, 1, "finding groups")
    finder, selectors = CandidateFinder(runner.source), list[GroupSelector]()
    if candidates := finder.find_template_groups(precision):
        selectors.append(GroupSelector(runner, [], on_progress))
        selectors[0].select_groups(candidates, feeds, precision)
    accepted = [fusion for selector in selectors for fusion in selector.fusions]
    selectors.append(selector := GroupSelector(runner, accepted, on_progress))
    excluded = cost_attribution.find_runtime_optimized_nodes(
        selector.runner, selector.baseline_nodes
    )
    for name, reason in excluded.items():
        logger.debug("Excluded the node %r: %s", name, reason)
    claimed_names = {name for fusion in accepted for name in fusion.names}
    selector.select_groups(finder.find_loop_groups({*excluded, *claimed_names}), feeds, precision)
    reasons = {name: text for item in selectors for name, text in item.rejections.items()}
    fused_names = {name for fusion in selector.fusions for name in fusion.names}
    texts = (text for name, text in (excluded | reasons).items() if name not in fused_names)
    return selectors, finder.rejections + Counter(texts)


def _report_groups(selector: GroupSelector) -> list[FusedGroupReport]:
    reports = []
    for fusion, stored in zip(selector.fusions, assign_layouts(selector.fusions), strict=True):
        seconds, node = selector.seconds.get(fusion), stored.node
        basis = f"{seconds[0]:.3g} s -> {seconds[1]:.3g} s" if seconds else "saves memory traffic"
        logger.info("Kept the group %s: %s", fusion.names, basis)
        op_types = tuple(old_node.op_type for old_node in fusion.old_nodes)
        reports.append(FusedGroupReport(node.name, node.op_type, op_types, seconds))
    return reports


def _combine_wall_times(selectors: list[GroupSelector]) -> tuple[float, float] | None:
    """Each pass was timed against the result of the one before, so their ratios multiply."""
    passes = [selector.wall_seconds for selector in selectors if selector.wall_seconds]
    if not passes:
        return None
    return passes[0][0], passes[0][0] * math.prod(after / before for before, after in passes)


def _externalize_weights(source: LoadedModel, directory: Path) -> LoadedModel:
    """Move the weights to a file in `directory`, which all sessions and copies then share."""
    if any(map(external_data.is_external, traversal.walk_tensors(source.proto))):
        return source
    session_serialization.externalize_tensors(source.proto.graph.initializer, directory / "weights")
    # Protobuf frees cleared fields only with their message, so copy it.
    return LoadedModel(copy_model(source.proto), directory)
