"""Guard pages for each new shape, the floating-point mode after a fault, and a full cache disk."""

import numpy as np
import pytest

import ortlab
from ortlab import Float32, Int64, KernelError
from tests.ops.support import make_single_node_model, random_floats, run_script
from tests.support import IS_X86


@pytest.mark.parametrize("language", ["c", "python"])
def test_an_overrun_on_a_later_shape_is_caught(op, language):
    @op()
    def Twice(x: Float32[..., "n"]) -> Float32[..., "n"]: ...

    def double_unrolled(x, out):
        for i in range(0, len(x), 8):
            for j in range(8):
                out[i + j] = x[i + j] * 2

    if language == "c":
        Twice.native("""KERNEL { for (int64_t i = 0; i < n; i += 8)
            for (int j = 0; j < 8; j++) out[i + j] = x[i + j] * 2; }""")
    else:
        Twice.kernel(double_unrolled, boundscheck=False)
    session = ortlab.Session(make_single_node_model(Twice, (np.float32, ["b", "n"])))
    for size in (64, 64, 8):
        x = random_floats(2, size)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x * 2)
    for _ in range(2):
        with pytest.raises(KernelError, match="overrun"):
            session.run(None, {"x": random_floats(2, 61)})


def test_an_overrun_with_a_later_attribute_is_caught(op):
    @op()
    def Head(x: Float32["n"], *, count: int) -> Float32["count"]: ...

    Head.native("KERNEL { for (int i = 0; i < 8; i++) out[i] = x[i]; }")
    np.testing.assert_array_equal(Head(random_floats(8), count=8), random_floats(8))
    with pytest.raises(KernelError, match="overrun"):
        Head(random_floats(8), count=5)


def test_guarded_runs_are_bounded_for_a_growing_length(op):
    @op()
    def Address(x: Float32["n"]) -> Int64[()]: ...

    Address.native("KERNEL { *out = (int64_t)x; }")
    session = ortlab.Session(make_single_node_model(Address, (np.float32, ["n"])))
    memory = np.zeros(20_001, np.float32)

    def is_guarded(size):
        return bool(session.run(None, {"x": memory[:size]})[0] != memory.ctypes.data)

    guarded = [is_guarded(size) for size in range(1, 8000)]
    assert all(guarded[:1000])
    assert sum(guarded[2047:]) == 2 * 64  # One for each remainder in each of two bit lengths.
    assert not any(map(is_guarded, range(1, 8000, 7)))
    assert [is_guarded(20_000), is_guarded(20_000), is_guarded(20_001)] == [True, False, True]


def test_faults_and_interrupts_keep_the_floating_point_mode(tmp_path):
    source = """
    import signal, onnx
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Add(x, x) }'
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    subnormal = np.array([1000], np.uint32).view(np.float32)

    @op
    def Fail(x: Float32["n"]) -> Float32["n"]: ...

    Fail.native('''#include <fenv.h>
    #include <signal.h>
    KERNEL {
        if (x[0] == 0) out[0] = *(volatile float *)8;
        if (x[0] == 1) fesetround(FE_UPWARD), ortlab_error("failed");
        raise(SIGINT);
        for (;;);
    }''')
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for case, expected in enumerate([KernelError, KernelError, KeyboardInterrupt]):
        try:
            Fail(np.full(1, case, np.float32))
        except expected:
            flushed = not session.run(None, {"x": subnormal})[0].view(np.uint32)[0]
            print(flushed, np.float32(1) + np.float32(1e-20) == 1)
    """
    # ONNX Runtime flushes subnormals only on x86.
    assert run_script(source, tmp_path).stdout == f"{IS_X86} True\n" * 3


def test_kernels_run_when_the_cache_is_full(tmp_path):
    source = """
    import resource
    from ortlab.kernels import cache

    write = cache._write_atomically

    def write_to_full_disk(path, content):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
        try:
            write(path, content)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    cache._write_atomically = write_to_full_disk

    @op
    def Scale(x: Float32[...]) -> Float32[...]: ...

    x = np.ones(1, np.float32)
    Scale.kernel(lambda x: x * 2)
    assert Scale(x) == 2
    for factor in (3, 4, 3):
        Scale.native(f"KERNEL {{ *out = x * {factor}; }}")
        assert Scale(x) == factor
    """
    run_script(source, tmp_path, env={"ORTLAB_CACHE_DIR": str(tmp_path / "cache")})
    assert not list((tmp_path / "cache").iterdir())
