import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import ortlab

ROOT = str(Path(__file__).parents[2])
KERNEL_LANGUAGES = ["numpy", "python", "c"]


def make_value_info(name, like=None):
    """A graph input or output. `like` is an array, or a pair of a dtype and a shape."""
    if like is None:
        return helper.make_empty_tensor_value_info(name)
    dtype, shape = (like.dtype, like.shape) if isinstance(like, np.ndarray) else like
    code = (
        TensorProto.STRING
        if np.dtype(dtype) == object
        else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )
    return helper.make_tensor_value_info(name, code, shape)


def make_graph(nodes, inputs, outputs, weights=None):
    from onnx.numpy_helper import from_array

    outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs)
    return helper.make_graph(
        nodes,
        "graph",
        [make_value_info(name, like) for name, like in inputs.items()],
        [make_value_info(name, like) for name, like in outputs.items()],
        [from_array(array, name) for name, array in (weights or {}).items()],
    )


def make_model(nodes, inputs, outputs, weights=None, *, domain=None, version=1, functions=()):
    domains = {node.domain for node in nodes if node.domain} | ({domain} if domain else set())
    opsets = [
        helper.make_opsetid("", 23),
        *(helper.make_opsetid(name, version) for name in domains),
    ]
    graph = make_graph(nodes, inputs, outputs, weights)
    return helper.make_model(graph, ir_version=11, opset_imports=opsets, functions=functions)


def make_single_node_model(op, like, **attributes):
    """x -> op -> y, in a node named "it"."""
    return make_model([op.node(["x"], ["y"], name="it", **attributes)], {"x": like}, ["y"])


def make_options(**settings):
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def create_inference_session(model, **settings):
    options = ortlab.register(make_options(**{"log_severity_level": 4, **settings}))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


SESSION_FACTORIES = [ortlab.Session, create_inference_session]


def random_floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def run_script(source, tmp_path, *, env=None, check=True):
    """Run `source` in a subprocess, after the common imports."""
    path = tmp_path / "script.py"
    imports = "import math, numpy as np, onnxruntime, ortlab\nfrom ortlab import *\n"
    path.write_text(imports + textwrap.dedent(source))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([ROOT, *sys.path])} | (env or {})
    result = subprocess.run(
        [sys.executable, path], capture_output=True, text=True, env=env, timeout=600
    )
    assert not check or result.returncode == 0, result.stderr
    return result
