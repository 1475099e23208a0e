"""Third-party custom-op libraries in a `Session`."""

import pickle
import subprocess

import numpy as np
import onnxruntime
import pytest

import ortlab
from ortlab import Int64, String
from tests.deployment.support import parse_model
from tests.support import require_module


def test_onnxruntime_extensions_coexists_with_defined_ops():
    library = require_module("onnxruntime_extensions").get_library_path()

    @ortlab.op(domain="ai.onnx.contrib")
    def Capitals(x: String[...]) -> Int64[...]:
        return np.array([sum(map(str.isupper, text)) for text in x])

    model = parse_model(
        """g (string[N] x) => (y) {
            a = ai.onnx.contrib.StringUpper(x)
            y = ai.onnx.contrib.Capitals(a)
        }""",
        "ai.onnx.contrib",
    )
    feeds, options = {"x": np.array(["ab1", "c"])}, onnxruntime.SessionOptions()
    with pytest.raises(ortlab.ModelError, match="StringUpper"):
        ortlab.Session(model)
    first = ortlab.Session(model, libraries=library)
    shared = [ortlab.Session(model, options, libraries=[library]) for _ in range(2)]
    for session in (first, *shared, pickle.loads(pickle.dumps(first))):
        assert session.run(None, feeds)[0].tolist() == [2, 1]
    assert first.run(["a"], feeds)[0].tolist() == ["AB1", "C"]
    assert {node.op_type for node in first.profile(feeds, 1).nodes} == {"StringUpper", "Capitals"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no such file"),
        ("", "file too short"),
        ("int other;", "exports no `RegisterCustomOps`"),
        (
            "void *RegisterCustomOps(struct OrtSessionOptions *, const struct OrtApiBase *) {}",
            'Declare it `extern "C"`',
        ),
        ("extern int absent; int *needs = &absent;", "undefined symbol: absent"),
    ],
)
def test_invalid_library_is_diagnosed(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    if source == "":
        (tmp_path / "wrong.so").touch()
    elif source:
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", "wrong.so"]
        subprocess.run(command, input=source, text=True, check=True)
    with pytest.raises(ortlab.OrtlabError, match=f"wrong.so': .*{message}"):
        ortlab.Session(parse_model("g (float[1] x) => (y) { y = Neg(x) }"), libraries="wrong.so")
