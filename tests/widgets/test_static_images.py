"""The static images that are saved with a notebook."""

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

import ortlab
from tests.graph_view.models import make_model_from_nodes

NAME = "é注$x^$\x01"
FEEDS = {"x": np.ones((2, 3), np.float32)}


def make_model(op_type):
    return make_model_from_nodes((NAME, op_type, ["x"], ["y"]))


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize(
    "arguments",
    [
        lambda: [make_model("Relu")],
        lambda: [make_model("Relu"), FEEDS],
        lambda: [ortlab.compare(make_model("Relu"), make_model("Neg"), FEEDS)],
        lambda: [{NAME: FEEDS["x"]}],
    ],
    ids=["graph", "profile", "comparison", "tensor"],
)
def test_a_name_is_drawn_as_plain_text_with_available_glyphs(arguments):
    view = ortlab.show(*arguments())
    view._repr_mimebundle_()
    with matplotlib.rc_context({"text.usetex": True}):
        figure = view.to_figure()
    labels = [text for text in figure.findobj(Text) if "é?$x^$?" in text.get_text()]
    assert labels and not any(text.get_usetex() for text in labels)


def test_the_ends_of_a_narrow_histogram_differ():
    histogram = ortlab.show(np.linspace(1, 1.0001, 100)).to_figure().axes[1]
    assert [label.get_text() for label in histogram.get_xticklabels()] == ["1", "1.0001"]
