"""Prints the peak memory of each step on a model with external weights, as JSON multiples of them.

Usage: python large_model_steps.py DIRECTORY LAYER_COUNT WIDTH
"""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx

import ortlab
from ortlab import Float


@ortlab.op(domain="test.large")
def Rectify(x: Float[...]) -> Float[...]:
    return np.maximum(x, 0)


@Rectify.kernel
def compiled(x):
    return max(x, 0)


def write_model(path, layer_count, width):
    layers = "".join(
        f"m{i} = MatMul(x{i}, w{i})  r{i} = Relu(m{i})  "
        f"s{i} = Sin(r{i})  p{i} = Mul(s{i}, s{i})  x{i + 1} = Add(s{i}, p{i})\n"
        for i in range(layer_count)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[n, {width}] x0) '
        f"=> (float[n, {width}] x{layer_count}) {{ {layers} }}"
    )
    values = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    with path.with_name("weights").open("wb") as file:
        for index in range(layer_count):
            tensor = model.graph.initializer.add(
                name=f"w{index}", data_type=1, dims=values.shape, data_location=1
            )
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            np.roll(values, index).tofile(file)
    path.write_bytes(model.SerializeToString())


def read_memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_steps(directory, layer_count, width):
    directory.mkdir()
    original, edited, fused = (directory / f"{name}.onnx" for name in ("a", "b", "c"))
    write_model(original, layer_count, width)
    feeds = {"x0": np.ones((2, width), np.float32)}

    def replace_embedded():
        return ortlab.replace(original, "Relu", Rectify)

    steps = {
        "replace": lambda: ortlab.replace(original, "Relu", Rectify, save_to=edited),
        "fuse": lambda: ortlab.fuse(edited, save_to=fused),
        "Session": lambda: ortlab.Session(fused).run(None, feeds),
        "compare": lambda: ortlab.compare(original, fused, feeds),
        "export": lambda: ortlab.export(fused, directory / "ops.so"),
        "onnx.save": lambda: onnx.save(
            replace_embedded(), directory / "d.onnx", save_as_external_data=True
        ),
        "fuse with feeds": lambda: ortlab.fuse(edited, feeds, save_to=fused),
        "embedded Session": lambda: ortlab.Session(replace_embedded()),
        "embedded fuse": lambda: ortlab.fuse(replace_embedded()),
    }
    ratios = {}
    for name, step in steps.items():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        baseline = read_memory_bytes("VmRSS")
        step()
        ratios[name] = (read_memory_bytes("VmHWM") - baseline) / (4 * layer_count * width**2)
    return ratios


if __name__ == "__main__":
    directory, layer_count, width = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    run_steps(directory / "warm-up", 1, 32)  # Loads the compiler.
    print(json.dumps(run_steps(directory / "measured", layer_count, width)))
