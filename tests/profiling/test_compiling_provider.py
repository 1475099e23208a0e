"""Sessions under OpenVINO, which compiles subgraphs. Its wheel replaces `onnxruntime`."""

import os
import subprocess
import sys

from tests.support import require_dependency

SCRIPT = """
import numpy as np, onnx, onnxruntime, ortlab
from ortlab import Float

@ortlab.op(domain="com.acme")
def Scale(x: Float[...]) -> Float[...]:
    return x * 2

model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 19, "com.acme": 1]>
g (float[8, 8] x) => (float[8, 8] y) <float[8, 8] c> {
  [first] a = MatMul(x, x)  [relu] b = Relu(a)  [scale] c = com.acme.Scale(b)
  [second] d = MatMul(c, c)  [tanh] y = Tanh(d) }''')
feeds = {"x": np.ones((8, 8), np.float32)}
options = onnxruntime.SessionOptions()
options.add_provider("OpenVINOExecutionProvider", {"device_type": "CPU"})
for session in (
    ortlab.Session(model, None, ["OpenVINOExecutionProvider"], [{"device_type": "CPU"}]),
    ortlab.Session(model, options),
):
    profile = session.profile(feeds, runs=2)
    actual = {node.sources: (node.op_type, node.provider) for node in profile.nodes}
    assert actual == {
        ("first", "relu"): ("CompiledSubgraph", "OpenVINOExecutionProvider"),
        ("scale",): ("Scale", "CPUExecutionProvider"),
        ("second", "tanh"): ("CompiledSubgraph", "OpenVINOExecutionProvider"),
    }, profile.nodes
    nodes = session.get_optimized_model().graph.node
    assert [(*node.input, *node.output) for node in nodes] == [("x", "b"), ("b", "c"), ("c", "y")]
    a, c = session.run(["a", "c"], feeds)
    assert (a == 8).all() and (c == 16).all()
    ortlab.show(session, feeds)
    view = ortlab.show(session)
    view.show_profile(profile)
    view.optimized = True
    view.save(__file__ + ".html")
    assert view._displayed.source.proto.graph.node[0].op_type == "CompiledSubgraph"
"""


def test_profile_show_and_inner_tensors(tmp_path):
    directory = os.environ.get("ORT_OPENVINO_PATH")
    require_dependency(directory, "ORT_OPENVINO_PATH does not name an onnxruntime-openvino install")
    search_path = os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))
    (script := tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", script],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
