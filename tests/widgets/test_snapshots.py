"""A view shows one run, and hides no value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortlab
from ortlab import OrtlabError
from ortlab.profiling.benchmark import Benchmark, Row
from ortlab.widgets.graph.markdown import render_markdown
from ortlab.widgets.tensor import snapshot
from ortlab.widgets.tensor.service import NAN_COLOR, TensorService
from ortlab.widgets.text_formatting import format_labels
from tests.profiling.sleep_op import parse_graph
from tests.widgets.scaled_model import (
    BUILTIN_MODEL,
    CUSTOM_MODEL,
    define_triple_op,
    make_feeds,
    set_factor,
)


def get_tensors(view):
    return {name: tensor.array.tolist() for name, tensor in view.tensors.tensors.tensors.items()}


def test_a_result_that_is_shown_after_an_edit_is_already_stale():
    op = define_triple_op()
    profile = ortlab.Session(CUSTOM_MODEL).profile(make_feeds(), runs=2)
    comparison = ortlab.compare(BUILTIN_MODEL, CUSTOM_MODEL, make_feeds())
    set_factor(op, 4)
    timed, compared = ortlab.show(profile), ortlab.show(comparison)
    assert timed.stale == compared.stale == "the kernel of Triple has changed since this run."
    with pytest.raises(OrtlabError, match="Run again first"):
        timed.timings.run_sweep("scale", None)
    timed.rerun()
    assert (timed.stale, timed.profile.runs) == ("", 2)


def test_a_comparison_of_named_kernels_follows_only_those():
    op = define_triple_op()
    set_factor(op, 4)
    kernels = {op: ("numpy", "edited")}
    view = ortlab.show(ortlab.compare(CUSTOM_MODEL, CUSTOM_MODEL, make_feeds(), kernels=kernels))
    assert view.comparison.models[1].name == "custom with Triple kernel edited"
    op.use("numpy")
    assert not view.stale
    set_factor(op, 3)
    assert view.stale
    view.rerun()
    assert (view.stale, view.comparison.first) == ("", None)


def test_a_comparison_keeps_the_feeds_that_it_ran():
    feeds = make_feeds()
    comparison = ortlab.compare(BUILTIN_MODEL, BUILTIN_MODEL, feeds)
    feeds["x"][:] = 0
    assert comparison.values("a")[0].tolist() == [1, 3, 5]


@given(st.sampled_from(["u1", "f2", "f4", "c16"]), st.sampled_from("CF"), st.integers(0, 34))
def test_any_changed_element_of_an_uncopied_array_is_detected(dtype, order, index):
    array = np.zeros((5, 7), dtype, order=order)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "MAX_COPIED_BYTES", 0)
        arrays = snapshot.ArraySnapshot(TensorService({"": array}).tensors.values())
    assert not arrays.has_changed()
    array.flat[index] = 1
    assert arrays.has_changed()


def test_a_scope_with_many_weights_shows_its_inputs_and_outputs():
    weights = ", ".join(f"float[1] w{i} = {{1}}" for i in range(20))
    nodes = " ".join(f'["n{i}"] t{i + 1} = Add(t{i}, w{i})' for i in range(20))
    model = parse_graph(f"g (float[1] t0) => (float[1] t20) <{weights}> {{ {nodes} }}")
    view = ortlab.show(model, {"t0": np.zeros(1, "f4")})
    view.selection = [f"n{i}" for i in range(1, 19)]
    assert get_tensors(view) == {"t1": [1], "t19": [19]}


@pytest.mark.parametrize(
    ("array", "mode"),
    [
        (np.zeros((1, 4, 64, 64), "f4"), "heatmap"),
        (np.linspace(-3, 3, 3 * 64 * 64).reshape(3, 64, 64), "heatmap"),
        (np.linspace(0, 1, 3 * 64 * 64).reshape(3, 64, 64), "image"),
        (np.full((4, 64, 64), 200, "u1"), "image"),
    ],
)
def test_only_what_looks_like_an_image_opens_as_one(array, mode):
    assert TensorService({"": array}).describe_tensor("")["window"]["mode"] == mode


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("channel", [0, 3, 5])
def test_a_non_finite_value_in_any_channel_is_drawn(channel, value):
    array = np.zeros((1, 6, 64, 64), "f4")
    array[0, channel, 7, 9] = value
    service = TensorService({"": array})
    tensor = service.describe_tensor("")
    np.testing.assert_equal(tensor["rendering"]["values"][7, 9], value)
    window = {**tensor["window"], "mode": "image", "channel": 1}
    assert tuple(service.render_window("", window)["colors"][7, 9]) == NAN_COLOR
    assert str(value) in service.probe_element("", window, None)["text"]


@pytest.mark.parametrize("change", [0.5, -0.5, np.nan])
def test_a_difference_opens_on_the_slice_with_the_largest_one(change):
    expected = np.zeros((2, 5, 40, 50))
    actual = expected.copy()
    actual[0, 1, 0, 0], actual[1, 3, 7, 9] = 0.1, change
    tensor = ortlab.show(actual, against=expected).get_initial_state()["tensor"]
    assert tensor["window"]["cursor"] == [1, 3, 0, 0]


def test_the_error_bar_of_a_benchmark_spans_its_quartiles():
    row = Row("numpy", (4,), 4, 1, seconds=2.0, spread=8.0)
    axes = Benchmark("Op", [row], {row: (1.0, 9.0)}).to_figure().axes[1]
    assert axes.collections[0].get_segments()[0][:, 0].tolist() == [1, 9]


def test_the_labels_of_a_figure_keep_the_part_that_differs():
    labels = format_labels([f"/encoder/layer.{i}/attention/self/query/MatMul" for i in (0, 1)], 28)
    assert [label[:8] for label in labels] == ["layer.0/", "layer.1/"]
    assert all(len(label) == 28 and label.endswith("/MatMul") for label in labels)


@pytest.mark.parametrize(
    ("markdown", "html"),
    [
        ("`x` is **new**", "<code>x</code> is <strong>new</strong>"),
        ("a*x + b*y", "a*x + b*y"),
        ("<img src=x onerror=f()>", "&lt;img src=x onerror=f()&gt;"),
        ("[a](javascript:f())", "[a](javascript:f())"),
        ("[a](Broadcasting.md)", "<a>a</a>"),
        ("![a](//onnx.ai/a.png)", "!<a>a</a>"),
    ],
)
def test_documentation_is_rendered_without_active_content(markdown, html):
    assert render_markdown(markdown) == f"<p>{html}</p>\n"
