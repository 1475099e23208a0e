import numpy as np
import pytest

from ortlab.profiling.load_balance import compute_balances
from ortlab.profiling.span_buffer import BATCH_DTYPE, CALL_DTYPE


def compute_balance(*calls, threads=2):
    """Each call lasts 1000 µs, and lists (thread, start, stop) in µs for batches of ten items."""
    spans = np.zeros(len(calls), CALL_DTYPE)
    spans["stop_ns"] = 1_000_000
    batches = [
        (0, run, thread, 0, run, 10 * i, 10 * i + 10, 10 * len(call), 1000 * start, 1000 * stop)
        for run, call in enumerate(calls)
        for i, (thread, start, stop) in enumerate(call)
    ]
    return compute_balances(
        spans, np.sort(np.array(batches, BATCH_DTYPE), order="start_ns"), threads
    )[0]


def test_the_statistics_of_a_known_call():
    balance = compute_balance([(0, 100, 400), (1, 200, 400), (0, 500, 800)])
    assert balance[:4] == pytest.approx((3, 800 / 2000, 600 / 400, 400e-6))
    assert balance.hint is None


def test_a_batch_dominates_only_if_it_does_so_in_most_calls():
    def make_skewed_call(slow_index):
        return [(0, 0, 900) if i == slow_index else (1, 20 * i, 20 * i + 20) for i in range(6)]

    hint = compute_balance(make_skewed_call(2), make_skewed_call(2), make_skewed_call(4)).hint
    assert hint.startswith("One batch dominates: items 20 to 29 are 90% of the work")
    assert (
        compute_balance(make_skewed_call(0), make_skewed_call(2), make_skewed_call(4)).hint is None
    )
    assert compute_balance(make_skewed_call(2), threads=1).hint is None


def test_an_idle_thread_pool_gets_a_hint():
    serial = [(0, 500 * i, 500 * i + 500) for i in range(4)]
    assert compute_balance(serial).hint.startswith("One thread ran all 4 batches")
