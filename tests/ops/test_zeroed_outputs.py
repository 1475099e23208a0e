"""The outputs and scratch of a Python kernel start as zeros."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, Float32, Int64
from ortlab.compiler.frontend.python.initialization import InitializationAnalysis
from ortlab.compiler.specialization import guess_call_signatures
from tests.ops.support import create_inference_session, make_single_node_model, random_floats


def run_with_iobinding(session, x, out):
    binding = session.io_binding()
    for bind, name, array in ((binding.bind_input, "x", x), (binding.bind_output, "y", out)):
        bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    return out


def assert_prefilled_run_equals(op, x, expected):
    session = create_inference_session(make_single_node_model(op, x))
    for _ in range(2):  # Without bounds checks, the first run works on copies.
        actual = run_with_iobinding(session, x, np.full_like(expected, 77))
        np.testing.assert_array_equal(actual, expected)


@pytest.fixture
def proofs(monkeypatch, tmp_path):
    """The results of `is_written_first` for the kernels that a test builds."""
    results, analyze = [], InitializationAnalysis.is_written_first

    def record_result(self, argument):
        results.append(analyze(self, argument))
        return results[-1]

    monkeypatch.setenv("ORTLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(InitializationAnalysis, "is_written_first", record_result)
    return results


def translate_kernel(kernel):
    """Run the front end alone, which is faster than a build."""
    call_signature = next(iter(guess_call_signatures(kernel.convention.signature)))
    return kernel.generate_llvm_modules(
        kernel.get_specialization(call_signature), kernel._captures[0]
    )


def test_accumulation_passes_check_and_exports(op, tmp_path):
    @op()
    def Histogram(x: Int64["n"]) -> Int64[4]:
        return np.bincount(x % 4, minlength=4)

    @Histogram.kernel
    def count_values(x, out):
        for value in x:
            out[value % 4] += 1

    x, expected = np.array([0, 1, 1, 3]), np.array([1, 2, 0, 1])
    assert_prefilled_run_equals(Histogram, x, expected)
    Histogram.check()
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(ortlab.export(Histogram, tmp_path / "lib.so").path)
    session = onnxruntime.InferenceSession(
        make_single_node_model(Histogram, x).SerializeToString(), options
    )
    np.testing.assert_array_equal(run_with_iobinding(session, x, np.full(4, 77)), expected)


def accumulate_shifted(x, out):
    for i in range(1, len(x)):
        out[i] += x[i - 1]


def accumulate_with_context(x, out, *, ctx):
    ctx.output(0, (5, 6))
    for i in range(1, len(x)):
        out[i] += x[i - 1]


@pytest.mark.parametrize("function", [accumulate_shifted, accumulate_with_context])
@pytest.mark.parametrize("over", ["r", "c"], ids=["contiguous", "strided"])
def test_staged_and_in_place_outputs(op, function, over):
    @op(inplace="x")
    def Shift(x: Float["r", "c"]) -> Float["r", "c"]: ...

    Shift.kernel(function, over=over, boundscheck=over == "r")
    for dtype in (np.float32, np.float16):
        x = random_floats(5, 6, dtype=dtype)
        expected = np.pad(x, [(int(over == "c"), 0), (int(over == "r"), 0)])[:5, :6]
        assert_prefilled_run_equals(Shift, x, expected)
        session = create_inference_session(make_single_node_model(Shift, x))
        for offset in (0, 7):
            memory = np.append(x, np.ones(offset, dtype))
            actual = run_with_iobinding(
                session, memory[:30].reshape(5, 6), memory[offset:].reshape(5, 6)
            )
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("size", ["n", "?k"])
def test_context_output_is_zeroed_once_and_preserves_aliased_input(op, size):
    @op()
    def Shift(x: Float["n"]) -> Float[size]: ...

    def add_shifted(x, *, ctx):
        for i in range(1, len(x)):
            ctx.output(0, x.shape)[i] += x[i - 1]

    def add_shifted_to_parameter(x, out, *, ctx):
        add_shifted(x, ctx=ctx)

    Shift.kernel(add_shifted_to_parameter if size == "n" else add_shifted)
    for dtype in (np.float32, np.float16):
        x, expected = np.arange(1, 6, dtype=dtype), np.arange(5, dtype=dtype)
        assert_prefilled_run_equals(Shift, x, expected)
        np.testing.assert_array_equal(
            run_with_iobinding(create_inference_session(make_single_node_model(Shift, x)), x, x),
            expected,
        )


def test_zeroing_preserves_context_writes_from_other_slices(op):
    @op()
    def Flip(x: Float32[..., 1]) -> Float32[..., 1]: ...

    @Flip.kernel
    def scatter_reversed(x, out, *, ctx):
        ctx.output(0, (500, 1))[499 - int(x[0]), 0] += x[0]

    x = np.arange(500, dtype=np.float32)[:, None]
    assert_prefilled_run_equals(Flip, x, x[::-1].copy())


def test_scratch_starts_as_zeros(op):
    @op()
    def Copy(x: Float32[..., "n"]) -> Float32[..., "n"]: ...

    @Copy.kernel
    def copy_through_scratch(x, out, *, ctx):
        total = ctx.scratch(len(x))
        for i in range(len(x)):
            total[i] += x[i]
            out[i] = total[i]

    assert_prefilled_run_equals(Copy, random_floats(8, 64), random_floats(8, 64))


def test_benchmark_kernels_are_not_zeroed(proofs):
    from benchmarks import ops

    for kernel in (ops.rms_norm, ops.add_layer_norm, ops.softmax, ops.rotary):
        proofs.clear()
        translate_kernel(kernel)
        assert proofs == [True], kernel.name


def test_generated_kernels_are_not_zeroed(op, proofs):
    @op()
    def Roll(x: Float32["n"]) -> Float32["n"]:
        return np.concatenate([x[3:], x[:3]])

    kernel = Roll.compile()
    assert all(proofs)
    assert not any("llvm.memset" in module for module in translate_kernel(kernel))
    for size in (2, 9):
        x = random_floats(size)
        assert_prefilled_run_equals(Roll, x, np.concatenate([x[3:], x[:3]]))


LOOP = "for i in range(m):\n for j in range(n):\n  "
BODIES = {
    LOOP + "out[i, j] = x[i, j]": True,
    LOOP + "if x[i, j] > 0: out[i, j] = 1\n  else: out[i, j] = 2": True,
    LOOP + "if x[i, j] > 99: raise ValueError\n  out[i, j] = 1\n  out[i, j] += 1": True,
    "out[:] = 1\nout[0] += x[0]": True,
    "rows, _ = x.shape\nout[0] = 1\nfor i in range(rows - 1): out[i + 1, :] = 2": True,
    "for i in range(m // 2): out[i] = 1\nfor i in range(m // 2, len(out)): out[i] = 2": True,
    "np.matmul(x, np.ones((n, n), x.dtype), out=out)\nout += 1": True,
    "np.matmul(out, np.ones((n, n), x.dtype), out)": False,
    "for i in range(m): np.matmul(x, np.ones((n, n), x.dtype), out)": False,
    LOOP + "out[i, j] += 1": False,
    LOOP + "if x[i, j] > 0: out[i, j] = 1": False,
    LOOP + "if x[i, j] > 0: continue\n  out[i, j] = 1": False,
    LOOP + "out[i, j] = 1\n  if x[i, j] > 0: break": False,
    LOOP + "out[i, j] = 1\n  if x[i, j] > 0: return": False,
    LOOP + "out[i, j] = 1\n  out[i, j] += out[i, j - 1]": False,
    LOOP + "if x[i, j] > 0: j = 0\n  out[i, j] = 1": False,
    LOOP + "for k in range(int(x[i, j])): out[i, j] = 1": False,
    LOOP + "try: out[i, j] = x[i, j + 1]\n  except Exception: pass": False,
    "for i in range(m):\n try: out[i] = x[i, 1:]\n except Exception: pass": False,
    "for i in range(0, m, 2): out[i] = 1": False,
    "for i in range(m // 2):\n out[i] = 1\n out[i + m // 2] = 2": False,
    "for i in range(m): out[i, i] = 1": False,
    "if x[0, 0] > 99: out[:] = 1": False,
    "row = out[0]\nfirst = row[0]\nout[:] = first": False,
    "target = out if x[0, 0] > 99 else x.copy()\ntarget[:] = 1": False,
}


@pytest.mark.parametrize(("body", "is_provable"), BODIES.items())
def test_zeroing_is_skipped_only_with_a_proof(op, proofs, body, is_provable):
    @op()
    def Fill(x: Float32["m", "n"]) -> Float32["m", "n"]: ...

    namespace = {"np": np}
    exec("def fill_output(x, out, *, m, n):\n " + body.replace("\n", "\n "), namespace)
    Fill.kernel(namespace["fill_output"])
    assert proofs == [is_provable]
    x, expected = random_floats(5, 7), np.zeros((5, 7), np.float32)
    namespace["fill_output"](x, expected, m=5, n=7)
    assert_prefilled_run_equals(Fill, x, expected)


BOUNDS = st.sampled_from(["0", "1", "n // 2", "n - 1", "n"])


@settings(max_examples=12)
@given(st.lists(st.tuples(BOUNDS, BOUNDS, st.sampled_from(["=", "+="])), min_size=1, max_size=3))
def test_random_loops_match_python(loops):
    @ortlab.op(domain="test.random_loops")
    def Fill(x: Float32["n"]) -> Float32["n"]: ...

    lines = [
        f" for i in range({start}, {stop}): out[i] {operator} x[i]"
        for start, stop, operator in loops
    ]
    namespace = {}
    exec("\n".join(["def fill_output(x, out, *, n):", *lines]), namespace)
    Fill.kernel(namespace["fill_output"])
    for size in (1, 7):
        x, expected = random_floats(size), np.zeros(size, np.float32)
        namespace["fill_output"](x, expected, n=size)
        assert_prefilled_run_equals(Fill, x, expected)
