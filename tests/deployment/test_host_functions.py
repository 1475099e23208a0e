"""An exported library runs `setup` and shape functions as compiled code."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import ortlab
from ortlab import ExportError, Float, Float32, Int64, UInt32
from ortlab.compiler.targets import get_host_target
from tests.deployment.support import (
    assert_export_matches,
    create_inference_session,
    parse_model,
    random_floats,
    run_exported,
)
from tests.deployment.test_hosts import (
    X,
    assert_output_matches,
    build_host,
    get_emulator_command,
    run_host,
)

op = ortlab.op(domain="hosted")
OFFSETS = np.arange(3, dtype=np.float32)


class Prepared(NamedTuple):
    columns: np.ndarray
    column_count: int


@pytest.fixture
def export(tmp_path):
    """Export for the highest CPU level that this machine is certain to have."""
    levels = [level.name for level in get_host_target().get_levels()]
    with open("/proc/cpuinfo") as file:
        baseline = "x86-64-v3" if " avx2" in file.read() else levels[0]
    return lambda sources: ortlab.export(sources, tmp_path / "lib.so", baseline=baseline)


def test_setup_state_matches_notebook(export):
    @op
    def Project(x: Float[..., "k"], w: Float["k", "n"], *, gains: list[float]) -> Float[..., "n"]:
        return x @ (2 * w) * gains[-1] + 1

    def prepare(w, gains, factor=2.0):
        if not len(w):
            raise ValueError("`w` has no rows")
        return Prepared((w * factor).T, w.shape[1]), None, (gains * 2)[-1], OFFSETS[1]

    @Project.kernel(setup=prepare, exact=True)
    def project(x, w, out, *, state):
        prepared, _, gain, offset = state
        for column in range(prepared.column_count):
            out[column] = (x * prepared.columns[column]).sum() * gain + offset

    text = "g (float[m, k] x, float[k, n] w) => (float[m, n] y)"
    library = export(parse_model(text + "{ y = hosted.Project<gains = [1.0]>(x, w) }", "hosted"))
    for dtype, size in [(np.float32, 5), (np.float16, 3)]:
        x, w = random_floats(4, size, dtype=dtype), random_floats(size, 7, dtype=dtype)
        assert_export_matches(library, Project, x, w, gains=[3.0, 0.1])
    message = "(?s)setup `prepare` of Project.*ValueError: `w` has no rows.*raise ValueError"
    with pytest.raises(Exception, match=message):
        run_exported(library, Project, random_floats(4, 0), random_floats(0, 7), gains=[1.0])


def test_setup_runs_once_per_node_only_for_constant_inputs(export):
    @op
    def CountCalls(x: Float32[1], start: Int64[1]) -> Int64[1]: ...

    source = (
        "KERNEL { out[0] = __atomic_fetch_add((int64_t *)state[0].data, 1, __ATOMIC_SEQ_CST); }"
    )
    CountCalls.native(source, setup=lambda start: start * 100)
    model = parse_model(
        """g (float[1] x, int64[1] fed) => (int64[1] a, int64[1] b, int64[1] c) {
            a = hosted.CountCalls(x, one)  b = hosted.CountCalls(x, two)
            c = hosted.CountCalls(x, fed) }""",
        "hosted",
    )
    model.graph.initializer.extend([from_array(np.int64([1]), "one")])
    model.graph.initializer.extend([from_array(np.int64([2]), "two")])
    session = create_inference_session(model, export(model))

    def run_model(index):
        return np.concatenate(session.run(None, {"x": random_floats(1), "fed": np.int64([index])}))

    with ThreadPoolExecutor(4) as pool:
        first, second, fed = np.transpose(list(pool.map(run_model, range(20))))
    assert sorted(first) == list(range(100, 120))
    assert sorted(second) == list(range(200, 220))
    assert list(fed) == list(range(0, 2000, 100))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_compiled_pack_matrix_has_the_same_bits(precision):
    @op
    def Pack(w: Float32["k", "n"], *, precision: str = "float32") -> UInt32["?size"]: ...

    @Pack.kernel
    def pack(w, *, precision):
        return ortlab.pack_matrix(w, precision).panels.ravel().view(np.uint32)

    for shape in [(0, 3), (1, 1), (7, 131), (4, 64)]:
        w = random_floats(*shape)
        w.flat[::5] = [np.nan, -np.inf, 1e-40, -0.0, 3.4e38, 1.00390625, 1.01171875]
        expected = ortlab.pack_matrix(w, precision).panels.ravel().view(np.uint32)
        np.testing.assert_array_equal(Pack(w, precision=precision), expected)


def test_packed_weights_at_each_cpu_level(tmp_path):
    @op
    def Linear(x: Float32["m", "k"], w: Float32["k", "n"]) -> Float32["m", "n"]: ...

    @Linear.kernel(setup=lambda w: ortlab.pack_matrix(w), tile={"m": 8})
    def multiply(x, w, out, *, state):
        out[:] = x @ state

    model = parse_model(
        "g (float[2, 50] x) => (float[2, 50] y) { y = hosted.Linear(x, w) }", "hosted"
    )
    w = random_floats(50, 50) / 16
    model.graph.initializer.append(from_array(w, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    library = ortlab.export(model, tmp_path / "libhosts.so")
    [actual] = create_inference_session(model, library).run(None, {"x": X})
    np.testing.assert_allclose(actual, X @ w, atol=1e-5)
    build_host(tmp_path)
    for cpu in ("Nehalem", "Haswell"):
        assert_output_matches(run_host(tmp_path, *get_emulator_command(cpu)), X @ w)


def test_shape_function_selects_the_build_by_output_rank(export):
    @op
    def Fill(x: Float32, *, axis: int, keepdims: bool = False) -> Float32: ...

    @Fill.shape
    def reduce_shape(x, *, axis, keepdims):
        if axis >= len(x):
            raise ValueError("`axis` is out of range")
        return (*x[:axis], 1, *x[axis + 1 :]) if keepdims else x[:axis] + x[axis + 1 :]

    @Fill.kernel
    def fill(x, out):
        out[:] = x.size + out.ndim

    model = parse_model(
        """g (float[a, b, c] x) => (float[] y, float[] z) {
            y = hosted.Fill<axis = 0>(x)  z = hosted.Fill<axis = 0, keepdims = 1>(x) }""",
        "hosted",
    )
    library, x = export(model), random_floats(2, 3, 4)
    for axis, keepdims in [(0, False), (1, True), (2, False), (2, True)]:
        assert_export_matches(library, Fill, x, axis=axis, keepdims=keepdims)
    message = "(?s)shape function `reduce_shape` of Fill.*out of range.*raise ValueError"
    with pytest.raises(Exception, match=message):
        run_exported(library, Fill, x, axis=3)


def test_shape_function_has_tuple_operations(export):
    @op
    def Zeros(
        *xs: Float32, pads: list[int], parts: int
    ) -> tuple[Float32, Float32, list[Float32]]: ...

    @Zeros.shape
    def compute_shapes(*xs, pads, parts):
        sizes = list(xs[0])
        sizes[0] += pads[0]
        return (*xs[0][:-1], math.prod(xs[1])), (2, *tuple(sizes)), [(len(xs), 1)] * parts

    Zeros.native("KERNEL {}")
    node = "a, b, c, d = hosted.Zeros<pads = [5], parts = 2>(x, y)"
    outputs = ", ".join(f"float[] {name}" for name in "abcd")
    model = parse_model(f"g (float[2, 3] x, float[4, 5] y) => ({outputs}) {{ {node} }}", "hosted")
    session = create_inference_session(model, export(model))
    results = session.run(None, {"x": random_floats(2, 3), "y": random_floats(4, 5)})
    assert [result.shape for result in results] == [(2, 20), (2, 7, 3), (2, 1), (2, 1)]


def use_unsupported_call(x):
    return np.percentile(x, 50, axis=0)


def yield_state(x):
    yield x


def return_text(x):
    return "state"


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (
            use_unsupported_call,
            r"(?s)setup `use_unsupported_call` does not compile.*np.percentile\(x",
        ),
        (yield_state, "(?s)setup `yield_state` is a generator.*yield x"),
        (return_text, '(?s)return "state".*state is numbers'),
    ],
)
def test_uncompilable_setup_names_its_line(export, setup, message):
    @op
    def Prepare(x: Float32["n"]) -> Float32["n"]: ...

    Prepare.native("KERNEL {}", setup=setup)
    with pytest.raises(ExportError, match=message):
        export(Prepare)
