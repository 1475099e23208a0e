"""The interleaved timer behind benchmarks, tuning, batch-count sweeps and fusion."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple, Self, TypeVar

import numpy as np

Key = TypeVar("Key")
# Opens a session and returns the call to time. An idle session's threads spin and would slow
# the other sessions, so only one exists at a time.
BenchmarkFactory = Callable[[], Callable[[], object]]
Sampler = Callable[[], list[float]]  # Returns one round's samples, in seconds.

_MIN_SAMPLE_SECONDS = 1e-4
_TIME_UNITS = ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)


class Timing(NamedTuple):
    """The median and the quartiles of some samples, in seconds."""

    median: float
    lower: float
    upper: float

    @property
    def spread(self) -> float:
        return self.upper - self.lower

    @classmethod
    def from_samples(cls, samples: Sequence[float]) -> Self:
        lower, median, upper = np.quantile(samples, [0.25, 0.5, 0.75]).tolist()
        return cls(median, lower, upper)


def sample_interleaved(
    samplers: Sequence[Sampler],
    max_rounds: int,
    *,
    min_rounds: int = 1,
    budget_seconds: float = math.inf,
    on_round: Callable[[int], object] = lambda index: None,
) -> list[list[float]]:
    """Call each sampler once per round, and return the samples of each.

    Interleaving spreads background load evenly, and odd rounds run in reverse to cancel order
    effects. After `min_rounds`, sampling stops once the samples sum to over `budget_seconds`.
    """
    samples: list[list[float]] = [[] for _ in samplers]
    for index in range(max_rounds):
        if index >= min_rounds and sum(itertools.chain(*samples)) > budget_seconds:
            break
        on_round(index)
        for position in range(len(samplers))[:: -1 if index % 2 else 1]:
            samples[position] += samplers[position]()
    return samples


def time_call(call: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the mean wall time in seconds of `repeat_count` consecutive calls."""
    start = perf_counter()
    for _ in range(repeat_count):
        call()
    return (perf_counter() - start) / repeat_count


def time_calls(
    factories: Mapping[Key, BenchmarkFactory], seconds: float = 0.12, rounds: int = 3
) -> dict[Key, Timing]:
    """Time each factory's call for about `seconds` after warm-up, in interleaved `rounds`."""
    samplers = [partial(_sample_call, factory, seconds / rounds) for factory in factories.values()]
    timings = map(Timing.from_samples, sample_interleaved(samplers, rounds))
    return dict(zip(factories, timings, strict=True))


def _sample_call(factory: BenchmarkFactory, seconds: float) -> list[float]:
    call = factory()
    call()  # The first call may compile, and runs with guard pages.
    count, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds / 3 or count < (1 if elapsed > 1 else 3):
        call()
        count += 1
    repeat_count = max(1, int(_MIN_SAMPLE_SECONDS * count / elapsed))
    deadline = perf_counter() + seconds
    samples = [time_call(call, repeat_count)]
    while perf_counter() <= deadline or len(samples) < (1 if samples[-1] > 1 else 3):
        samples.append(time_call(call, repeat_count))
    return samples


def choose_time_unit(seconds: float) -> tuple[str, float]:
    """Return the name and the length in seconds of the largest unit not above `seconds`."""
    return next((unit for unit in _TIME_UNITS if seconds >= unit[1]), ("ns", 1e-9))


def format_duration(seconds: float) -> str:
    unit, scale = choose_time_unit(seconds)
    value = seconds / scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
