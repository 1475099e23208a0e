"""With `boundscheck=True`, numba's own functions check their indices too."""

import numba
import numpy as np
import pytest

import ortlab
from ortlab import Float64, Int64, KernelError

X = np.arange(6.0)


@numba.njit
def get_item(x, index):
    return x[index]


def define_op(expression):
    @ortlab.op(domain="test.bounds_checks")
    def Select(x: Float64["n"], k: Int64["m"]) -> Float64[()]: ...

    namespace = {"np": np, "get_item": get_item, "__name__": __name__}
    exec(f"def select_item(x, k):\n    return {expression}", namespace)
    return Select, Select.kernel(namespace["select_item"])


@pytest.mark.parametrize(
    "expression",
    [
        "np.take_along_axis(x, k, 0).sum()",
        "np.take(x, k).sum()",
        "np.take(x.reshape(2, 3), k, axis=1).sum()",
        "np.delete(x, k).sum()",
        "x.reshape(2, 3)[k, k].sum()",
        "x.reshape(2, 3)[k[1], k[:1]].sum()",
        "x[k.reshape(1, 2)].sum()",
        "[x[0], x[1]][k[1]] + (x[0], x[1])[k[0]]",
        "get_item(x, k[1])",
        "np.lib.stride_tricks.as_strided(x, (2,), (8 * k[1],)).sum()",
    ],
)
def test_index_is_checked(expression):
    op, kernel = define_op(expression)
    assert op(X, np.array([0, 1])) == kernel(X, np.array([0, 1]))
    for index in (6, -7, 1 << 40):
        with pytest.raises(KernelError, match=r"(?s)(Index|Value)Error.*(Line 2|in get_item)"):
            op(X, np.array([0, index]))


def test_checked_functions_are_not_shared_with_user_numba_code():
    @numba.njit
    def delete_items(x, k):
        return np.delete(x, k)

    indices = np.array([0, 1])
    indices.flags.writeable = False
    op, _ = define_op("np.delete(x[1:], k).sum()")
    assert delete_items(X, indices).tolist() == [2, 3, 4, 5]
    assert "IndexError" not in delete_items.inspect_llvm(delete_items.signatures[0])
    with pytest.raises(KernelError, match="IndexError"):
        op(X, np.array([5]))
