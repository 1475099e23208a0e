"""IOBinding may bind inputs and outputs to overlapping memory. Results are as if it had not."""

import numpy as np
import pytest

from ortlab import Float
from tests.ops.support import KERNEL_LANGUAGES, create_inference_session, make_model, random_floats

SHAPE = (70, 30)
SIZE = SHAPE[0] * SHAPE[1]
# The offsets of two inputs and two outputs in one array. Only the outputs must be disjoint.
OFFSETS = [
    (0, SIZE, 0, 2 * SIZE),
    (0, SIZE, 2 * SIZE, 0),
    (0, SIZE, 0, SIZE),
    (0, SIZE, SIZE, 0),
    (0, 0, 0, SIZE),
    (0, SIZE, 1, SIZE + 1),
    (7, SIZE + 7, SIZE, 0),
    (0, 40, SIZE + 20, 20),
]


def check_overlaps(op, dtype, compute_expected):
    example = np.empty(SHAPE, dtype)
    node = op.node(["a", "b"], ["c", "d"])
    session = create_inference_session(make_model([node], dict.fromkeys("ab", example), ["c", "d"]))
    for offsets in OFFSETS * 2:  # The first run of a C kernel works on copies.
        memory = random_floats(3 * SIZE, dtype=dtype)
        a, b, c, d = (memory[offset : offset + SIZE].reshape(SHAPE) for offset in offsets)
        expected = compute_expected(a.copy(), b.copy())
        binding = session.io_binding()
        for name, array in zip("abcd", (a, b, c, d), strict=True):
            bind = binding.bind_input if name in "ab" else binding.bind_output
            bind(name, "cpu", 0, dtype, SHAPE, array.ctypes.data)
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal((c, d), expected, err_msg=str(offsets))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("language", [*KERNEL_LANGUAGES, "context"])
def test_outputs_that_overlap_inputs(op, language, dtype):
    @op()
    def Mix(
        a: Float[..., "n"], b: Float[..., "n"], *, ctx
    ) -> tuple[Float[..., "n"], Float[..., "n"]]:
        if language != "context":
            return b[..., ::-1], a
        ctx.output(0, a.shape)[:] = b[..., ::-1]
        ctx.output(1, a.shape)[:] = a

    def python_kernel(a, b, c, d):
        for i in range(len(a)):
            c[i] = b[-1 - i]
            d[i] = a[i]

    if language == "python":
        Mix.kernel(python_kernel)
    elif language == "c":
        Mix.native("KERNEL { for (int i = 0; i < n; i++) out0[i] = b[n - 1 - i], out1[i] = a[i]; }")
    check_overlaps(Mix, dtype, lambda a, b: (b[..., ::-1], a))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("language", ["numpy", "c"])
def test_an_alias_output_that_overlaps_another_input(op, language, dtype):
    @op(alias={"a": "out0"})
    def Pass(a: Float["m", "n"], b: Float["m", "n"]) -> tuple[Float["m", "n"], Float["m", "n"]]:
        return a, np.maximum(a, b)

    if language == "c":
        Pass.native(
            "KERNEL { for (int i = 0; i < m * n; i++) out1[i] = a[i] > b[i] ? a[i] : b[i]; }"
        )
    check_overlaps(Pass, dtype, lambda a, b: (a, np.maximum(a, b)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_two_alias_outputs_of_unknown_shape(op, dtype):
    @op(alias={"a": "out0", "b": "out1"})
    def Both(a: Float["m", "n"], b: Float["m", "n"]) -> tuple[Float["?j", "n"], Float["?k", "n"]]:
        return a, b

    check_overlaps(Both, dtype, lambda a, b: (a, b))
