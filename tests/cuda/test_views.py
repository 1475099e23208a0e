"""The data sent to the views when part of a model runs on a GPU."""

import pytest

import ortlab
from tests.widgets.gpu_profiles import CPU, CUDA, FEEDS, get_placement, make_mixed_provider_model

pytestmark = pytest.mark.gpu


def test_a_numpy_op_between_cuda_nodes_is_shown_with_its_two_copies():
    view = ortlab.show(ortlab.Session(make_mixed_provider_model(), providers=[CUDA, CPU]), FEEDS)
    providers = {"before": "CUDA", "halve": "CPU", "after": "CUDA"}
    to_host, to_device = ("a", "CUDA", "CPU"), ("b", "CPU", "CUDA")
    assert get_placement(view.graph) == (
        providers,
        {to_host: ("before", ["halve"]), to_device: ("halve", ["after"])},
    )
    assert all(copy["seconds"] > 0 for copy in view.graph._placement_overlay["copies"])

    table = view.timings.get_initial_state()
    assert table["providers"] == ["CUDA", "CPU"]
    assert {row["name"]: row["provider"] for row in table["nodes"] if row["sources"]} == providers
    assert [lane["label"] for lane in table["spans"]["lanes"][:2]] == ["GPU", "CPU"]
    copies = {row["copy"]["tensor"]: row["name"] for row in table["nodes"] if "copy" in row}
    a, b = copies["a"], copies["b"]

    view.graph.optimized = True
    assert get_placement(view.graph) == (
        providers,
        {to_host: (a, [a, "halve"]), to_device: (b, [b, "after"])},
    )
    view.selection = [b]
    assert list(view.tensors.tensors.tensors) == ["b"]

    assert repr(view).splitlines()[1:] == [
        "  on CUDA: 1 Exp, 1 Sub",
        "  on CPU: 1 Halve",
        "  copies: a float32[2, 3] to CPU, b float32[2, 3] to CUDA",
    ]
    assert view._repr_mimebundle_()[0]["image/png"] and view.graph.to_figure().texts
