"""`Op.tune`: selecting the fastest kernel, tile and batch count for each input size."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ortlab.binding.plans import UNLIMITED
from ortlab.compiler.block_options import TileSizes
from ortlab.engine.progress import show_progress
from ortlab.engine.single_op import OpInvocation
from ortlab.graph.message_formatting import format_count
from ortlab.kernels.base import Kernel
from ortlab.kernels.compiled import CompiledKernel
from ortlab.kernels.tile_variant import format_tile, get_tile_candidates
from ortlab.profiling.benchmark import create_kernel_call
from ortlab.profiling.display import align_columns, draw_table, encode_png
from ortlab.profiling.timing import format_duration, time_calls
from ortlab.registry import KernelChoice
from ortlab.registry.kernel_status import TimingRecord, get_kernel_versions

# A fixed batch count must beat the automatic one, which adapts to the work, by more than noise.
_AUTOMATIC_COUNT_BIAS = 0.95


class Pick(NamedTuple):
    """The fastest kernel and batch count at one input size."""

    elements: int
    kernel: str
    batches: int  # 0 derives the count from the measured cost.
    seconds: float


@dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `Op.tune`. `print` formats it as a table.

    Attributes:
        op: The op's name.
        picks: A named tuple for each size, with `elements`, `kernel`, `batches` and `seconds`.
        rejected: The failure message of each kernel that failed `Op.check`, by kernel name.
        tiles: For each pick, a dict of the selected block size of each tiled dimension.

    Example:
        >>> @ortlab.op
        ... def Halve(x: Float[...]) -> Float[...]:
        ...     return x / 2
        >>> Halve.tune(np.ones(64, "f4"), sizes=[64]).picks[0].kernel
        'numpy'
    """

    op: str
    picks: list[Pick]
    rejected: dict[str, str]
    tiles: list[dict[str, int]]

    def _describe_rejections(self) -> list[str]:
        return [f"{name} was left out: it fails the check" for name in self.rejected]

    def __repr__(self) -> str:
        lines = [["kernel", "elements", "batches", "median"]]
        for (elements, name, batches, seconds), tile in zip(self.picks, self.tiles, strict=True):
            name += f" ({format_tile(tuple(tile.items()))})" if tile else ""
            lines.append([name, f"{elements:,}", str(batches or "auto"), format_duration(seconds)])
        return "\n".join([align_columns(lines), *self._describe_rejections()])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Only the image has the selection, which depends on timings."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7.2, 0.19 * (repr(self).count("\n") + 2)), dpi=96)
        draw_table(figure.add_axes((0.01, 0, 1, 0.95)), repr(self))
        heading = f"Tuned {self.op} for {format_count(len(self.picks), 'size')}"
        text = "; ".join([heading, *self._describe_rejections()])
        return {"text/plain": text, "image/png": encode_png(figure)}


def tune_kernels(
    cases: Sequence[OpInvocation], kernels: Sequence[Kernel]
) -> tuple[list[Pick], list[dict[str, int]]]:
    """Make the fastest kernel of each case current for the sizes nearest to that case."""
    cases = [case for _, case in sorted({case.element_count: case for case in cases}.items())]
    definition, picks, tiles = cases[0].definition, [], []
    with show_progress() as report_progress:
        for index, case in enumerate(cases):
            message = f"Tuning {definition.name} on {case.element_count:,} elements"
            report_progress(index, len(cases), message)
            fastest_tiles = {kernel.name: _select_tile(case, kernel) for kernel in kernels}
            picks.append(_select_fastest(case, kernels, fastest_tiles))
            tiles.append(fastest_tiles[picks[-1].kernel])
    midpoints = [math.isqrt(a.elements * b.elements) + 1 for a, b in itertools.pairwise(picks)]
    size_ranges = itertools.pairwise([0, *midpoints, UNLIMITED])
    kernels_by_name, choices = {kernel.name: kernel for kernel in kernels}, []
    for pick, tile, (start, stop) in zip(picks, tiles, size_ranges, strict=True):
        # A batch count applies only within a factor of 4 of the size at which it was measured.
        nearby = range(max(start, pick.elements // 4), min(stop, pick.elements * 4 + 1))
        kernel = kernels_by_name[pick.kernel]
        choices += [
            KernelChoice(range(start, nearby.start), kernel, tile=tile),
            KernelChoice(nearby, kernel, pick.batches, tile),
            KernelChoice(range(nearby.stop, stop), kernel, tile=tile),
        ]
    binding = definition.binding
    binding.set_current_kernels([*binding.get_current_kernels(), choices[-1].kernel], choices)
    return picks, list(map(dict, tiles))


def _select_tile(case: OpInvocation, kernel: Kernel) -> TileSizes:
    """The fastest candidate with the automatic batch count."""
    candidates = get_tile_candidates(kernel)
    if len(candidates) == 1:
        return candidates[0]
    factories = {tile: partial(create_kernel_call, case, kernel, tile=tile) for tile in candidates}
    timings = time_calls(factories, seconds=0.06)
    return min(candidates, key=lambda tile: timings[tile].median)


def _select_fastest(
    case: OpInvocation, kernels: Sequence[Kernel], tiles: Mapping[str, TileSizes]
) -> Pick:
    core_count = len(os.sched_getaffinity(0))
    factories = {}
    for kernel in kernels:
        is_batched = isinstance(kernel, CompiledKernel) and kernel.convention.has_loop
        counts = {0, 1, core_count, 4 * core_count, 16 * core_count} if is_batched else {0}
        for count in sorted(counts):
            factories[kernel.name, count] = partial(
                create_kernel_call, case, kernel, count, tile=tiles[kernel.name]
            )
    medians = {key: timing.median for key, timing in time_calls(factories, seconds=0.06).items()}
    case.definition.status.timings = {
        k.name: TimingRecord(medians[k.name, 0], case.shape, core_count, get_kernel_versions(k))
        for k in kernels
    }
    best = min(medians, key=lambda key: medians[key] * (1 if key[1] else _AUTOMATIC_COUNT_BIAS))
    return Pick(case.element_count, *best, medians[best])
