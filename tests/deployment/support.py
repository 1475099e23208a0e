"""Helpers shared by the deployment tests."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime

from ortlab.engine.single_op import OpInvocation

random = np.random.default_rng(0)


def random_floats(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def parse_model(text, *domains):
    imports = "".join(f', "{domain}": 1' for domain in domains)
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21{imports}]>\n{text}')


def create_inference_session(model, *libraries):
    """Create a session that has the ops of `libraries`, and none from this process."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for library in libraries:
        options.register_custom_ops_library(library.path)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def run_exported(library, op, *inputs, **attributes):
    invocation = OpInvocation.from_arguments(op.definition, inputs, attributes)
    results = create_inference_session(invocation.build_model(), library).run(
        None, invocation.feeds
    )
    return results[0] if len(results) == 1 else tuple(results)


def assert_export_matches(library, op, *inputs, **attributes):
    np.testing.assert_equal(
        run_exported(library, op, *inputs, **attributes), op(*inputs, **attributes)
    )


def run_python(script, *arguments, **options):
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
