"""Faults in CUDA kernels raise errors that name the cause, and the process survives."""

import pytest

from ortlab import CheckError, Float32, KernelError
from tests.cuda.support import make_launch_source
from tests.ops.support import random_floats, run_script

pytestmark = pytest.mark.gpu

CORRECT_STATEMENT = "out[i] = 2 * x[i];"


@pytest.fixture
def Twice(op):
    @op()
    def Twice(x: Float32[...]) -> Float32[...]:
        return 2 * x

    return Twice


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            make_launch_source(CORRECT_STATEMENT, "1, 2048, 0, stream"),
            r"launch <<<\(1, 1, 1\), \(2048, 1, 1\)>>>: inv",
        ),
        (
            make_launch_source(CORRECT_STATEMENT, "1, 256"),
            r"default stream(.|\n)*Line 5\n.*run<<<1, 256>>>",
        ),
        ("KERNEL { (void)stream; cudaMemset(out, 0, 4); }", "default stream.*cudaMemsetAsync"),
        ("KERNEL { (void)ctx; cudaMemcpyAsync(out, x, 4, cudaMemcpyDefault); }", "default stream"),
        (
            make_launch_source(CORRECT_STATEMENT, guard="true"),
            "element 100 of `out` is out of bounds, as it has 100",
        ),
        (make_launch_source("out[i - 1] = 1;"), "element -1 of `out` is out of bounds"),
        (make_launch_source("((T *)x)[7] = out[i] = 1;"), "a write to element 7 of the input `x`"),
        ("KERNEL { (void)stream;\n*out = *x; }", "runs on the host.*\n.*Line 2"),
        ('KERNEL { (void)ctx; ortlab_error("%d is too few", (int)x_size); }', "100 is too few"),
    ],
    ids=["block", "stream", "memset", "memcpy", "past", "before", "input", "host", "own"],
)
def test_fault_is_reported_and_next_kernel_runs(Twice, source, message):
    Twice.native(source, lang="cuda")
    with pytest.raises(KernelError, match=message):
        Twice(random_floats(100))
    Twice.native(make_launch_source(CORRECT_STATEMENT), lang="cuda")
    assert (Twice(random_floats(100)) == 2 * random_floats(100)).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_launch_source(CORRECT_STATEMENT, "1, 256, 0, stream"), "unwritten"),
        (make_launch_source("out[i] = 2 * x[i] + 0 * x[i + 1];"), "read out of bounds|is nan"),
        ("KERNEL { if (x > 0) *out = 2 * x; }", "unwritten"),
        ("KERNEL { *out = 2.01 * x; }", "but numpy gives"),
    ],
    ids=["one block", "read", "branch", "value"],
)
def test_check_detects_incorrect_kernel(Twice, source, message):
    Twice.native(source, lang="cuda")
    with pytest.raises(CheckError, match=message):
        Twice.check()


@pytest.mark.parametrize("is_after_first_run", [False, True], ids=["guarded run", "later"])
def test_invalid_write_disables_gpu_but_not_process(tmp_path, is_after_first_run):
    script = f"""
        import gc
        @ortlab.op
        def Twice(x: Float32[...]) -> Float32[...]:
            return 2 * x

        Twice.native({make_launch_source("out[(int64_t)x[i] << 40] = 1;")!r}, lang="cuda")
        if {is_after_first_run}:
            Twice([0.0])
        for _ in range(2):
            try:
                Twice([1.0])
            except OrtlabError as error:
                print("error:", error)
        ortlab.engine.single_op._sessions.clear()
        gc.collect()
        Twice.native("KERNEL {{ *out = 2 * x; }}")
        print(Twice([4.0]))
        Twice.check()
    """
    output = run_script(script, tmp_path).stdout
    assert "illegal memory access" in output and "restart" in output and "[8.]" in output
    assert "c agrees with numpy" in output
