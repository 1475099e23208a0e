"""The main workflow: one signature, kernels in three languages, and real models."""

import math
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import ortlab
from ortlab import Float, Int64, OrtlabError
from ortlab.engine import BatchRecorder, SessionOverrides
from tests.ops.support import (
    KERNEL_LANGUAGES,
    SESSION_FACTORIES,
    make_options,
    make_single_node_model,
    random_floats,
)

CASES = Path(__file__).parents[1] / "cases"

RMS_NORM_C = """
#include <tgmath.h>
KERNEL {
    T total = 0;
    for (int64_t i = 0; i < n; i++) total += x[i] * x[i];
    T scale = 1 / sqrt(total / n + eps);
    for (int64_t i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}
"""


@pytest.fixture(scope="module")
def rms_norm():
    @ortlab.op(domain="test.first")
    def RmsNorm(x: Float[..., "n"], weight: Float["n"], *, eps: float = 1e-6) -> Float[..., "n"]:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    @RmsNorm.kernel
    def python(x, weight, out, *, eps):
        total = 0.0
        for i in range(len(x)):
            total += x[i] * x[i]
        scale = 1 / math.sqrt(total / len(x) + eps)
        for i in range(len(x)):
            out[i] = x[i] * scale * weight[i]

    RmsNorm.native(RMS_NORM_C, flags="-funroll-loops")
    RmsNorm.native(RMS_NORM_C.replace("tgmath.h", "cmath").replace("sqrt", "std::sqrt"), lang="c++")
    return RmsNorm


@pytest.mark.parametrize("language", [*KERNEL_LANGUAGES, "c++"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-12), ("f2", 2e-3)])
def test_each_language_computes_the_op(rms_norm, language, dtype, tolerance):
    x, weight = random_floats(3, 50, 77, dtype=dtype), random_floats(77, dtype=dtype)
    x_float64 = x.astype("f8")
    expected = x_float64 / np.sqrt((x_float64 * x_float64).mean(-1, keepdims=True) + 0.1) * weight
    with rms_norm.use(language):
        for _ in range(2):  # The first run of a native build uses guard pages.
            actual = rms_norm(x, weight, eps=0.1)
            assert actual.dtype == dtype
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("language", ["python", "c"])
def test_compiled_kernels_are_vectorized(rms_norm, language):
    with rms_norm.use(language):
        rms_norm(random_floats(2, 8), random_floats(8), eps=0.25)
    kernel = rms_norm.kernels[language]
    assert kernel.vectorised
    assert "mulps" in kernel.assembly or "fmul" in kernel.assembly


def test_loop_carried_dependency_is_not_vectorized(op):
    @op()
    def Scan(x: Float[..., "n"]) -> Float[..., "n"]: ...

    @Scan.kernel
    def python(x, out):
        state = 0.0
        for i in range(len(x)):
            state = state * 0.5 + x[i]
            out[i] = state

    c = Scan.native("KERNEL { T s = 0; for (int i = 0; i < n; i++) out[i] = s = s / 2 + x[i]; }")
    assert not python.vectorised
    assert not c.vectorised


def test_repr_lists_signature_and_kernels(rms_norm):
    assert repr(rms_norm) == (
        'test.first::RmsNorm(x: Float[..., "n"], weight: Float["n"], *, eps: float = 1e-06)'
        ' -> Float[..., "n"]\nkernels: numpy, python, c, c++ (current)'
    )


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
@pytest.mark.parametrize("name", ["silu_f32", "silu_f16", "searchsorted"])
def test_models_from_pytorch(name, create_session):
    @ortlab.op(domain="com.acme")
    def ScaledSilu(
        x: Float[...], bias: Float[...] | None, *, alpha: float, dims: list[int]
    ) -> Float[...]:
        y = x if bias is None else x + bias
        return np.flip(alpha * y / (1 + np.exp(-y)), dims)

    @ortlab.op(domain="com.acme")
    def SearchSorted(haystack: Float["n"], values: Float[...], *, side: str = "left") -> Int64[...]:
        return np.searchsorted(haystack, values, side)

    arrays = np.load(CASES / f"{name}.npz")
    feeds = {key[3:]: arrays[key] for key in arrays if key.startswith("in_")}
    (expected,) = (arrays[key] for key in arrays if key.startswith("out_"))
    session = create_session(ortlab.load(CASES / f"{name}.onnx"))
    tolerance = 2e-3 if expected.dtype == np.float16 else 1e-6
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=tolerance, strict=True)

    if name == "searchsorted":

        @SearchSorted.kernel
        def bisect(haystack, value, *, side):
            low, high = 0, len(haystack)
            while low < high:
                middle = (low + high) // 2
                if haystack[middle] < value or (side == "right" and haystack[middle] == value):
                    low = middle + 1
                else:
                    high = middle
            return low

        np.testing.assert_array_equal(session.run(None, feeds)[0], expected, strict=True)


@pytest.mark.parametrize("language", ["python", "c"])
def test_batches_run_on_the_pool_without_the_gil(op, language):
    """Each slice blocks until two threads are in the kernel and a Python thread sets a flag."""
    flags = np.zeros(3, np.int64)

    @op()
    def Barrier(x: Int64[...], *, address: int) -> Int64[...]: ...

    if language == "c":
        Barrier.native("""
            KERNEL {
                volatile int64_t *flags = (int64_t *)address;
                flags[x] = 1;
                for (long i = 0; i < 20000000000 && !flags[2]; i++);
                *out = flags[2];
            }""")
    else:

        @Barrier.kernel
        def wait_for_flag(x, *, ctx):
            for _ in range(50_000_000):
                ctx.scratch(1)  # A call, so that the flag is read again.
                if flags[2]:
                    break
            return flags[2]

    def set_release_flag():
        while language == "c" and not flags[:2].all():
            time.sleep(0.001)
        time.sleep(0.2)
        flags[2] = 1

    x, recorder = np.arange(2), BatchRecorder(8)
    session = ortlab.Session(
        make_single_node_model(Barrier, x, address=flags.ctypes.data),
        make_options(intra_op_num_threads=2),
    )
    loaded_session = session.load_session(
        overrides=SessionOverrides(batch_count=2, recorder=recorder)
    )
    threading.Thread(target=set_release_flag, daemon=True).start()
    assert loaded_session.run(None, {"x": x})[0].tolist() == [1, 1]
    batches = recorder.drain_records()
    assert sorted(batches[["begin", "end"]].tolist()) == [(0, 1), (1, 2)]
    assert len(set(batches["thread"])) == 2


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
@pytest.mark.parametrize("language", ["numpy", "python"])
def test_exception_propagates_and_session_stays_usable(op, language, create_session):
    def require_nonnegative(x):
        if x.min() < 0:
            raise ValueError("negative input")

    @op()
    def Validated(x: Float["n"]) -> Float["n"]:
        require_nonnegative(x)
        return x + 1

    if language == "python":

        @Validated.kernel
        def fast(x, out):
            require_nonnegative(x)
            out[:] = x + 1

    x = np.ones(3, np.float32)
    session = create_session(make_single_node_model(Validated, x))
    with pytest.raises(OrtlabError if create_session is ortlab.Session else Exception) as caught:
        session.run(None, {"x": -x})
    for fragment in (
        "node 'it'",
        "ValueError: negative input",
        "in require_nonnegative",
        'raise ValueError("negative input")',
    ):
        assert fragment in str(caught.value)
    if language == "numpy" and create_session is ortlab.Session:
        assert isinstance(caught.value.__cause__, ValueError)
    assert session.run(None, {"x": x})[0].tolist() == [2, 2, 2]


def test_direct_call_accepts_lists_scalars_and_keywords(op):
    @op()
    def Scale(x: Float[...], by: Float[...], shift: Float[...] | None = None) -> Float[...]:
        return x * by + (0 if shift is None else shift)

    x = np.arange(3, dtype=np.float16)
    np.testing.assert_array_equal(Scale(x, 2), x * 2, strict=True)
    np.testing.assert_array_equal(Scale(x, shift=[1, 1, 1], by=0.5), x / 2 + 1, strict=True)
    np.testing.assert_array_equal(
        Scale(x.astype(">f4")[::-1], 2), np.float32([4, 2, 0]), strict=True
    )
    with pytest.raises(OrtlabError, match="`by` is float64 but `x` is float16"):
        Scale(x, np.ones(3))
    with pytest.raises(OrtlabError, match="`by` is missing"):
        Scale(x)
    with pytest.raises(OrtlabError, match="no attribute `sift`"):
        Scale(x, 2, sift=1)
    with pytest.raises(OrtlabError, match="complex128"):
        Scale(x * 1j * np.ones(3), 2)
