"""Exports the float32 samples of PyTorch's OpInfo database with both exporters.

The population is each entry that supports float32 on the CPU and is deterministic. Its eligible
samples have dense, real inputs and dense outputs. A seeded draw of them forms one model, and an
exporter passes only if that model loads in ONNX Runtime and all its outputs match eager PyTorch.
`export_model` runs on the entries for which `torch.onnx.export` fails.

    python -m benchmarks.opinfo --results /tmp/opinfo.jsonl
    python -m benchmarks.opinfo --results /tmp/opinfo.jsonl --rerun failed
    python -m benchmarks.opinfo --sample-count 100 linalg.lstsq cummax
"""

import argparse
import collections
import contextlib
import functools
import gc
import json
import logging
import random
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ortlab
import ortlab.torch
from ortlab.torch.verification import verify_outputs

SAMPLE_COUNT = 3
EXCLUDED, PASSED, FAILED = "excluded", "passed", "failed"
WITHOUT_PYTHON, WITH_PYTHON = "passed, and ships without Python", "passed, and needs Python"


class SampleModel(torch.nn.Module):
    """Calls an operator on each sample. The samples' tensors are the model's inputs."""

    def __init__(self, operator, samples):
        super().__init__()
        self.operator = operator
        calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
        self.leaves, self.structure = tree_flatten(
            calls, is_leaf=lambda value: isinstance(value, torch.Size | slice)
        )
        # Samples share tensors, which the exporter would merge into one input.
        self.inputs = tuple(leaf.clone() for leaf in self.leaves if torch.is_tensor(leaf))
        self.eval()

    def forward(self, *inputs):
        tensors = iter(inputs)
        leaves = [next(tensors) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        calls = tree_unflatten(leaves, self.structure)
        return [self.operator(*args, **kwargs) for args, kwargs in calls]


def is_eligible(operator, sample):
    inputs = list(filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs))))
    try:
        outputs = tree_leaves(operator(sample.input, *sample.args, **sample.kwargs))
    except Exception:  # Such as the jiterator entries, which need CUDA.
        return False
    tensors = [*inputs, *filter(torch.is_tensor, outputs)]
    is_dense = all(tensor.layout == torch.strided for tensor in tensors)
    return bool(tensors) and is_dense and not any(map(torch.is_complex, inputs))


def create_model(info, sample_count=SAMPLE_COUNT, seed=0):
    """Return the model for an OpInfo entry, or None if the entry is not in the population."""
    if torch.float32 not in info.supported_dtypes("cpu") or info.has_nondeterministic_output:
        return None
    torch.manual_seed(seed)
    samples = list(info.sample_inputs("cpu", torch.float32))
    random.Random(f"{seed} {info.full_name}").shuffle(samples)
    state = torch.get_rng_state()
    eligible = [sample for sample in samples if is_eligible(info.op, sample)]
    is_deterministic = torch.equal(state, torch.get_rng_state())
    return SampleModel(info.op, eligible[:sample_count]) if eligible and is_deterministic else None


def run_plain_export(model):
    program = torch.onnx.export(model, model.inputs, verbose=False)
    session = ortlab.Session(program.model)
    verify_outputs(model, program.exported_program, session, model.inputs, {})
    return {"outcome": PASSED}


def run_export_model(model):
    with tempfile.TemporaryDirectory() as directory:
        report = ortlab.torch.export_model(model, model.inputs, Path(directory) / "model.onnx")
    outcome = WITHOUT_PYTHON if report.ships_without_python else WITH_PYTHON
    return {"outcome": outcome, "detail": " ".join(op.op_type for op in report.ops)}


EXPORTERS = {"torch.onnx.export": run_plain_export, "export_model": run_export_model}


def run_exporter(exporter_name, model):
    if model is None:
        return {"outcome": EXCLUDED}
    try:
        return EXPORTERS[exporter_name](model)
    except Exception as error:
        while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
            error = error.__cause__
        detail = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        return {"outcome": FAILED, "detail": detail}


def call_operator(operator, *args, **kwargs):
    return operator(*args, **kwargs)


@contextlib.contextmanager
def patch_pytorch():
    # The exporter rebuilds these tables on each call, which is most of a small export's time.
    registry = functools.cache(ONNXRegistry.from_torchlib)
    collect = functools.cache(torch._export.utils._collect_all_valid_cia_ops_for_namespace)
    with (
        mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(registry)),
        mock.patch.object(torch._export.utils, "_collect_all_valid_cia_ops_for_namespace", collect),
        # OpInfo restores the generator's state around some operators, which would hide their draws.
        mock.patch.object(common_methods_invocations, "wrapper_set_seed", call_operator),
    ):
        yield


class ResultLog:
    """An append-only file of results. The last one for each key counts."""

    def __init__(self, path, settings):
        self.path, self.settings = path, settings
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.results = {
            (record["exporter"], record["name"]): record
            for record in map(json.loads, lines)
            if record["settings"] == settings
        }

    def add_result(self, exporter_name, name, result):
        record = {"exporter": exporter_name, "name": name, "settings": self.settings} | result
        self.results[exporter_name, name] = record
        if self.path:
            with self.path.open("a") as file:
                print(json.dumps(record), file=file)

    def get_outcome(self, exporter_name, name):
        return self.results.get((exporter_name, name), {}).get("outcome")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the OpInfo entries to run; default: all")
    parser.add_argument("--sample-count", type=int, default=SAMPLE_COUNT, help="for each entry")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the draw of samples")
    parser.add_argument("--results", type=Path, help="a file to record results in and resume from")
    parser.add_argument("--rerun", choices=["failed", "all"], help="export_model results to redo")
    parser.add_argument("--plain-only", action="store_true", help="skip export_model")
    options = parser.parse_args()
    if unknown := set(options.names) - {info.full_name for info in op_db}:
        parser.error(f"unknown OpInfo entries: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse_options()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()  # Full collections would traverse the database.
    settings = f"torch {torch.__version__}, {options.sample_count} samples, seed {options.seed}"
    log = ResultLog(options.results, settings)
    infos = [info for info in op_db if not options.names or info.full_name in options.names]
    for exporter_name in list(EXPORTERS)[: 1 if options.plain_only else 2]:
        rerun = options.rerun if exporter_name == "export_model" else None
        for info in infos:
            outcome = log.get_outcome(exporter_name, info.full_name)
            if outcome and rerun not in ("all", outcome):
                continue
            # If the process crashes, a resumed run counts that as a failure and continues.
            log.add_result(exporter_name, info.full_name, {"outcome": FAILED, "detail": "crash"})
            model = create_model(info, options.sample_count, options.seed)
            result = run_exporter(exporter_name, model)
            log.add_result(exporter_name, info.full_name, result)
            print(f"{exporter_name}: {info.full_name}:", *result.values(), flush=True)
        outcomes = [log.get_outcome(exporter_name, info.full_name) for info in infos]
        print(f"\n{exporter_name} on {len(infos)} entries ({settings})")
        for outcome, count in sorted(collections.Counter(outcomes).items()):
            print(f"{count:5} {outcome}")
        infos = [info for info, outcome in zip(infos, outcomes, strict=True) if outcome == FAILED]
    print("Failed:", *(info.full_name for info in infos))


if __name__ == "__main__":
    with patch_pytorch():
        main()
