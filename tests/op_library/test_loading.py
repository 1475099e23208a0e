"""The ops of `ortlab.ops` are loaded on first use."""

import subprocess
import sys

import pytest

import ortlab

SCRIPT = """
import sys, numpy as np, onnx, onnxruntime, ortlab

def list_loaded_modules():
    return sorted(name for name in sys.modules if name.startswith("ortlab.ops."))

assert not list_loaded_modules() and "numba" not in sys.modules
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["ortlab.ops": 1]>
    scan (float[n] x) => (float[n] y) { y = ortlab.ops.CumProd(x) }''')
session = %s
assert session.run(None, {"x": np.float32([1, 2, 3])})[0].tolist() == [1, 2, 6]
assert list_loaded_modules() == ["ortlab.ops.scans", "ortlab.ops.scans.cumprod"]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "session",
    [
        "ortlab.Session(model)",
        "onnxruntime.InferenceSession(model.SerializeToString(), ortlab.register(model=model))",
    ],
)
def test_model_loads_only_its_ops(session):
    subprocess.run([sys.executable, "-c", SCRIPT % session], check=True)


def test_unknown_name_lists_the_ops():
    with pytest.raises(AttributeError, match=r"no op 'Cummax'; it has: .*CumMax"):
        _ = ortlab.ops.Cummax
