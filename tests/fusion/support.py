"""Fuses every legal group of a model, regardless of profitability."""

import numpy as np
import onnx
import onnxruntime

from ortlab.compiler import FUSED_DOMAIN
from ortlab.engine import BatchRecorder, Runner, SessionOverrides
from ortlab.graph.traversal import walk_nodes
from ortlab.transforms.fusion import serialization
from ortlab.transforms.fusion.candidates import CandidateFinder
from ortlab.transforms.fusion.channels_last import assign_layouts


def parse_model(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} {text}")


def fuse_all(model):
    source = Runner(model).source
    return serialization.apply_fusions(source, CandidateFinder(source).find_loop_groups(())).proto


def fuse_templates(model, precision="float32"):
    source = Runner(model).source
    fusions = CandidateFinder(source).find_template_groups(precision)
    return serialization.apply_fusions(source, assign_layouts(fusions)).proto


def get_fused_op_types(model):
    """Return the op types in each fused node."""
    op_types = {
        f.name: [n.op_type for n in f.node if n.op_type != "Constant"] for f in model.functions
    }
    return [op_types[node.op_type] for node in walk_nodes(model) if node.domain == FUSED_DOMAIN]


def run_unmodified(model, feeds, optimize=False):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(actual_outputs, expected_outputs, rtol=2e-5, atol=2e-6):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            tolerance = max(rtol, 1e-2 * (expected.itemsize == 2))
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), tolerance, atol)


def random_normal(*shape, dtype="f4"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def make_model(nodes, inputs, weights, outputs=("y",), opset=20):
    """Parse `nodes`. `inputs` maps names to arrays or to declared types, such as "float[n,4]"."""

    def format_type(value):
        if isinstance(value, str):
            return value
        name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(value.dtype))
        return name.lower() + (str(list(value.shape)) if value.ndim else "")

    declared = ", ".join(f"{format_type(value)} {name}" for name, value in inputs.items())
    results = ", ".join(f"float[] {name}" for name in outputs)
    model = parse_model(f"g ({declared}) => ({results}) {{ {nodes} }}", opset)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def run_compiled(model, feeds):
    """Run a fused model, and assert that each of its groups ran a kernel, not its fallback."""
    runner, recorder = Runner(model), BatchRecorder(1 << 12)
    outputs = runner.load_session(overrides=SessionOverrides(recorder=recorder)).run(None, feeds)
    records = recorder.drain_records()
    assert len(set(records["node"].tolist())) == len(get_fused_op_types(model)) > 0
    return outputs
