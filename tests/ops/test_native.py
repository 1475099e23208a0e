"""Arithmetic in C kernels."""

import numpy as np
import pytest

from ortlab import Float
from tests.ops.support import random_floats
from tests.support import IS_X86

FUNCTIONS = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "expm1": np.expm1, "sqrt": np.sqrt}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_math_is_vectorized_and_propagates_nan(op, name):
    @op()
    def Apply(x: Float[...]) -> Float[...]: ...

    kernel = Apply.native(f"#include <tgmath.h>\nKERNEL {{ *out = x != x ? -1 : {name}(x); }}")
    branchless = Apply.native(f"#include <tgmath.h>\nKERNEL {{ *out = {name}(x); }}", name="plain")
    for dtype, tolerance in (("f4", 1e-6), ("f8", 1e-14)):
        x = np.tile(
            np.append(
                random_floats(60, dtype=dtype) * 9, np.array([np.nan, np.inf, -np.inf, 0], dtype)
            ),
            9,
        )
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(Apply(x), FUNCTIONS[name](x), rtol=tolerance)
        assert branchless.vectorised or not IS_X86  # C's vector math is glibc's, for x86.
    with Apply.use(kernel.name):
        assert Apply(np.float32(np.nan)) == -1


def test_sine_and_cosine_together_are_vectorized(op):
    @op()
    def SinCos(x: Float[...]) -> Float[...]: ...

    assert SinCos.native("KERNEL { *out = sinf(x) + 2 * cosf(x); }").vectorised or not IS_X86
    x = random_floats(99)
    np.testing.assert_allclose(SinCos(x), np.sin(x) + 2 * np.cos(x), atol=1e-6)


def test_dimension_may_be_named_t(op):
    @op()
    def Last(x: Float[..., "T"]) -> Float[...]: ...

    Last.native("KERNEL { x_t last = x[T - 1]; *out = last; }")
    assert Last([[1.0, 2.0]]).tolist() == [2]
