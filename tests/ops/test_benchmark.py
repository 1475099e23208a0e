import time

import numpy as np
import pytest
from onnx import helper

from ortlab import Float, OrtlabError
from tests.ops.support import make_model, random_floats

X, BIAS = random_floats(8, 16), random_floats(16)


@pytest.fixture
def shift(op):
    @op()
    def Shift(x: Float[..., "n"], bias: Float["n"]) -> Float[..., "n"]:
        time.sleep(0.003)
        return x + bias

    Shift.native("KERNEL { for (int i = 0; i < n; i++) out[i] = x[i] + bias[i]; }")
    return Shift


def test_benchmark_over_sizes_and_threads_against_a_baseline_model(shift):
    model = make_model([helper.make_node("Add", "ab", "y")], {"a": ("f4", None), "b": BIAS}, "y")
    result = shift.benchmark(X, BIAS, sizes=[16, 1600], threads=[1, 2], against=model)
    assert [(row.kernel, row.shape, row.threads) for row in result.rows] == [
        (kernel, shape, threads)
        for shape in ((1, 16), (100, 16))
        for threads in (1, 2)
        for kernel in ("stock model", "numpy", "c")
    ]
    assert all(row.seconds >= 0.003 for row in result.rows if row.kernel == "numpy")
    assert "against stock model" in str(result) and len(str(result).splitlines()) == 13
    bundle = result._repr_mimebundle_()
    assert bundle["text/plain"] == "Benchmark of Shift: stock model, numpy, c"
    assert bundle["image/png"].startswith("iVBOR")


def test_benchmark_against_several_models_uses_one_time_unit(shift):
    models = {
        op_type: make_model(
            [helper.make_node(op_type, "ab", "y")], {"a": ("f4", None), "b": BIAS}, "y"
        )
        for op_type in ("Add", "Sum")
    }
    result = shift.benchmark(X, BIAS, against=models)
    assert [row.kernel for row in result.rows] == ["Add", "Sum", "numpy", "c"]
    axes = result.to_figure().axes[1]
    slowest = max(row.seconds for row in result.rows)
    assert axes.get_xlabel() == "ms a run"
    assert max(bar.get_width() for bar in axes.patches) == pytest.approx(1000 * slowest)


def test_use_accepts_a_kernel_unless_it_has_been_replaced(shift):
    old_kernel = shift.kernels["c"]
    shift.use("numpy")
    with shift.use(old_kernel):
        assert "c (current)" in repr(shift)
    shift.native(old_kernel.source)
    with pytest.raises(OrtlabError, match="`c` has been replaced"):
        shift.use(old_kernel)


def test_benchmark_over_a_named_size(shift):
    assert [row.shape for row in shift.benchmark(X, BIAS, sizes={"n": [3, 40]}).rows] == [
        (8, 3)
    ] * 2 + [(8, 40)] * 2
    for options, message in (
        ({"sizes": {"m": [1]}}, "no input has the size 'm'"),
        ({"sizes": [0]}, "positive"),
        ({"sizes": 1000}, "takes lists"),
        ({"sizes": {"n": 64}}, "takes lists"),
        ({"threads": 0}, "positive"),
        ({"against": {"c": b""}}, "a kernel's name"),
    ):
        with pytest.raises(OrtlabError, match=message):
            shift.benchmark(X, BIAS, **options)


def test_tune_selects_by_size_among_kernels_that_pass(op, capsys):
    @op()
    def Same(x: Float["n"]) -> Float["n"]: ...

    template = """#include <unistd.h>
    KERNEL {{ if ({slow}) usleep(20000); ortlab_log(ctx, "{name}"); for (int i = 0; i < n; i++) out[i] = x[i] {suffix}; }}"""
    for name, slow_condition, suffix in (
        ("small", "n == 9000", ""),
        ("large", "n == 10", ""),
        ("wrong", "0", "+ 1"),
    ):
        Same.native(template.format(name=name, slow=slow_condition, suffix=suffix), name=name)
    tuning = Same.tune(random_floats(10), sizes={"n": [10, 9000]})
    assert [(pick.elements, pick.kernel) for pick in tuning.picks] == [
        (10, "small"),
        (9000, "large"),
    ]
    assert list(tuning.rejected) == ["wrong"]
    assert (
        tuning._repr_mimebundle_()["text/plain"]
        == "Tuned Same for 2 sizes; wrong was left out: it fails the check"
    )
    capsys.readouterr()
    for size in (0, 200, 400, 100_000, 5):
        np.testing.assert_array_equal(Same(random_floats(size)), random_floats(size))
    Same.use("large"), Same(random_floats(5))
    assert capsys.readouterr().out.split()[1::2] == [
        "small",
        "small",
        "large",
        "large",
        "small",
        "large",
    ]


def test_tune_tries_batch_counts(shift):
    picks = shift.tune(random_floats(4096, 16), BIAS).picks
    assert len(picks) == 4 and {pick.kernel for pick in picks} == {"c"}
    np.testing.assert_array_equal(shift(X, BIAS), X + BIAS)
