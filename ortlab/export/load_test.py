"""Loads a new library in a process that has not imported ortlab."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from ortlab.binding.devices import CPU
from ortlab.compiler.specialization import CallSignature
from ortlab.errors import ExportError
from ortlab.export.builds import ExportedOp
from ortlab.export.linking import run_process
from ortlab.registry import OpDefinition
from ortlab.schema.element_types import ElementType

TIMEOUT_SECONDS = 300

_SCRIPT = """
import sys
import onnxruntime

options = onnxruntime.SessionOptions()
options.log_severity_level = 4
try:
    options.register_custom_ops_library(sys.argv[1])
    for model in sys.argv[2:]:
        onnxruntime.InferenceSession(model, options, enable_fallback=False)
except Exception as error:
    sys.exit(str(error))
"""


def verify_library_loads(library: Path, ops: Sequence[ExportedOp], directory: Path) -> None:
    """Create a session in plain ONNX Runtime for each CPU build that has an example call."""
    paths: list[Path] = []
    for op in ops:
        builds = [build for kernel in op.kernels[CPU][-1:] for build in kernel.builds]
        examples = {build.key: build.example for build in builds if build.example}
        for call in examples.values():
            paths.append(directory / f"probe{len(paths)}.onnx")
            onnx.save(_make_probe_model(op.definition, call), paths[-1])
    command = [sys.executable, "-P", "-c", _SCRIPT, library, *paths]
    try:
        result = run_process(command, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ExportError(f"Loading the new library timed out after {TIMEOUT_SECONDS} s.") from None
    if result.returncode:
        message = result.stderr.strip()[-2000:] or f"exit status {result.returncode}"
        raise ExportError(f"The library was built, but does not load in a fresh process: {message}")


def _make_probe_model(definition: OpDefinition, call: CallSignature) -> onnx.ModelProto:
    graph = onnx.GraphProto(name="probe")

    def declare_tensor(values: Any, element: ElementType | None, shape: list[None] | None) -> str:
        name = f"tensor{len(graph.input) + len(graph.output)}" if element else ""
        if element:
            values.append(helper.make_tensor_value_info(name, element.code, shape))
        return name

    input_types = zip(call.input_types, call.input_ranks, strict=True)
    inputs = [declare_tensor(graph.input, element, [None] * rank) for element, rank in input_types]
    outputs = [declare_tensor(graph.output, element, None) for element in call.output_types]
    graph.node.append(definition.make_node(inputs, outputs, **call.attributes))
    opsets = {definition.domain: definition.version} | {"": 23}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(graph, ir_version=11, opset_imports=imports)
