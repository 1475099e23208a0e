"""The ops of `ortlab.ops`, against eager PyTorch on the same number of threads."""

import os
import statistics
from collections.abc import Iterator
from functools import partial

import onnx
import torch

import ortlab
from benchmarks import op_library_cases as cases
from benchmarks.common import (
    create_session_factory,
    format_speedup,
    make_model,
    measure_medians,
    print_table,
)

THREADS = len(os.sched_getaffinity(0))


def list_model_cases() -> Iterator[cases.Case]:
    for batch, n in ((4096, 3), (512, 9), (64, 32)):
        yield from cases.create_matrix_cases(batch, n)
    for rows, n in ((2048, 63), (64, 4096)):
        yield from cases.create_row_cases(rows, n)
    yield cases.create_scan_case(256, 1536)
    for n, d, p in ((1024, 3, 2.0), (512, 256, 2.0), (300, 4, 1.0)):
        yield cases.create_distance_case(n, d, p)
    yield from cases.create_box_cases(1000)
    yield cases.create_sampling_case(4, 4096, 256)
    yield cases.create_attention_case(900, 80)
    yield from cases.create_convolution_cases(128, 40)


def measure_case(case: cases.Case) -> tuple[list[str], float]:
    """Return the table row and the speedup."""
    op = getattr(ortlab.ops, case.op)
    signature = op.definition.signature
    feeds = {port.name: x for port, x in zip(signature.inputs, case.inputs, strict=False)}
    outputs = [port.name for port in signature.outputs]
    node = op.node(list(feeds), outputs, **case.attributes)
    weights = {"weight": feeds.pop("weight")} if "weight" in feeds else {}
    model = onnx.load_from_string(make_model([node], feeds, weights))
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    candidate = create_session_factory(model.SerializeToString(), feeds, THREADS)
    cases.assert_results_match(case, candidate()())
    baseline = partial(case.baseline, *map(torch.from_numpy, case.inputs))
    seconds = measure_medians({"ortlab": candidate, "torch": lambda: baseline})
    label = " by ".join(f"{size:,}" for size in case.inputs[0].shape)
    label += "".join(f", {name}={value}" for name, value in case.attributes.items())
    row = [case.op, label, *format_speedup(seconds["ortlab"], seconds["torch"])]
    return row, seconds["torch"] / seconds["ortlab"]


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    heading = ["Op", "First input", "ortlab time", "PyTorch time", "Speedup"]
    print_table(heading, (measure_case(case)[0] for case in cases.create_matrix_cases(2, 128)))
    print("Matrices of this size have no target.\n")
    rows, speedups = zip(*map(measure_case, list_model_cases()), strict=True)
    print_table(heading, rows)
    print(f"Lowest: {min(speedups):.2f}x; target 1x.")
    print(f"Geometric mean: {statistics.geometric_mean(speedups):.2f}x; target 2x.")
