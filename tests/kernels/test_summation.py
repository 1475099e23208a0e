"""float32 sums stay within 1e-5 of their float64 value, however many terms they have."""

import numpy as np
import pytest

import ortlab
from ortlab import Float32

ELEMENT_COUNT = 50_000_000


def define_op(source, **options):
    @ortlab.op(domain="test.summation")
    def Reduce(x: Float32["n"]) -> Float32[()]: ...

    namespace = {"np": np, "__name__": __name__}
    exec("def reduce_vector(x):\n    total = 0.0\n    " + source.replace("\n", "\n    "), namespace)
    return Reduce, Reduce.kernel(**options)(namespace["reduce_vector"])


@pytest.fixture(scope="module")
def vector():
    """A short period makes the rounding errors systematic. The mean is 0.2."""
    return np.tile(np.float32([0.1, 0.3]), ELEMENT_COUNT // 2)


MEANS = [
    "return x.sum() / len(x)",
    "return x.mean()",
    "return x @ x / len(x) * 4",
    "return (x @ x.reshape(-1, 1))[0] / len(x) * 4",
    "return x.var() * 20",
    "return np.std(x) * 2",
    "return np.nanmean(x)",
    "return x.sum(axis=0) / len(x)",
    "return np.sum(x, -1) / len(x)",
    "return x.reshape(2, -1).sum(axis=1)[1] / len(x) * 2",
    "return x.reshape(-1, 10)[:, :4].mean()",
    "for value in x: total += value\nreturn total / len(x)",
    "for i in range(len(x)): total -= x[-1 - i]\nreturn -total / len(x)",
    "for i in range(len(x)):\n    if x[i] > 0.2: total += x[i]\nreturn total / len(x) / 0.75",
    "for row in x.reshape(10**7, -1):\n    for v in row: total += v\nreturn total / len(x)",
    "for row in x.reshape(-1, 50): total += row.sum()\nreturn total / len(x)",
    "for value in x:\n    if value < 0: break\n    total += value\nreturn total / len(x)",
]


@pytest.mark.parametrize("source", MEANS)
def test_long_sum_is_accurate(source, vector):
    op, _ = define_op(source)
    assert op(vector) == pytest.approx(0.2, rel=1e-5)


def test_exact_keeps_user_loop_in_float32_and_library_sum_accurate(vector):
    op, _ = define_op("for value in x: total += value\nreturn total", exact=True)
    assert op(vector[:100_000]) == np.cumsum(vector[:100_000])[-1]
    op, _ = define_op("return x.mean()", exact=True)
    assert op(vector) == pytest.approx(0.2, rel=1e-5)


def test_blocks_visit_each_element_once():
    op, kernel = define_op(
        "total, peak, count = x[0], x[0], 0\n"
        "for i in range(1, len(x)):\n"
        "    total += x[i] - 2 * x[i - 1]\n"
        "    peak = max(peak, x[i] * i)\n"
        "    count += x[i] > 0\n"
        "return total + peak + count"
    )
    random = np.random.default_rng(0)
    for length in (1, 2, 4096, 4097, 4098, 8193, 10_000, 2**18 + 1, 2**18 + 2, 300_001):
        x = random.integers(-5, 6, length)  # Exact in any order.
        peak = (x * np.arange(length))[1:].max(initial=x[0])
        assert op(x.astype(np.float32)) == x.sum() - 2 * x[:-1].sum() + peak + (x[1:] > 0).sum()
    assert kernel.vectorised


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 4096), (0, 4097), (9000, 9001), (9000, 3), (3, -9000), (5, 9999)]
)
@pytest.mark.parametrize("step", [1, 3])
def test_blocking_preserves_trip_count_of_do_while_loop(start, stop, step):
    op, _ = define_op(
        "i, stop = int(x[0]), int(x[1])\n"
        "while True:\n"
        "    total += x[i + 2]\n"
        f"    i += {step}\n"
        "    if i >= stop: return total"
    )
    x = np.random.default_rng(0).integers(-5, 6, 10_002).astype(np.float32)
    x[:2] = start, stop
    assert op(x) == x[2:][start : max(stop, start + 1) : step].sum()


@pytest.mark.parametrize("shape", [(1, -1), (-1, 5), (-1, 4000)])
def test_generated_kernel_is_accurate(shape, vector):
    @ortlab.op(domain="test.summation")
    def Mean(x: Float32["m", "n"]) -> Float32[()]:
        return x.mean()

    Mean.compile()
    assert Mean(vector.reshape(shape)) == pytest.approx(0.2, rel=1e-5)
