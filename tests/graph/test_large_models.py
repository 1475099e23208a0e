"""`save_to`, the temporary file of a large `ModelProto`, and peak memory."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from ortlab import Float
from ortlab.graph import weight_spilling

WIDTH = 160
FEEDS = {"x": np.linspace(-1, 1, 8 * WIDTH, dtype=np.float32).reshape(8, WIDTH)}


@pytest.fixture
def op():
    @ortlab.op(domain="test.large_models")
    def Rectify(x: Float[...]) -> Float[...]:
        return np.maximum(x, 0)

    return Rectify


@pytest.fixture
def model():
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[n, {WIDTH}] x) => (float[n, ?] y)'
        "{ a = MatMul(x, u)  b = Add(a, bias)  c = Relu(b)  d = MatMul(c, v)"
        "  s = Sin(d)  p = Mul(s, s)  y = Add(d, p) }"
    )
    generator = np.random.default_rng(0)
    for name, shape in {"u": (WIDTH, WIDTH), "bias": WIDTH, "v": (WIDTH, WIDTH + 1)}.items():
        values = generator.standard_normal(shape, np.float32) / 10
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    model.doc_string = "two layers"
    return model


@pytest.fixture
def expected(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, FEEDS)[0]


@pytest.fixture
def spill_directory(tmp_path, monkeypatch):
    directory = tmp_path / "temporary"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setattr(weight_spilling, "_MIN_MODEL_BYTES", 1)
    return directory


def assert_output(session, expected):
    np.testing.assert_allclose(session.run(None, FEEDS)[0], expected, rtol=1e-4, atol=1e-5)


def save_with_external_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("edit", ["replace", "fuse"])
def test_saved_model_outlives_the_original(tmp_path, model, expected, op, edit, is_external):
    source = save_with_external_data(model, tmp_path / "a.onnx") if is_external else model
    output_path = tmp_path / "b.onnx"
    arguments = ("Relu", op) if edit == "replace" else ()
    assert getattr(ortlab, edit)(source, *arguments, save_to=str(output_path)) == output_path
    for name in ("a.onnx", "weights") if is_external else ():
        (tmp_path / name).unlink()
    assert sorted(os.listdir(tmp_path)) == ["b.onnx", "b.onnx.data"]
    assert output_path.stat().st_size < 4 * WIDTH**2
    assert any(node.domain for node in onnx.load(output_path).graph.node)
    assert_output(ortlab.Session(output_path), expected)


def test_save_to_rejects_bad_paths(tmp_path, model, expected, op):
    path = ortlab.replace(model, "Relu", op, save_to=tmp_path / "a.onnx")
    for save_to, message in [
        (path, "would overwrite .*a.onnx.data"),
        (tmp_path, "is a directory"),
        (tmp_path / "absent" / "b.onnx", "No such file"),
        (1, "must be a path"),
    ]:
        with pytest.raises(ortlab.ModelError, match=message):
            ortlab.replace(path, "Sin", op, save_to=save_to)
    assert_output(ortlab.Session(path), expected)


def test_spilled_weights_last_as_long_as_the_session(spill_directory, model, expected, op):
    original = model.SerializeToString()
    session = ortlab.Session(model)
    assert model.SerializeToString() == original
    assert session.source.proto.ByteSize() < 4 * WIDTH**2
    assert session.get_modelmeta().description == "two layers"
    pickled, edited = pickle.dumps(session), ortlab.replace(session, "Relu", op)
    assert edited.graph.initializer == model.graph.initializer
    model.Clear()
    derived = ortlab.Session(session)
    del session
    gc.collect()
    np.testing.assert_allclose(derived.run(["y", "c"], FEEDS)[0], expected, rtol=1e-4, atol=1e-5)
    del derived
    gc.collect()
    assert not list(spill_directory.glob("ortlab-weights-*"))
    assert_output(pickle.loads(pickled), expected)


def test_saved_optimized_model_has_its_weights(spill_directory, tmp_path, model, expected):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ortlab.Session(model, options)
    gc.collect()
    assert_output(onnxruntime.InferenceSession(tmp_path / "optimized.onnx"), expected)


def test_weights_stay_in_memory_without_a_temporary_directory(spill_directory, model, expected):
    spill_directory.rmdir()
    assert_output(ortlab.Session(model), expected)


@pytest.mark.slow
def test_directory_survives_a_fork_but_not_a_killed_process(spill_directory, model):
    script = """
import os, signal
from ortlab.graph.temporary_directory import LockedTemporaryDirectory
directory = LockedTemporaryDirectory()
if not os.fork():
    del directory
    os._exit(0)
os.wait()
print(directory.path, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    environment = os.environ | {"TMPDIR": str(spill_directory)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    stale_directory = Path(result.stdout.strip())
    assert stale_directory.is_dir()
    session = ortlab.Session(model)
    assert list(spill_directory.glob("ortlab-weights-*")) == [session.source.directory]


@pytest.mark.slow
def test_peak_memory():
    script = Path(__file__).with_name("large_model_steps.py")
    with tempfile.TemporaryDirectory() as directory:
        output = subprocess.check_output([sys.executable, script, directory, "17", "2048"])
    ratios = json.loads(output.splitlines()[-1])
    limits = dict.fromkeys(["replace", "fuse", "Session", "compare", "export", "onnx.save"], 2)
    limits |= dict.fromkeys(["fuse with feeds", "embedded Session", "embedded fuse"], 3)
    assert all(ratios[step] < limit for step, limit in limits.items()), ratios
    assert ratios["onnx.save"] > 0.9  # It loads every weight, so the measurement works.
