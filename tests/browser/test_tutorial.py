"""The first two notebooks, in JupyterLab."""

from pathlib import Path

import pytest

from tests.support import download_minilm

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
READY = "[data-ortlab-ready]"
COUNT_COLORS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(data.buffer)).size;
}"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["01_first_op", "02_real_model"])
def test_the_three_views_are_drawn(lab, name, tmp_path):
    if name == "02_real_model":
        download_minilm()
    with lab.open_notebook(path=NOTEBOOKS / f"{name}.ipynb") as notebook:
        notebook.page.set_viewport_size(
            {"width": 1200, "height": 6000}
        )  # So that no cell is hidden.
        notebook.run_all()
        for kind in ("graph", "profile", "tensor"):
            view = notebook.page.locator(f".ortlab-{kind}:is({READY}, {READY} *)").first
            view.wait_for()
            notebook.page.wait_for_function(
                f"canvas => ({COUNT_COLORS})(canvas) > 5",
                arg=view.locator("canvas").first.element_handle(),
            )
        notebook.page.screenshot(path=tmp_path / f"{name}.png")
