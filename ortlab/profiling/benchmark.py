"""`Op.benchmark`: timing an op's kernels against each other and against baseline models."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ortlab.binding.devices import CUDA
from ortlab.compiler.block_options import TileSizes
from ortlab.console import print_error
from ortlab.engine import Runner, SessionOverrides
from ortlab.engine.progress import show_progress
from ortlab.engine.single_op import OpInvocation
from ortlab.errors import ModelError, OrtlabError
from ortlab.graph.message_formatting import format_count
from ortlab.graph.source import ModelLike
from ortlab.kernels.base import Kernel
from ortlab.kernels.compiled import CompiledKernel
from ortlab.kernels.tile_variant import TileVariant
from ortlab.profiling.display import align_columns, draw_table, encode_png
from ortlab.profiling.input_scaling import Sizes, scale_inputs
from ortlab.profiling.timing import BenchmarkFactory, choose_time_unit, format_duration, time_calls
from ortlab.registry import OpDefinition
from ortlab.registry.kernel_status import TimingRecord, get_kernel_versions

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Baselines = ModelLike | Mapping[str, ModelLike] | None


class Row(NamedTuple):
    """The timing of one kernel at one input size and thread count."""

    kernel: str
    shape: tuple[int, ...]  # Of the largest input.
    elements: int  # In all the inputs.
    threads: int
    seconds: float  # The median of one `run`.
    spread: float  # The interquartile range.


def create_kernel_call(
    case: OpInvocation,
    kernel: Kernel,
    batch_count: int = 0,
    thread_count: int = 0,
    tile: TileSizes = (),
) -> Callable[[], object]:
    # As in a real model, the inputs of `setup` are initializers.
    constants = kernel.get_setup_inputs() if isinstance(kernel, CompiledKernel) else []
    overrides = SessionOverrides({case.definition: TileVariant(kernel, tile)}, batch_count)
    session = case.load_session(overrides, constants, intra_op_num_threads=thread_count)
    names = [value.name for value in session.inference.get_inputs()]
    return session.make_timed_call({name: case.feeds[name] for name in names})


def _create_baseline_call(runner: Runner, case: OpInvocation, threads: int) -> Callable[[], object]:
    session, arrays = runner.load_session(intra_op_num_threads=threads), list(case.feeds.values())
    names = [value.name for value in session.inference.get_inputs()]
    if len(names) > len(arrays):
        raise ModelError(f"the model in `against` takes {len(names)} inputs, not {len(arrays)}")
    return session.make_timed_call(dict(zip(names, arrays, strict=False)))


def _load_baselines(against: Baselines, kernels: Mapping[str, Kernel]) -> dict[str, Runner]:
    if not isinstance(against, Mapping):
        against = {} if against is None else {"stock model": against}
    if conflicts := against.keys() & kernels.keys():
        raise OrtlabError(f"`{min(conflicts)}` is a kernel's name; use another key in `against`")
    baselines = {str(name): Runner(model) for name, model in against.items()}
    if any(kernel.device is CUDA for kernel in kernels.values()):
        for name, runner in list(baselines.items()):
            baselines[f"{name}, GPU"] = Runner(runner.source, providers=CUDA.providers)
    return baselines


def benchmark_kernels(
    definition: OpDefinition,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    sizes: Sizes = None,
    threads: int | Sequence[int] | None = None,
    against: Baselines = None,
) -> "Benchmark":
    counts = [0] if threads is None else [threads] if isinstance(threads, int) else list(threads)
    is_valid = counts and all(isinstance(count, int) and count > 0 for count in counts)
    if threads is not None and not is_valid:
        raise OrtlabError(f"`threads` must hold positive ints, not {threads!r}")
    kernels, skip_notice = definition.get_runnable_kernels()
    if not kernels:
        raise OrtlabError(f"{definition.name} has no kernel to time. {skip_notice}".strip())
    if skip_notice:
        print_error(f"{skip_notice}.")
    example = OpInvocation.from_arguments(definition, inputs, keywords)
    if not example.is_supported_on_cuda:
        kernels = {name: kernel for name, kernel in kernels.items() if kernel.device is not CUDA}
    with definition.prefix_errors():
        steps = [(case, count) for case in scale_inputs(example, sizes) for count in counts]
    baselines, quartiles = _load_baselines(against, kernels), {}
    rows = []
    with show_progress() as report_progress:
        for index, (case, count) in enumerate(steps):
            report_progress(index, len(steps), f"Timing {definition.name} on {case.shape}")
            factories: dict[str, BenchmarkFactory] = {}
            for name, runner in baselines.items():
                factories[name] = partial(_create_baseline_call, runner, case, count)
            for name, kernel in kernels.items():
                factories[name] = partial(create_kernel_call, case, kernel, thread_count=count)
            thread_count = count or len(os.sched_getaffinity(0))
            for name, timing in time_calls(factories).items():
                setting = name, case.shape, case.element_count, thread_count
                rows.append(Row(*setting, timing.median, timing.spread))
                quartiles[rows[-1]] = timing.lower, timing.upper
    definition.status.timings = {  # The largest case is last, so it overwrites the others.
        row.kernel: TimingRecord(row.seconds, row.shape, row.threads, get_kernel_versions(timed))
        for row in sorted(rows, key=lambda row: (row.elements, row.threads))
        if (timed := definition.kernels.get(row.kernel))
    }
    return Benchmark(definition.name, rows, quartiles)


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The result of `Op.benchmark`. `print` formats it as a table.

    Attributes:
        op: The op's name.
        rows: A named tuple for each kernel, size and thread count, with `kernel`, `shape`,
            `elements`, `threads`, `seconds` (the median) and `spread` (the interquartile range).
        quartiles: The lower and the upper quartile of each row, in seconds.

    Example:
        >>> @ortlab.op
        ... def Halve(x: Float[...]) -> Float[...]:
        ...     return x / 2
        >>> Halve.benchmark(np.ones(64, "f4")).rows[0].seconds
    """

    op: str
    rows: list[Row]
    quartiles: dict[Row, tuple[float, float]]

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(row.kernel for row in self.rows))

    def __repr__(self) -> str:
        lines = [["kernel", "shape", "threads", "median", "spread", f"against {self._names[0]}"]]
        baselines: dict[object, float] = {}
        for name, shape, element_count, threads, seconds, spread in self.rows:
            speedup = baselines.setdefault((shape, element_count, threads), seconds) / seconds
            durations = format_duration(seconds), format_duration(spread)
            lines.append([name, str(shape), str(threads), *durations, f"{speedup:.2f}x"])
        return align_columns(lines)

    def to_figure(self) -> "Figure":
        """Draw the table and a plot: bars for one input size, lines for several.

        Returns:
            A matplotlib figure.
        """
        from matplotlib.figure import Figure

        table_height = 0.19 * (len(self.rows) + 1)
        figure = Figure(figsize=(7.2, table_height + 2.7), dpi=96, layout="constrained")
        table_axes, axes = figure.subplots(2, height_ratios=[table_height, 2.1])
        draw_table(table_axes, repr(self))
        unit, scale = choose_time_unit(max(row.seconds for row in self.rows))
        series: dict[str, list[Row]] = {}
        varies_threads = len({row.threads for row in self.rows}) > 1
        for row in sorted(self.rows, key=lambda row: row.elements):
            label = row.kernel + f", {format_count(row.threads, 'thread')}" * varies_threads
            series.setdefault(label.replace("$", r"\$"), []).append(row)

        def get_times(rows: list[Row]) -> Any:
            """Return the medians, and their distances to both quartiles, in `unit`."""
            medians = np.array([row.seconds for row in rows])
            distances = np.abs(np.transpose([self.quartiles[row] for row in rows]) - medians)
            return medians / scale, distances / scale

        if len({row.elements for row in self.rows}) == 1:
            rows = [group[0] for group in series.values()]
            colors = [f"C{self._names.index(row.kernel)}" for row in rows]
            medians, errors = get_times(rows)
            bars = axes.barh(list(series), medians, xerr=errors, color=colors)
            axes.bar_label(bars, [format_duration(row.seconds) for row in rows], padding=4)
            axes.set(xlabel=f"{unit} a run", xmargin=0.15)
            axes.invert_yaxis()
        else:
            for label, rows in series.items():
                axes.errorbar([r.elements for r in rows], *get_times(rows), label=label, marker="o")
            axes.set(xscale="log", xlabel="elements in the inputs")
            axes.set(yscale="log", ylabel=f"{unit} a run")
            axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        return figure

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Only the image has timings, so that a notebook's text output is reproducible."""
        text = f"Benchmark of {self.op}: {', '.join(self._names)}"
        return {"text/plain": text, "image/png": encode_png(self.to_figure())}
