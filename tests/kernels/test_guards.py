"""Kernels match NumPy in the cases where unmodified numba does not."""

import numpy as np
import pytest

import ortlab
from ortlab import CompileError, Float32, Float64, Int64, KernelError

op = ortlab.op(domain="test.guards")
X = np.random.default_rng(0).standard_normal((4, 4))
K = np.array([2, 0, 3, 1])


@op
def Statements(x: Float64["n", "n"], k: Int64["n"]) -> Float64["n", "n"]: ...


def define_function(source):
    namespace = {"np": np, "__name__": __name__}
    exec(source, namespace)
    return namespace.popitem()[1]


def define_kernel(statements):
    source = f"def run_statements(x, k, out):\n    out[:] = x\n    row = out[0]\n    {statements}\n"
    return Statements.kernel(define_function(source))


@pytest.mark.parametrize(
    "statements",
    [
        "row[1:] += row[:-1]; out[1] *= out[1, ::-1]; row += row",
        "out -= out[0]; out[1:] /= out[1:, :1]",
        "out += out.T; transposed = out.T; transposed -= 2 * out; transposed *= out",
        "np.add(row, row[::-1], row); np.negative(out[1, ::-1], out[1])",
        "np.clip(row[::-1], 0.0, 0.5, row); out[1, ::-1].clip(0.0, 0.5, out[1])",
        "row[:] = (k - 2**62 - 2**62) // (k - 1)",
        "out[1, k[:3]] = out[1, 1:]; order = k.copy(); order[order] = k; row[:] = order",
        "out[..., k > 1] = 0; out[k > 2, 1:] = 1",
        "out.flat[-1] = x.flat[k[3] - 3]; row[0] = x[::-1, ::2].flat[-k[2]]",
        "row[0] = (k + 2**62).mean(); row[1] = np.linalg.norm(k * 2**40)",
        "row[:] = np.clip(k, 0.5, 2.5); out[1] = k.clip(x[0], 2)",
        "row[0] = k[3] << k[0] * 32; row[1] = -k[2] >> k[0] * 32; row[2] = k[2] >> -k[3]",
        "row[:] = k << k * 30; out[1] = -k >> k * 32",
        "row[0] = (0 * x[0, 0]) ** -k[2]; row[1] = (0 * x[0, 0]) ** -1; row[2] = x[0, 0] ** -3",
        "small = k.astype(np.uint8); small += 254; small //= 3; small >>= 1; row[:] = small",
    ],
)
def test_result_matches_numpy(statements):
    expected = np.empty_like(X)
    with np.errstate(divide="ignore", over="ignore"):
        define_kernel(statements)(X, K, expected)
    np.testing.assert_allclose(Statements(X, K), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("statements", "error"),
    [
        ("row[:3] += x[0, :2]", ValueError),
        ("row += x", ValueError),
        ("np.exp(x[0], row[:2])", ValueError),
        ("row[k[:3] > 0] = 0", IndexError),
        ("row[0] = x[:, :3][..., k > 0].sum()", IndexError),
        ("row[0] = x.flat[k[2] + 13]", IndexError),
        ("out.flat[-14 - k[2]] = 0", IndexError),
        ("row[0] = 2 ** -k[0]", ValueError),
        ("row[0] = k[0] ** -1", ValueError),
        ("row[:] = k**-k", ValueError),
    ],
)
def test_exception_matches_numpy(statements, error):
    with pytest.raises(error):
        define_kernel(statements)(X, K, np.empty_like(X))
    with pytest.raises(KernelError, match=rf"(?s){error.__name__}.*Line 4"):
        Statements(X, K)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("x += 1", "read-only"),
        ("integers = k.copy(); integers += 0.5", "does not give int64"),
        ("out[x > 0] = 0", "one dimension"),
        ("row[:] = np.clip(k, 0.5, None)", "both bounds"),
    ],
)
def test_unsupported_statement_is_rejected(statements, message):
    with pytest.raises(CompileError, match=rf"(?s)Line 4.*{message}"):
        define_kernel(statements)


def test_numba_exception_message_contains_no_llvm_ir():
    define_kernel("row[:] = [1.0, 2.0]")
    with pytest.raises(KernelError, match=r"ValueError: \.\.\.\n"):
        Statements(X, K)


@pytest.mark.parametrize(
    "statement",
    [
        "out += x",
        "np.exp(out, out)",
        "for i in range(len(x)): out[i] = x[i] ** -2",
        "for i in range(len(x)): out[i] = int(x[i] > 0) << 3",
    ],
)
def test_guarded_code_is_vectorized(statement):
    @op
    def Row(x: Float32[..., "n"]) -> Float32[..., "n"]: ...

    source = f"def compute_row(x, out):\n    {statement}\n"
    assert Row.kernel(define_function(source)).vectorised
