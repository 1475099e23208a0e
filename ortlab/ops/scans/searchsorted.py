"""Binary search."""

from functools import partial

import numpy as np

import ortlab
from ortlab import Int64, Number


@ortlab.op(domain="ortlab.ops")
def SearchSorted(
    edges: Number[..., "n"], values: Number[..., "m"], *, right: bool = False
) -> Int64[..., "m"]:
    """The insertion index of each value in sorted `edges`, as `torch.searchsorted`."""
    search = partial(np.searchsorted, side="right" if right else "left")
    if edges.ndim == 1:
        return search(edges, values)
    return np.vectorize(search, [np.int64], signature="(n),(m)->(m)")(edges, values)


@SearchSorted.kernel(tile={"m": 512})
def levels(edges, values, out, *, right):
    out[:] = 0
    remaining = len(edges)
    while remaining:  # All values descend one level at a time, so their loads overlap.
        half = (remaining + 1) // 2
        for i, value in enumerate(values):
            edge = edges[out[i] + half - 1]
            if right:  # NaN sorts last. Unlike `and` and `or`, `&` and `|` do not branch.
                is_after = (edge <= value) | (value != value)
            else:
                is_after = (edge < value) | ((value != value) & (edge == edge))
            out[i] += half * is_after
        remaining -= half
