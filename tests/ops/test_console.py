"""An ASCII, closed, missing or disconnected stdout or stderr does not fail a call."""

import io
import os
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout

import pytest

import ortlab
from ortlab import Float, cli
from ortlab.console import emit_warning, print_output
from ortlab.engine.progress import show_progress
from tests.replace.support import count_op_types, parse_model, random_normal

RELU = '<ir_version:10,opset_import:["":21]> g(float[2] x)=>(float[2] y){y=Relu(x)}'


@ortlab.op(domain="test.console", name="Größe")
def Rectify(x: Float[...], *, ctx) -> Float[...]:
    ctx.log("größe")
    return x * (x > 0)


def open_broken_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    return open(write_descriptor, "w")


@pytest.fixture(params=["ascii", "closed", "none", "broken_pipe", "read_only"])
def stream(request):
    if request.param == "none":
        yield None
    elif request.param == "broken_pipe":
        with open_broken_pipe() as file:  # Closing raises if output is left in the buffer.
            yield file
    else:
        flags = os.O_RDONLY if request.param == "read_only" else os.O_WRONLY
        with open(os.open(os.devnull, flags), "w", encoding="ascii") as file:
            if request.param == "closed":
                file.close()
            yield file


def test_calls_that_print_succeed(stream):
    model = parse_model("""g (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
        product = Gemm(x, w)  y = Relu(product) }""")
    with redirect_stdout(stream), redirect_stderr(stream):
        assert Rectify([-1.0, 2.0]).tolist() == [0, 2]
        assert count_op_types(ortlab.replace(model, "Relu", Rectify)) == {"Gemm": 1, "Größe": 1}
        assert ortlab.Session(model).run(["product"], {"x": random_normal(2, 2)})[0].shape == (2, 2)
        with show_progress() as report:
            report(1, 2, "größe")
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
            emit_warning("größe", stacklevel=1)


def test_commands_keep_their_exit_status(stream, tmp_path):
    model, script = tmp_path / "model.onnxtxt", tmp_path / "ops.py"
    model.write_text(RELU)
    script.write_text("print('gr\\xf6\\xdfe', flush=True)")
    with redirect_stdout(stream), redirect_stderr(stream):
        assert cli.main(["profile", str(model), "--ops", str(script), "--runs", "1"]) == 0
        assert cli.main(["profile", str(tmp_path / "größe.onnx")]) == 1


def test_ascii_output_is_escaped():
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stream:
        print_output("3 \N{MICRO SIGN}s in größe")
    assert stream.buffer.getvalue() == b"3 us in gr\\xf6\\xdfe\n"


def test_the_caller_still_gets_its_own_broken_pipe_error():
    with open_broken_pipe() as stream, redirect_stdout(stream):
        print_output("dropped")
        with pytest.raises(BrokenPipeError):
            stream.buffer.raw.write(b"own")


def test_a_broken_pipe_does_not_change_the_process_exit_status(tmp_path):
    (model := tmp_path / "model.onnxtxt").write_text(RELU)
    command = [sys.executable, "-m", "ortlab", "profile", model]
    with open_broken_pipe() as stream:
        result = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")
