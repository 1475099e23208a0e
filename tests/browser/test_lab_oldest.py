"""The extension on the oldest JupyterLab that it supports."""

import os

import onnx

from tests.browser.extension import Window
from tests.browser.lab import serve_lab
from tests.browser.test_lab_ops import (
    C_KERNEL,
    READY,
    SCALE,
    expect,
    get_kernel_row,
    run_failing_cell,
)
from tests.graph.support import parse_model
from tests.support import require_dependency


def test_jupyterlab_4_4_has_the_panel_marks_views_and_tabs(
    browser, installed, tmp_path, monkeypatch
):
    directory = os.environ.get("OLDEST_JUPYTERLAB_PATH")
    require_dependency(directory, "OLDEST_JUPYTERLAB_PATH is not set; see .ci/run")
    monkeypatch.setenv("PYTHONPATH", directory)
    monkeypatch.setenv("JUPYTERLAB_DIR", f"{directory}/share/jupyter/lab")
    with serve_lab(tmp_path, browser, installed, base="/old") as lab, lab.open_notebook() as page:
        window = Window(page.page, page.path, page.errors)
        assert window.page.evaluate("jupyterapp.version").startswith("4.4.")
        expect(window.show_view(f"{SCALE}\nortlab.show(np.eye(40))")).to_contain_text("float64")
        window.execute_command("ortlab:show-ops")
        expect(get_kernel_row(window, "numpy").get_by_role("radio")).to_be_checked()
        cell = run_failing_cell(window, C_KERNEL.format(name="c", value="nope"))
        expect(cell.locator(".ortlab-diagnostic")).to_have_text("nope")

        model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
        onnx.save(model, lab.root / "small.onnx")
        expect(window.open_file("small.onnx").locator(READY)).to_contain_text("Relu")
        window.execute_command("docmanager:save-all")
        assert onnx.load(lab.root / "small.onnx") == model
        window.execute_command("docmanager:open", path=window.path.name)
        # The installed Notebook has an extension of its own, which requires a newer JupyterLab.
        window.errors[:] = [error for error in window.errors if "/@jupyter-notebook/" not in error]
