"""`transpose` with axes, in a compiled kernel."""

import itertools

import numpy as np
import pytest

import ortlab
from ortlab import Float32, Int64


def test_every_permutation_and_invalid_axes():
    @ortlab.op
    def Permute(x: Float32["a", "b", "c"], axes: Int64[3]) -> Float32[2, "a * b * c"]: ...

    @Permute.kernel
    def permute(x, axes, out):
        view = x.transpose(axes[0], axes[1], axes[2])
        out[0].reshape(view.shape)[:] = view
        out[1].reshape(view.shape)[:] = np.transpose(x + 1, (axes[0], axes[1], axes[2]))

    x = np.arange(24, dtype="f4").reshape(2, 3, 4)
    for axes in [*itertools.permutations(range(3)), (-1, 0, -2)]:
        expected = x.transpose(axes).ravel()
        np.testing.assert_array_equal(Permute(x, axes), [expected, expected + 1])
    for axes in (0, 0, 1), (0, 1, 3), (2, -1, 0):
        with pytest.raises(ortlab.KernelError, match="not a permutation"):
            Permute(x, axes)
