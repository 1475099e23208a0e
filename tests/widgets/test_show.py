import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import ortlab
from ortlab import Float, OrtlabError
from ortlab.widgets.graph import GraphView
from tests.profiling.sleep_op import parse_graph

FEEDS = {"x": np.array([-1, 3, 5], "f4")}
FACTOR = 3.0
MODEL = parse_graph("""g (float[3] x) => (float[3] y) <float[1] w = {0.5}> {
    ["weigh"] a = Mul(x, w)
    ["scale"] b = naps.Times(a)
    ["flip"] y = Neg(b)
}""")


@pytest.fixture(autouse=True)
def times_op():
    @ortlab.op(domain="naps")
    def Times(x: Float[...], *, factor: float = 4.0) -> Float[...]:
        return factor * x

    return Times


def get_displayed_values(view):
    return {name: tensor.array.tolist() for name, tensor in view.tensors.tensors.tensors.items()}


def get_mimebundle(value):
    from IPython.core.formatters import DisplayFormatter

    return DisplayFormatter().format(value)[0]


def test_a_model_in_any_representation_shows_its_graph(tmp_path, times_op):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL.SerializeToString())
    for value in (MODEL, path, str(path), path.read_bytes(), ortlab.Session(MODEL), times_op):
        assert isinstance(ortlab.show(value), GraphView)


def test_arrays_are_shown_alone_in_lists_or_by_name():
    def get_titles(value):
        return [line.split(":")[0] for line in repr(ortlab.show(value)).splitlines()]

    x = FEEDS["x"]
    assert get_titles(x) == ["float32[3]"]
    assert get_titles([x, x[:2]]) == get_titles((x, x[:2])) == ["[0] float32[3]", "[1] float32[2]"]
    assert get_titles({"x": x, "n": 3}) == ["x float32[3]", "n int64[]"]
    assert get_titles([[1.5, 2]]) == ["float64[1, 2]"]


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: ortlab.Session(MODEL).profile(FEEDS),
        lambda: ortlab.show(ortlab.Session(MODEL), FEEDS),
        lambda: ortlab.show(ortlab.Session(MODEL).profile(FEEDS)),
        lambda: ortlab.compare(MODEL, MODEL, FEEDS),
        lambda: ortlab.show(FEEDS["x"], against=2 * FEEDS["x"]),
    ],
    ids=["profile", "linked", "shown profile", "comparison", "difference"],
)
def test_each_view_has_a_widget_a_small_image_and_deterministic_text(create_value):
    first, second = get_mimebundle(create_value()), get_mimebundle(create_value())
    assert set(first) == {"text/plain", "image/png", "application/vnd.jupyter.widget-view+json"}
    assert first["text/plain"] == second["text/plain"]
    assert 1000 < len(first["image/png"]) < 40_000


def test_a_selection_shows_its_boundary_tensors():
    view = ortlab.show(MODEL, FEEDS)
    assert get_displayed_values(view) == {"x": [-1, 3, 5], "y": [2, -6, -10]}
    view.timings.selection = ["weigh"]
    assert view.graph.selection == ["weigh"]
    assert get_displayed_values(view) == {"x": [-1, 3, 5], "w": [0.5], "a": [-0.5, 1.5, 2.5]}
    view.graph.selection = ["scale", "flip"]
    assert view.timings.selection == view.selection == ["scale", "flip"]
    assert list(get_displayed_values(view)) == ["a", "y"]


def test_only_a_kernel_of_the_model_makes_the_view_stale(times_op):
    view = ortlab.show(ortlab.Session(MODEL), FEEDS)

    @ortlab.op(domain="naps")
    def Unused(x: Float[...]) -> Float[...]:
        return x

    assert not view.stale
    times_op.native("KERNEL { *out = x; }", name="same")
    assert view.stale == "the kernel of Times has changed since this run."
    with times_op.use("numpy"):
        assert not view.stale
    earlier = view.profile
    view.rerun()
    assert not view.stale
    assert view.timings.before is earlier
    assert get_displayed_values(view)["y"] == [0.5, -1.5, -2.5]


def test_a_changed_global_of_the_kernel_makes_the_view_stale(times_op, monkeypatch):
    @times_op.kernel
    def scaled(x):
        return FACTOR * x

    view = ortlab.show(MODEL, FEEDS)
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    ortlab.registry.refresh_captures()  # As after every cell.
    assert view.stale


def test_a_view_has_its_own_docstring():
    assert ortlab.show(MODEL).__doc__ == GraphView.__doc__


def test_a_closed_view_is_freed():
    view = ortlab.show(MODEL, FEEDS)
    reference = weakref.ref(view)
    view.close()
    del view
    gc.collect()
    assert reference() is None


def test_an_op_is_shown_with_its_kernels_and_without_running_any(times_op, monkeypatch):
    times_op.native("KERNEL { *out = x; }", name="device")
    monkeypatch.setattr(times_op.kernels["device"], "language", "cuda")
    view = ortlab.show(times_op)
    assert view.selection == ["Times"]
    assert view._displayed.get_op_details(0)["kernels"][-1] == {
        "name": "device",
        "language": "cuda",
        "source": "KERNEL { *out = x; }",
        "isCurrent": True,
    }


def test_an_op_is_shown_on_its_inputs(times_op):
    assert get_displayed_values(ortlab.show(times_op, [FEEDS["x"]]))["output0"] == [-4, 12, 20]
    assert get_displayed_values(ortlab.show(times_op, {**FEEDS, "factor": 2.0}))["output0"] == [
        -2,
        6,
        10,
    ]


@pytest.mark.parametrize("feeds", [{}, {"x": np.zeros(3)}, {"x": np.zeros(4, "f4")}], ids=str)
def test_invalid_feeds_report_the_expected_type(feeds):
    with pytest.raises(OrtlabError, match=r"float32\[3\]"):
        ortlab.show(ortlab.Session(MODEL), feeds)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.zeros(2), {"feeds": np.zeros(2)}, "against=other"),
        (np.zeros(2), {"against": np.zeros(3)}, "shapes must be equal"),
        (MODEL, {"against": MODEL}, "use ortlab.compare"),
        (MODEL, {"feeds": [np.zeros(3)]}, "dict"),
        ([[1], [1, 2]], {}, "Cannot show this list"),
        (np.zeros(2, "i4,f4"), {}, "not a number or text"),
        (object(), {}, "a comparison or arrays, not this object"),
    ],
)
def test_unsupported_values_are_rejected(value, options, message):
    with pytest.raises(OrtlabError, match=message):
        ortlab.show(value, **options)


def test_widgets_are_not_imported_until_one_is_shown():
    check = (
        "import sys, ortlab; ortlab.show; assert not {'ipywidgets', 'matplotlib'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
