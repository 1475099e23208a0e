"""Loading of the views' bundle and initial state."""

import json

from tests.browser.test_graph import PRELUDE, Graph, expect

TEN_VIEWS = "for _ in range(10):\n    display(GraphView(make_transformer(4)))"
DROP_ONE_REQUEST = """
def reply(view, _, message, buffers, answer=reply, dropped=[]):
    if dropped or message["method"] != "get_initial_state":
        return answer(view, _, message, buffers)
    dropped.append(message)
"""


def test_views_render_with_a_busy_kernel_and_after_reload(lab, tmp_path):
    release = tmp_path / "release"
    # Without a subshell for comms, as in older JupyterLabs, no request is answered during a cell.
    busy = f"import time\nwhile not os.path.exists({str(release)!r}): time.sleep(0.05)"
    block_replies = (
        "import os\nfrom ortlab.widgets.base import View\nreply = View._handle_message\n"
        f"View._handle_message = lambda *args: os.path.exists({str(release)!r}) and reply(*args)"
    )
    with lab.open_notebook(PRELUDE, block_replies, TEN_VIEWS, busy) as notebook:
        page = notebook.page
        views = page.locator("[data-ortlab-ready]")
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        expect(views).to_have_count(10, timeout=60_000)
        release.touch()
        notebook.wait_for_kernel()

        notebook.execute_command("@jupyter-widgets/jupyterlab-manager:saveWidgetState")
        notebook.execute_command("docmanager:save")
        saved = notebook.path.read_text()
        assert len(json.loads(saved)["metadata"]["widgets"].popitem()[1]["state"]) >= 10
        assert len(saved) < 1_000_000

        notebook.evaluate_python(f"exec({DROP_ONE_REQUEST!r}, globals())")
        page.reload()
        notebook.wait_for_kernel()
        expect(views).to_have_count(10, timeout=60_000)
        assert "mask" in Graph(views.last).get_collapsed_names()

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(views.last.get_by_role("alert")).to_contain_text("The kernel has restarted")
        page.reload()
        static_images = page.locator(".jp-OutputArea img[src^='data:image/png']")
        expect(static_images).to_have_count(10, timeout=60_000)
