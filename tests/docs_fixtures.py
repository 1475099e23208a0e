"""Fixtures for the manual's examples: a model, its feeds, a session, some ops.

The model is tiny, but has the names of the real one that the pages show. Files are written
to the current directory.
"""

import contextlib
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ortlab
from ortlab import Float
from tests.support import require_module

WIDTH, LAYERS = 8, 6


def build_encoder():
    lines, weights = [], {"two": 2, "eps": 1e-12}
    random = np.random.default_rng(0)

    def add_node(name, op, *inputs):
        quoted = ", ".join(f'"{input_name}"' for input_name in inputs)
        lines.append(f'["{name}"] "{name}_output_0" = {op}({quoted})')
        return f"{name}_output_0"

    def add_weight(*shape):
        weights[name := f"w{len(weights)}"] = random.normal(size=shape)
        return name

    def add_layer_norm(scope, x):
        prefix, mean = f"{scope}/LayerNorm", "ReduceMean<axes = [-1]>"
        centered = add_node(f"{prefix}/Sub", "Sub", x, add_node(f"{prefix}/ReduceMean", mean, x))
        variance = add_node(
            f"{prefix}/ReduceMean_1", mean, add_node(f"{prefix}/Pow", "Pow", centered, "two")
        )
        deviation = add_node(
            f"{prefix}/Sqrt", "Sqrt", add_node(f"{prefix}/Add", "Add", variance, "eps")
        )
        scaled = add_node(
            f"{prefix}/Mul",
            "Mul",
            add_node(f"{prefix}/Div", "Div", centered, deviation),
            add_weight(WIDTH),
        )
        return add_node(f"{prefix}/Add_1", "Add", scaled, add_weight(WIDTH))

    x = add_layer_norm("/embeddings", add_node("/embeddings/Add_1", "Add", "x", add_weight(WIDTH)))
    for layer in (f"/encoder/layer.{number}" for number in range(LAYERS)):
        x = add_node(f"{layer}/attention/self/MatMul", "MatMul", x, add_weight(WIDTH, WIDTH))
        x = add_layer_norm(
            f"{layer}/attention", add_node(f"{layer}/attention/self/Softmax", "Softmax", x)
        )
        x = add_layer_norm(
            layer, add_node(f"{layer}/MatMul", "MatMul", x, add_weight(WIDTH, WIDTH))
        )
    tensor = f"float[batch_size, sequence_length, {WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17]> g ({tensor} x) => ({tensor} "{x}")'
        f"{{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(values), name) for name, values in weights.items()
    )
    return model


@contextlib.contextmanager
def create_namespace(page):
    """Yields the names that the examples of `page` may use."""

    @ortlab.op(domain="com.acme")
    def RmsNorm(x: Float[..., "n"], weight: Float["n"], *, eps: float = 1e-6) -> Float[..., "n"]:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    @ortlab.op(domain="com.acme")
    def MySoftmax(x: Float[..., "n"]) -> Float[..., "n"]:
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    model = build_encoder()
    onnx.save(model, "model.onnx")
    x = np.random.default_rng(0).standard_normal((2, 3, WIDTH), np.float32)
    names = {name: getattr(ortlab, name) for name in ortlab.__all__}
    names |= {"math": math, "np": np, "onnx": onnx, "onnxruntime": onnxruntime, "ortlab": ortlab}
    names |= {"RmsNorm": RmsNorm, "MySoftmax": MySoftmax, "MyOp": MySoftmax, "model": model}
    names |= {"x": x, "weight": x[0, 0], "feeds": {"x": x}, "session": ortlab.Session(model)}
    with contextlib.ExitStack() as stack:
        yield names | _PAGE_FIXTURES.get(page, lambda **_: {})(stack=stack, **names)


def _prepare_cli(feeds, **_):
    np.savez("feeds.npz", **feeds)
    Path("ops.py").write_text("import ortlab")
    _link_third_party_library()
    return {}


def _link_third_party_library():
    """Uses a symlink, because loading two copies of that library crashes the process."""
    Path("libtheirs.so").symlink_to(require_module("onnxruntime_extensions").get_library_path())


def _prepare_fusion(model, **_):
    snake = f"""<ir_version: 10, opset_import: ["": 17]>
        g (float[b, t, {WIDTH}] x) => (float[b, u, {WIDTH}] y) <int64[3] times = {{1, 5000, 1}}> {{
            long = Tile(x, times)
            sine = Sin(long)
            square = Mul(sine, sine)
            y = Add(long, square)
        }}"""  # Long enough that its gain is beyond any noise.
    onnx.save(onnx.parser.parse_model(snake), "kokoro.onnx")
    view = ortlab.show(model)
    view.selection = ["/encoder/layer.0/attention/self/Softmax"]
    return {"view": view}


def _prepare_maths(weight, **_):
    return {"x": weight, "out": np.empty_like(weight)}


def _prepare_profiling(session, feeds, **_):
    return {"before": session.profile(feeds, 1), "after": session.profile(feeds, 1)}


def _prepare_pytorch(x, **_):
    torch = require_module("torch")
    require_module("onnxscript")

    class Bins(torch.nn.Module):
        def forward(self, x):
            return torch.searchsorted(torch.linspace(-1, 1, 5), x)

    @ortlab.op
    def Sort(x: Float[..., "n"]) -> Float[..., "n"]:
        return np.sort(x)

    return {"torch": torch, "model": Bins().eval(), "x": torch.from_numpy(x), "Sort": Sort}


def _define_row_kernel(op):
    @op.kernel
    def rows(x, weight, out, *, eps):
        scale = 1 / math.sqrt(x @ x / len(x) + eps)
        for i in range(len(x)):
            out[i] = x[i] * scale * weight[i]


def _insert_rms_norm(model, op):
    example = ["/embeddings/Add_1_output_0"], ["/embeddings/LayerNorm/Mul_output_0"]
    return ortlab.replace(model, ortlab.Region(*example), op)


def _prepare_shipping(model, feeds, x, RmsNorm, stack, **_):
    distributed = require_module("distributed")
    import dask.array

    @ortlab.op(domain="com.acme")
    def Rope(x: ortlab.Float32[..., 2]) -> ortlab.Float32[..., 2]: ...

    Rope.native("KERNEL { out[0] = -x[1], out[1] = x[0]; }")
    _define_row_kernel(RmsNorm)
    onnx.save(_insert_rms_norm(model, RmsNorm), "model.onnx")
    _link_third_party_library()

    class BlockingClient(distributed.Client):
        """Waits for each task, so that a failed task fails its example."""

        def submit(self, *arguments):
            return super().submit(*arguments).result()

    cluster_options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    client = stack.enter_context(BlockingClient(processes=False, n_workers=1, **cluster_options))
    array = dask.array.from_array(x)
    return {"Rope": Rope, "samples": [feeds], "client": client, "dask_array": array}


def _prepare_tensors(model, x, RmsNorm, MySoftmax, **_):
    _define_row_kernel(RmsNorm)
    model = _insert_rms_norm(model, RmsNorm)
    edited, name = ortlab.replace(model, "Softmax", MySoftmax), model.graph.output[0].name
    arrays = {"y": -x, "actual": x, "expected": x.round(1)}
    return {"model": model, "edited": edited, "name": name, **arrays}


_PAGE_FIXTURES = {
    "cli": _prepare_cli,
    "fusion": _prepare_fusion,
    "graph": lambda **_: {"errors": {"/embeddings/Add_1": 0.1}},
    "maths": _prepare_maths,
    "profiling": _prepare_profiling,
    "pytorch": _prepare_pytorch,
    "shipping": _prepare_shipping,
    "tensors": _prepare_tensors,
}
