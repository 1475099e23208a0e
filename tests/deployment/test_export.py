"""An exported library behaves like the in-process kernels."""

import ctypes
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import DType, ExportError, Float, Float32, Float64, Int64, Number, String, Tensor
from ortlab.binding.c_initializers import STANDALONE_DIRECTORY
from ortlab.engine.single_op import OpInvocation
from tests.deployment.support import (
    assert_export_matches,
    create_inference_session,
    parse_model,
    random,
    random_floats,
    run_exported,
)
from tests.support import require_dependency

op = ortlab.op(domain="shipped")
HAS_AVX2 = " avx2" in Path("/proc/cpuinfo").read_text()
TABLE = np.arange(200.0, 100.0, -1)[40:10:-3]


@pytest.fixture
def export(tmp_path):
    """Export from x86-64-v3 up where possible; test_hosts.py covers the lower levels."""
    baseline = "x86-64-v3" if HAS_AVX2 else None

    def export_library(sources, name="lib.so"):
        return ortlab.export(sources, tmp_path / name, baseline=baseline)

    return export_library


def define_scale_op(name, factor, domain="shipped"):
    @ortlab.op(domain=domain, name=name)
    def Scale(x: Float32[...]) -> Float32[...]: ...

    Scale.native(f"KERNEL {{ *out = x * {factor}; }}")
    return Scale


def test_every_float_type_optional_inputs_and_shape_checks(export):
    @op
    def Affine(
        x: Float[..., "n"], w: Float["n"], b: Float["n"] | None = None
    ) -> Float[..., "n"]: ...

    @Affine.kernel
    def transform_row(x, w, b, out):
        for i in range(len(x)):
            out[i] = x[i] * w[i] if b is None else math.tanh(x[i] + b[i])

    library = export(Affine)
    assert os.fspath(library) == library.path
    assert len(library.builds["shipped::Affine"]) == 4
    for dtype in (np.float16, np.float32, np.float64):
        x, w = random_floats(300, 2, 67, dtype=dtype), random_floats(67, dtype=dtype)
        assert_export_matches(library, Affine, x, w)
        assert_export_matches(library, Affine, x, w, w)
        assert_export_matches(library, Affine, x[:0], w)
    with pytest.raises(ortlab.SignatureError) as in_process:
        Affine(random_floats(2, 3), random_floats(4))
    with pytest.raises(Exception, match="does not fit") as exported:
        run_exported(library, Affine, random_floats(2, 3), random_floats(4))
    assert str(in_process.value) in str(exported.value)
    mixed = parse_model(
        "g (float[3] x, float16[3] w) => (y) { y = shipped.Affine(x, w) }", "shipped"
    )
    with pytest.raises(Exception, match="`w` is float16 but `x` is float32"):
        create_inference_session(mixed, library)

    model = parse_model(
        "g (float[N, 67] x, float[67] w) => (z) { y = shipped.Affine(x, w) z = Shape(y) }",
        "shipped",
    )
    assert create_inference_session(model, library).get_outputs()[0].shape == [2]
    invocation = OpInvocation.from_arguments(
        Affine.definition, [random_floats(999, 67), random_floats(67)], {}
    )
    session = create_inference_session(invocation.build_model(), library)
    with ThreadPoolExecutor(4) as pool:
        for [result] in pool.map(lambda _: session.run(None, invocation.feeds), range(40)):
            np.testing.assert_equal(result, Affine(*invocation.inputs))


@pytest.mark.parametrize("language", ["python", "c"])
def test_attributes_of_every_kind(export, language):
    @op
    def Echo(
        x: Float64[()],
        *,
        n: int = 8,
        real: float = 1 / 3,
        flag: bool = True,
        maybe: int | None = None,
        reals: list[float] = (0.1, 0.7),
        flags: list[bool] = (),
        table: np.ndarray = np.float32([2, 5]),  # noqa: B008
        mode: str = "plain",
        unread: list[str] = ("a",),
    ) -> Float64["n"]: ...

    if language == "c":
        Echo.native("""#include <string.h>
        KERNEL {
            double all[] = {real, flag, has_maybe ? maybe : -1, reals[reals_count - 1],
                flags_count ? flags[flags_count - 1] : -1, table[1], !strcmp(mode, "plain")};
            for (int i = 0; i < 9; i++) if (i < n) out[i] = i < 7 ? all[i] : x;
        }""")
    else:

        @Echo.kernel
        def echo_attributes(x, out, *, real, flag, maybe, reals, flags, table, mode):
            out[:] = x
            out[0], out[1], out[3], out[5] = real, flag, reals[-1], table[1]
            out[2] = -1 if maybe is None else maybe
            out[4] = flags[-1] if len(flags) else -1
            out[6] = mode == "plain"

    x = np.float64(2)
    Echo(x, mode='q"\\é')
    library = export([Echo])
    for attributes in (
        {},
        {"n": 9, "real": 0.1, "flag": False, "maybe": -(2**62)},
        {"reals": [1, 2, 0.3], "flags": [False, False, True], "unread": ["b"]},
        {"table": np.float16([1, 0.3]), "mode": 'q"\\é'},
    ):
        assert_export_matches(library, Echo, x, **attributes)
    if language == "python":
        with pytest.raises(Exception, match=r"no build for \(.*mode='other'\).*\n.*mode='plain'"):
            run_exported(library, Echo, x, mode="other")
    for invalid_attribute in ("real = 1", "flag = 2", "reals = [1, 2]", "n = 1.5", "maybe = [1]"):
        model = parse_model(
            f"g (double x) => (y) {{ y = shipped.Echo<{invalid_attribute}>(x) }}", "shipped"
        )
        with pytest.raises(Exception, match=f"attribute `{invalid_attribute.split()[0]}` must be"):
            create_inference_session(model, library)


def test_any_float_attribute_reads_as_in_the_notebook(export):
    @op
    def Reals(x: Float64["n"], *, values: list[float]) -> Float64["n"]:
        return np.array(values)

    bits = random.integers(0, 2**32, 3000, np.uint32).view(np.float32)
    edges = [0, -0.0, np.inf, np.nan, np.finfo(np.float32).max]
    values = [*bits.tolist(), *(2.0 ** np.arange(-149, 128)), *edges]
    x = np.zeros(len(values))
    expected = Reals(x, values=values)
    Reals.native("KERNEL { for (int64_t i = 0; i < n; i++) out[i] = values[i]; }")
    library = export(Reals)
    np.testing.assert_equal(run_exported(library, Reals, x, values=values), expected)
    with pytest.raises(Exception, match="attribute `values` has no default"):
        create_inference_session(
            parse_model("g (double[1] x) => (y) { y = shipped.Reals(x) }", "shipped"), library
        )


def test_model_export_builds_only_its_node_signatures(export):
    @op
    def Total(*xs: Number[...]) -> Number[...]: ...

    @Total.kernel
    def add_inputs(xs):
        result = xs[0]
        for value in xs[1:]:
            result += value
        return result

    @op
    def Convert(x: Number[...], *, to: DType) -> Tensor.of("to")[...]: ...

    Convert.native("KERNEL { *out = x; }")
    model = parse_model(
        """g (int32[N] x, bool c) => (double[N] y) {
            a = shipped.Total(x, x, x, x, x, x)
            b = shipped.Convert<to = 11>(a)
            y = If(c) <then_branch = t () => (double[N] p) { p = shipped.Total(b, b) },
                       else_branch = e () => (double[N] q) { q = Identity(b) }>
        }""",
        "shipped",
    )
    original = model.SerializeToString()
    library = export(model)
    assert model.SerializeToString() == original
    assert [len(keys) for keys in library.builds.values()] in ([2, 1], [1, 2])
    feeds = {"x": np.int32([1, 2]), "c": np.array(True)}
    assert create_inference_session(model, library).run(None, feeds)[0].tolist() == [12, 24]
    with pytest.raises(Exception, match=r"Total: this library has no build for \(xs: float32"):
        run_exported(library, Total, random_floats(2))


def test_unknown_ranks_dynamic_shapes_and_captured_arrays(export):
    @op
    def Lookup(x: Int64) -> tuple[Float64["?k"], Int64[()]]: ...

    @Lookup.kernel
    def look_up(x):
        flat = x.reshape(x.size)
        return TABLE[flat[flat >= 0]], x.ndim

    model = parse_model("g (int64[A, B] x) => (y, r) { y, r = shipped.Lookup(x) }", "shipped")
    library = export(model)
    assert_export_matches(library, Lookup, np.array([[0, -1], [9, 3]]))
    with pytest.raises(Exception, match="no build for `x` of rank 3"):
        run_exported(library, Lookup, np.array([[[0]]]))
    with open(library, "rb") as file:
        content = file.read()
    assert TABLE[0].tobytes() in content
    assert np.float64(TABLE[0] + 1).tobytes() not in content


def test_kernel_errors_keep_message_and_source_line(export):
    @op
    def Checked(x: Float32["n"], index: Int64[()]) -> Float32[()]: ...

    @Checked.kernel
    def read_checked(x, index):
        if index < 0:
            raise ValueError("negative index")
        return x[index] + np.argmax(x[:index]) + np.sort(x)[0]

    @op
    def Throws(x: Float32[...]) -> Float32[...]: ...

    Throws.native(
        '#include <stdexcept>\nKERNEL { if (x < 0) throw std::runtime_error("below"); '
        "if (x > 9) exit(3); *out = x; }",
        lang="c++",
    )
    library = export([Checked, Throws])
    for index in (-1, 7, 0):
        with pytest.raises(ortlab.KernelError) as in_process:
            Checked(random_floats(3), index)
        with pytest.raises(Exception, match="kernel `read_checked` of Checked") as exported:
            run_exported(library, Checked, random_floats(3), index)
        message, _, line = str(in_process.value).split("\n")
        assert message in str(exported.value)
        assert line in str(exported.value)
    for x, message in ((-1.0, 'a C\\+\\+ exception, "below"'), (10.0, r"exit\(3\) was called")):
        with pytest.raises(Exception, match=message):
            run_exported(library, Throws, x)
    assert_export_matches(library, Checked, random_floats(3), 2)


def test_context_api_inplace_and_alias(export):
    @ortlab.op(domain="shipped", inplace="x")
    def Doubled(x: Float32["n"]) -> Float32["n"]: ...

    Doubled.native("""
    typedef struct { const float *x; float *out; } job;
    static void run_item(int64_t i, void *data) { ((job *)data)->out[i] = 2 * ((job *)data)->x[i]; }
    KERNEL {
        job *data = ortlab_scratch(ctx, sizeof *data);
        *data = (job){x, out};
        ortlab_log(ctx, "%d", 1);
        ortlab_parallel_for(ctx, run_item, n, 4, data);
    }""")

    @ortlab.op(domain="shipped", alias="x")
    def Column(x: Float32["n"]) -> Float32["n", 1]: ...

    Column.native("KERNEL {}")
    model = parse_model(
        """g (float[N] x) => (y) {
            a = Neg(x)  b = shipped.Doubled(a)  c = shipped.Column(b)  y = Neg(c)
        }""",
        "shipped",
    )
    x = random_floats(1000)
    np.testing.assert_equal(
        create_inference_session(model, export(model)).run(None, {"x": x})[0], 2 * x[:, None]
    )


def test_numpy_reference_is_compiled_and_stays_current(export):
    @op
    def Norm(x: Float32[..., "n"], *, eps: float = 1e-3) -> Float32[..., "n"]:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)

    library, x = export(Norm), random_floats(3, 50)
    assert list(Norm.kernels) == ["numpy"]
    np.testing.assert_allclose(run_exported(library, Norm, x, eps=2), Norm(x, eps=2), rtol=1e-5)


def test_fused_groups_run_as_kernels(export):
    builtin_model = parse_model(
        """g (float[N, 64] x, float[64] w) => (float[N, 64] y) {
            a = Mul(x, w)  b = Sin(a)  c = Mul(b, b)  d = Div(c, w)  y = Add(x, d)
        }"""
    )
    fused, feeds = ortlab.fuse(builtin_model), {"x": random_floats(9, 64), "w": random_floats(64)}
    library = export(fused)
    [expected] = create_inference_session(builtin_model).run(None, feeds)
    del fused.functions[:]  # Only the library can now run the fused node.
    np.testing.assert_allclose(
        create_inference_session(fused, library).run(None, feeds)[0], expected, atol=1e-5
    )


def test_tuning_is_exported(export):
    Sized = define_scale_op("Sized", 1)
    small, large = Sized.kernels["c"], Sized.native("KERNEL { *out = -x; }", "large")
    Sized.definition.binding.set_current_kernels(
        [large], [ortlab.registry.KernelChoice(range(10), small, 1)]
    )
    library = export(Sized)
    assert run_exported(library, Sized, np.ones(9, np.float32))[0] == 1
    assert run_exported(library, Sized, np.ones(10, np.float32))[0] == -1


def test_multiple_libraries_share_a_domain(export):
    first, second = (
        export(define_scale_op("Twice", 2), "a.so"),
        export(define_scale_op("Thrice", 3), "b.so"),
    )
    model = parse_model(
        "g (float[1] x) => (y) { a = shipped.Twice(x) y = shipped.Thrice(a) }", "shipped"
    )
    assert (
        create_inference_session(model, first, second, first).run(None, {"x": np.float32([1])})[0]
        == 6
    )
    with pytest.raises(Exception, match="already have shipped::Twice from another library"):
        create_inference_session(model, first, export(define_scale_op("Twice", 4), "c.so"))


def test_exporting_over_a_loaded_library(export):
    sessions = []
    for factor in (2, 3, 4):
        Again = define_scale_op("Again", factor)
        invocation = OpInvocation.from_arguments(Again.definition, [1.0], {})
        sessions.append(create_inference_session(invocation.build_model(), export(Again)))
    assert [session.run(None, invocation.feeds)[0] for session in sessions] == [2, 3, 4]


def test_export_uses_current_captured_values(export):
    @op
    def Shifted(x: Float32[...]) -> Float32[...]: ...

    shift = 1.0
    Shifted.kernel(lambda x: x + shift)
    shift = 5.0
    assert run_exported(export(Shifted), Shifted, 1.0) == 6


def generate_rejected_ops():
    def define_op(name):
        @ortlab.op(domain="rejected", name=name)
        def Any(x: Float32["n"]) -> Float32["n"]: ...

        return Any

    yield define_op("Bare"), "no kernel.*`.kernel`"

    yield (
        define_scale_op("Identity", 2, "rejected"),
        "treat it as the built-in Identity.*another name",
    )

    @ortlab.op(domain="rejected")
    def Upper(x: String[...]) -> String[...]:
        return np.char.upper(x)

    yield Upper, "(?s)`x` holds strings.*NumPy body.*UInt8"

    @ortlab.op(domain="rejected")
    def Eigen(x: Float32["n", "n"]) -> Float32["n"]:
        return np.linalg.eigvalsh(x)

    yield Eigen, r"(?s)NumPy body, which cannot be compiled.*@Eigen\.kernel"

    Noisy = define_op("Noisy")

    @Noisy.kernel
    def fill_random(x, out):
        out[:] = np.random.random()

    yield Noisy, "kernel `fill_random` needs random numbers.*input"

    Foreign, cosine = define_op("Foreign"), ctypes.CDLL("libm.so.6").cos
    cosine.argtypes, cosine.restype = [ctypes.c_double], ctypes.c_double

    @Foreign.kernel
    def call_libm(x, out):
        out[0] = cosine(np.float64(x[0]))

    yield Foreign, "scipy or ctypes"

    @ortlab.op(domain="rejected")
    def Words(x: Float32[...], *, words: list[str]) -> Float32[...]: ...

    Words.native("KERNEL { *out = words_count; }")
    yield Words, "list of strings"


def test_export_errors_name_op_cause_and_fix(export, tmp_path):
    (tmp_path / "lib.so").write_text("unchanged")
    for rejected_op, reason in generate_rejected_ops():
        with pytest.raises(ExportError, match=reason) as error:
            export(rejected_op)
        assert str(error.value).startswith(f"Cannot export rejected::{rejected_op.__name__}: ")
        assert "still runs" not in str(error.value)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["unchanged"]


def test_intrinsics_need_a_baseline(export, tmp_path):
    require_dependency(HAS_AVX2, "needs AVX2")

    @op
    def Eight(x: Float32[..., 8]) -> Float32[..., 8]: ...

    Eight.native(
        "#include <immintrin.h>\n"
        "KERNEL { _mm256_storeu_ps(out, _mm256_sqrt_ps(_mm256_loadu_ps(x))); }"
    )
    with pytest.raises(ExportError, match='baseline="x86-64-v3"'):
        ortlab.export(Eight, tmp_path / "lib.so")
    assert_export_matches(export(Eight), Eight, random_floats(3, 8) ** 2)


def test_library_that_fails_to_load_is_removed(export, tmp_path):
    Fatal = define_scale_op("Fatal", 1)
    Fatal.native(f"""#include <unistd.h>
    __attribute__((constructor)) static void trap_in_child(void) {{
        if (getpid() != {os.getpid()}) __builtin_trap();
    }}
    KERNEL {{ *out = x; }}""")
    with pytest.raises(ExportError, match="does not load in a fresh process"):
        export(Fatal)
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_are_rejected(tmp_path):
    Unscaled = define_scale_op("Plain", 1)
    NewerVersion = ortlab.op(domain="shipped", name="Plain", version=2)(_return_input)
    builtin_model = parse_model("g (float[1] x) => (y) { y = Neg(x) }")
    onnx.save(builtin_model, tmp_path / "model.onnx")
    for sources, name, message in (
        ([], "lib.so", "Nothing to export"),
        (builtin_model, "lib.so", "Nothing to export"),
        ([Unscaled, NewerVersion], "lib.so", "two versions"),
        (Unscaled, "model.onnx", "must have `.so`"),
        (Unscaled, "absent/lib.so", "directory does not exist"),
        (Unscaled, ".", "it is a directory"),
    ):
        with pytest.raises(ExportError, match=message):
            ortlab.export(sources, tmp_path / name)
    with pytest.raises(ExportError, match="baseline must be one of"):
        ortlab.export(Unscaled, tmp_path / "lib.so", baseline="pentium")


def _return_input(x: Float32[...]) -> Float32[...]:
    return x


def test_reshape_strides_match_numpy(tmp_path):
    library_path = tmp_path / "helpers.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", STANDALONE_DIRECTORY / "numba_helpers.c", "-o", library_path],
        check=True,
    )
    reshape = ctypes.CDLL(library_path).numba_attempt_nocopy_reshape

    def to_int64_array(values):
        return (ctypes.c_int64 * len(values))(*values)

    shapes = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 1, 6), (1, 3, 2, 4, 1), (4, 3, 2)]
    for old_shape in shapes:
        for order in "CF":
            array = np.arange(24).reshape(old_shape, order=order)
            for new_shape in shapes:
                strides, size = to_int64_array(new_shape), ctypes.c_int64
                succeeded = reshape(
                    *(size(array.ndim), to_int64_array(old_shape), to_int64_array(array.strides)),
                    *(size(len(new_shape)), to_int64_array(new_shape), strides, size(8)),
                )
                assert bool(succeeded) == np.shares_memory(array, array.reshape(new_shape))
                if succeeded:
                    view = np.lib.stride_tricks.as_strided(array, new_shape, list(strides))
                    np.testing.assert_equal(view, array.reshape(new_shape))
