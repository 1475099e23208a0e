"""Attention for one head and one block of queries, in memory that is linear in the tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ortlab.ops.fused.matmul.kernel import divide_up

Function = Callable[..., Any]

_MAX_KEYS = 512  # A block of packed keys and values fits the L2 cache.
_KEY_MULTIPLE = 16
_BLOCK_ROWS = 48
_MIN_TOTAL, _MAX_TOTAL = 1e-10, 1e25
_MAX_QUERIES = 768  # Enough to amortize the packing.
_MIN_QUERIES = 96
_MIN_TASK_COUNT = 8
# A key whose mask is below `_MASKED` has no weight beside one above `-_MAX_SCORE`.
_MASKED, _MAX_SCORE, _MAX_ELEMENT = -1e36, 1e30, 1e12


def count_query_blocks(head_count: int, query_count: int) -> int:
    parallel_count = min(
        divide_up(_MIN_TASK_COUNT, max(head_count, 1)), query_count // _MIN_QUERIES
    )
    return max(divide_up(query_count, _MAX_QUERIES), parallel_count)


def count_visible_keys(mask: Any) -> Any:
    """For each row of an additive mask, return the number of keys before its masked suffix."""
    counts = np.full(len(mask), mask.shape[1])
    for i in range(len(mask)):
        for start in range(
            (mask.shape[1] - 1) // _KEY_MULTIPLE * _KEY_MULTIPLE, -1, -_KEY_MULTIPLE
        ):
            peak = mask[i, start : start + _KEY_MULTIPLE].max()
            if peak > -_MAX_SCORE:
                counts[i] = min(start + _KEY_MULTIPLE, mask.shape[1])
            if not peak < _MASKED:
                break
    return counts


def limit_keys(key_counts: Any, visible: Any, top: int, queries: Any, k: Any, v: Any) -> None:
    """Copy `visible` from row `top` to `key_counts`, if masked keys can have no effect."""
    if visible.min() >= len(k) or not is_bounded(queries, _MAX_ELEMENT):
        return
    if is_bounded(k, _MAX_ELEMENT) and is_bounded(v, _MAX_ELEMENT):
        for i in range(len(key_counts)):
            key_counts[i] = visible[min(top + i, len(visible) - 1)]


def is_bounded(matrix: Any, bound: float) -> bool:
    large_count = np.int32(0)
    for i in range(len(matrix)):
        row = matrix[i]
        for j in range(len(row)):
            large_count += not abs(row[j]) < bound
    return large_count == 0


def attend(
    queries: Any,
    k: Any,
    v: Any,
    out: Any,
    key_counts: Any,
    pack: Function,
    exponentiate: Function,
    operands: Any,
) -> Any:
    """Write the weighted sums of the values to `out`, and return each query's sum of weights.

    Query `i` may ignore the keys from `key_counts[i]`. For its `scores` of the keys from `start`,
    `exponentiate(scores, offset, i, start, operands)` replaces each with `exp(score - offset)`, and
    returns the sum of these. With an `offset` of None it returns the largest score.

    Any offset gives the same softmax. So a query keeps its offset while its sum stays in a safe
    range, which saves the pass that finds the maximum.
    """
    offsets, totals = np.empty(len(queries), np.float32), np.empty(len(queries), np.float32)
    key_count = key_counts.max()
    width = divide_up(key_count, max(divide_up(key_count, _MAX_KEYS), 1))
    width = max(divide_up(width, _KEY_MULTIPLE), 1) * _KEY_MULTIPLE
    height = len(queries) if len(queries) < 2 * _BLOCK_ROWS else _BLOCK_ROWS
    buffer = np.empty((height, width), np.float32)
    # Values near the largest float can overflow under large weights, and need a second attempt.
    for max_total in (_MAX_TOTAL, 0.0):
        out[:], offsets[:], totals[:] = 0, 0, 0
        for start in range(0, key_count, width):
            stop = min(start + width, key_count)
            keys, values = pack(k[start:stop].T), pack(v[start:stop])
            for top in range(0, len(queries), max(height, 1)):
                bottom = min(top + height, len(queries))
                count = min(key_counts[top:bottom].max(), stop) - start
                if count <= 0:
                    continue
                scores = buffer[: bottom - top, :count]
                np.matmul(queries[top:bottom], keys[:, :count], out=scores)
                for i in range(top, bottom):
                    row = buffer[i - top, :count]
                    total = totals[i] + exponentiate(row, offsets[i], i, start, operands)
                    if not _MIN_TOTAL < total < max_total:
                        np.matmul(queries[i], keys[:, :count], out=row)
                        peak = exponentiate(row, None, i, start, operands)
                        if totals[i] != 0:
                            peak = max(peak, offsets[i] + np.log(totals[i]))
                            decay = np.exp(offsets[i] - peak)
                            out[i] *= decay
                            totals[i] *= decay
                        offsets[i] = 0 if peak == -np.inf else peak
                        total = totals[i] + exponentiate(row, offsets[i], i, start, operands)
                    totals[i] = total
                block = out[top:bottom]
                block += scores @ values[:count, :]
        if is_bounded(out.reshape(1, out.size), np.inf):
            break
    return totals


def normalize_rows(rows: Any, totals: Any, v: Any, out: Any, zeroes_nan: bool) -> None:
    """With `zeroes_nan`, a query whose weights would be NaN gets weights of 0."""
    for i in range(len(out)):
        row, result, factor = rows[i], out[i], 1 / totals[i]
        for j in range(len(result)):
            result[j] = row[j] * factor
        if not len(v) or (zeroes_nan and not totals[i] > 0):
            for j in range(len(result)):
                result[j] = 0
            for key in range(len(v)):
                for j in range(len(result)):
                    result[j] += 0 * v[key, j]  # An infinite value still gives NaN.
