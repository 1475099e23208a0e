"""`export_model` on PyTorch's OpInfo samples, and ortlab's equivalents against PyTorch's code."""

import itertools
import random

import pytest

from tests.support import require_module

torch = require_module("torch")
require_module("onnxscript")
require_module("expecttest")

pytestmark = pytest.mark.slow

DRAWN_ENTRY_COUNT = 8
KNOWN_FAILURES = {  # As in docs/pytorch.md.
    "as_strided.partial_views",
    "chalf",
    "linalg.ldl_solve",
    "nn.functional.ctc_loss",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}


@pytest.fixture(scope="module")
def opinfo():
    from benchmarks import opinfo  # Slow, so not during collection.

    with opinfo.patch_pytorch():
        yield opinfo


def get_entries(opinfo, name):
    entries = [info for info in opinfo.op_db if name in (info.name, info.full_name)]
    assert entries
    return entries


def test_a_seeded_draw_of_entries_exports(opinfo):
    entries = sorted(opinfo.op_db, key=lambda info: random.Random(info.full_name).random())
    models = ((info.full_name, model) for info in entries if (model := opinfo.create_model(info)))
    for name, model in itertools.islice(models, DRAWN_ENTRY_COUNT):
        result = opinfo.run_exporter("export_model", model)
        assert (result["outcome"] == opinfo.FAILED) == (name in KNOWN_FAILURES), (name, result)


@pytest.mark.parametrize(
    "name",
    [
        "nn.functional.avg_pool2d",  # The translation computes incorrect values.
        "var.unbiased",  # So does that of an operator in its decomposition.
        "squeeze_copy",  # The translation does not load.
        "nn.functional.pad.circular",  # It fails to run.
        "cov",  # It cannot be captured.
        "histogramdd",  # It returns a list.
        "lu_solve",
        "grid_sampler_3d",
    ],
)
def test_each_kind_of_failure_is_repaired(opinfo, name):
    opinfo.run_export_model(opinfo.create_model(get_entries(opinfo, name)[0]))


@pytest.mark.parametrize(
    "name",
    [
        *("allclose", "corrcoef", "cov", "equal", "narrow", "nn.functional.gaussian_nll_loss"),
        *("as_strided_scatter", "diagonal_scatter", "_segment_reduce", "squeeze.multiple"),
    ],
)
def test_equivalents_match_pytorch_on_all_samples(opinfo, name):
    from ortlab.torch.capture import EQUIVALENTS
    from ortlab.torch.decompositions import DECOMPOSITIONS

    functions = {key.__name__: value for key, value in EQUIVALENTS.items()}
    functions |= {key.overloadpacket.__name__: value for key, value in DECOMPOSITIONS.items()}
    for info in get_entries(opinfo, name):
        function = functions[info.name.rpartition(".")[2].lstrip("_")]
        for sample in info.sample_inputs("cpu", torch.float64):
            expected = info.op(sample.input, *sample.args, **sample.kwargs)
            actual = function(sample.input, *sample.args, **sample.kwargs)
            torch.testing.assert_close(actual, expected, equal_nan=True)
