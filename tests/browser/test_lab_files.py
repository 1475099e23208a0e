"""Models and arrays as documents, and the server's route behind them."""

import http.client
import io
import json
import os
import pickle
import signal
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.browser.extension import open_window
from tests.browser.test_graph import Graph
from tests.graph.support import convert_to_rten_bytes, parse_model
from tests.graph_view.models import make_transformer
from tests.support import require_module

expect = require_module("playwright.sync_api").expect
expect.set_options(timeout=30_000)

READY = "[data-ortlab-ready]"
WORKSPACES = "jupyterapp.serviceManager.workspaces.list().then(JSON.stringify)"
SPECIAL_FILE_NAME = "my modèl #1%.onnx"
UNKNOWN_OP_MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.acme": 1]>
g (float[batch, 4] x) => (float[batch, 4] y) { t = com.acme.Swirl<turns = 2>(x)  y = Relu(t) }
"""


def make_large_model():
    model = parse_model("g (float[1, 2048] x) => (float[1, 2048] y) { [heavy] y = MatMul(x, w) }")
    weight = np.full((2048, 2048), 0.625, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


class UnpickleDetector:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(scope="module")
def root(installed_lab):
    root = installed_lab.root
    onnx.save(make_large_model(), root / "heavy.onnx")
    onnx.save(make_transformer(4), root / SPECIAL_FILE_NAME)
    onnx.save(onnx.parser.parse_model(UNKNOWN_OP_MODEL), root / "unknown.onnx")
    small = parse_model("g (float[2] x) => (float[2] y) { [only] y = Relu(x) }")
    (root / "small.rten").write_bytes(convert_to_rten_bytes(small))
    (root / "cut.onnx").write_bytes((root / "heavy.onnx").read_bytes()[:99_999])
    np.save(root / "one.npy", np.arange(600.0).reshape(20, 30))
    trap = np.array([UnpickleDetector(root / "unpickled")])
    np.savez(root / "many.npz", first=np.ones((3, 4)), trap=trap, second=np.arange(7))
    (root / "pickle.npy").write_bytes(pickle.dumps(trap))
    for path in (root / ".hidden.onnx", root.parent / "outside.onnx"):
        onnx.save(small, path)
    return root


@pytest.fixture(scope="module")
def shared_window(installed_lab, root):
    with open_window(installed_lab) as window:
        yield window


@pytest.fixture
def window(shared_window):
    yield shared_window
    shared_window.execute_command("application:close-all")
    shared_window.check_console()


def list_viewer_pids(lab):
    """The ids of the server's processes that read files, oldest first."""
    tasks = Path(f"/proc/{lab.pid}/task").iterdir()
    children = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
    return [pid for pid in children if b"lab.viewer" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def wait_until(condition, window):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        window.page.wait_for_timeout(50)


def get_handshake_status(lab, path, token=True, **headers):
    """The status of the WebSocket handshake. `http.client` does not normalize `..` in `path`."""
    headers |= {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    headers |= {"Sec-WebSocket-Key": "A" * 22 + "=="}
    headers |= {"Authorization": f"token {lab.token}"} if token else {}
    return send_request(lab, "GET", f"view/{path}", headers)


def send_request(lab, method, route, headers):
    url = urlsplit(lab.url)
    connection = http.client.HTTPConnection(url.netloc, timeout=30)
    try:
        connection.request(method, f"{url.path}/ortlab/{route}", headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_a_model_opens_without_downloading_or_modifying_it(window, root):
    before, received = (root / "heavy.onnx").read_bytes(), []
    page = window.page
    page.on("websocket", lambda s: s.on("framereceived", lambda data: received.append(len(data))))
    page.evaluate("performance.clearResourceTimings()")
    graph = Graph(window.open_file("heavy.onnx").locator(READY))
    graph.click_item("heavy")
    graph.panel.get_by_role("button", name="Statistics and values").click()
    expect(graph.panel).to_contain_text("0.625")
    page.keyboard.press("Control+s")
    window.execute_command("docmanager:save-all")
    fetched = page.evaluate(
        "performance.getEntriesByType('resource').map((e) => e.decodedBodySize)"
    )
    assert received and sum(received) + sum(fetched) < len(before) / 10
    assert (root / "heavy.onnx").read_bytes() == before
    assert not list(root.glob(".ipynb_checkpoints/*.onnx"))
    for dialog in page.locator(".jp-Dialog").all():
        dialog.get_by_role("button").last.click()

    optimized_button = graph.root.get_by_role("button", name="Optimised")
    optimized_button.click()
    expect(optimized_button).to_have_attribute("aria-pressed", "true")


def test_a_changed_file_is_not_mixed_with_the_old_one(window, root):
    onnx.save(make_large_model(), root / "changing.onnx")
    graph = Graph(window.open_file("changing.onnx").locator(READY))
    graph.root.wait_for()
    onnx.save(parse_model("g (float x) => (float y) { [new] y = Neg(x) }"), root / "changing.onnx")
    graph.click_item("heavy")
    expect(graph.panel).to_contain_text("changing.onnx has changed on disk")
    window.run_palette_command("Reload the Model or Array")
    wait_until(lambda: "new" in graph.get_collapsed_names(), window)


def test_a_tab_follows_a_rename_and_cannot_be_saved_over_another_file(window, root):
    onnx.save(make_large_model(), root / "before.onnx")
    graph = Graph(window.open_file("before.onnx").locator(READY))
    graph.root.wait_for()
    window.page.evaluate("jupyterapp.serviceManager.contents.rename('before.onnx', 'after.onnx')")
    expect(graph.panel).to_contain_text("after.onnx")
    assert (root / "after.onnx").exists()
    wait_until(lambda: "ortlab:after.onnx" in window.page.evaluate(WORKSPACES), window)
    wait_until(lambda: '"ortlab:before.onnx":' not in window.page.evaluate(WORKSPACES), window)
    window.execute_command("docmanager:save-all")
    assert not window.page.evaluate("jupyterapp.shell.currentWidget.context.contentsModel.writable")
    expect(window.page.locator(".jp-Dialog")).to_have_count(0)
    (root / "before.onnx").touch()  # At a reload Lab asks for each recent file, and logs a 404.
    window.page.evaluate("void jupyterapp.commands.execute('docmanager:save-as')")
    window.page.locator(".jp-Dialog", has_text="only shows the file").get_by_text("Close").click()


def test_reloading_a_deleted_file_says_that_it_is_gone(window, root):
    path = root / "deleted.npy"
    np.save(path, np.ones(3))
    tab = window.open_file(path.name)
    tab.locator(READY).wait_for()
    path.unlink()
    window.execute_command("ortlab:reload")
    expect(tab.get_by_role("alert")).to_have_text("deleted.npy no longer exists.")
    path.touch()  # At a reload Lab asks for each recent file.
    window.errors[:] = [error for error in window.errors if "404" not in error]


def test_missing_external_data_is_reported(window, root):
    path = root / "external.onnx"
    onnx.save(make_large_model(), path, save_as_external_data=True, location="lost.data")
    (root / "lost.data").unlink()
    fault = window.open_file(path.name).locator(READY).get_by_text("External data is missing")
    expect(fault).to_contain_text("'lost.data': there is no such file")
    expect(fault).to_be_visible()


def test_an_rten_file_opens(window):
    assert "only" in Graph(window.open_file("small.rten").locator(READY)).get_collapsed_names()


def test_arrays_open_and_nothing_is_unpickled(window, root):
    expect(window.open_file("one.npy").locator(READY)).to_contain_text("599")
    tab = window.open_file("many.npz")
    expect(tab.get_by_role("tab")).to_have_text(["first", "second"])
    expect(tab).to_contain_text("trap is left out. It holds pickled Python objects")
    tab.get_by_role("tab", name="second").click()
    expect(tab).to_contain_text("int64")
    expect(window.open_file("pickle.npy").get_by_role("alert")).to_contain_text("not a NumPy file")
    assert not (root / "unpickled").exists()


def test_a_corrupt_model_shows_an_error_in_its_tab(window):
    alert = window.open_file("cut.onnx").get_by_role("alert")
    expect(alert).to_contain_text("Cannot read 'cut.onnx': it starts like an ONNX model, but is")


def test_tabs_follow_the_theme_receive_keys_and_are_restored(window):
    window.open_file("one.npy").locator(READY).wait_for()
    graph = Graph(window.open_file(SPECIAL_FILE_NAME).locator(READY))
    graph.root.wait_for()
    window.page.keyboard.press("/")
    expect(graph.search).to_be_focused()

    def get_brightness():
        return np.mean(Image.open(io.BytesIO(graph.canvas.screenshot())).convert("L"))

    assert get_brightness() > 200
    window.set_theme(dark=True)
    wait_until(lambda: get_brightness() < 60, window)
    window.set_theme(dark=False)

    wait_until(lambda: window.page.evaluate(WORKSPACES).count("ortlab:my mod") >= 2, window)
    window.page.reload()
    window.wait_until_restored()
    assert graph.get_collapsed_names()
    window.page.get_by_role("tab", name="one.npy").click()
    expect(window.page.locator(".ortlab-tab:visible")).to_contain_text("599")


def test_a_notebook_from_a_model_runs_once_its_stub_has_a_body(window, root):
    (root / "unknown.ipynb").write_text("not to be overwritten")
    window.open_file("unknown.onnx").locator(READY).wait_for()
    window.run_palette_command("New Notebook for This Model")
    window.page.wait_for_function("jupyterapp.shell.currentWidget.title.label === 'unknown1.ipynb'")
    window.wait_for_kernel()
    assert (root / "unknown.ipynb").read_text() == "not to be overwritten"
    stub = window.get_cell_sources()[2]
    assert "def Swirl(x0: ortlab.Float32" in stub and "turns: int" in stub
    cell = "jupyterapp.shell.currentWidget.model.sharedModel.cells[2]"
    window.page.evaluate(f"(s) => {cell}.setSource(s)", stub.replace("...  #", "return x0  #"))
    window.run_all()
    expect(window.page.locator(".jp-Cell").last.locator(READY).first).to_contain_text("Swirl")
    window.execute_command("docmanager:save")
    window.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")


def test_an_op_from_a_tabs_selection_goes_into_a_new_notebook(window):
    graph = Graph(window.open_file("small.rten").locator(READY))
    graph.click_item("only")
    graph.panel.get_by_role("button", name="Make an op").click()
    window.page.wait_for_function("jupyterapp.shell.currentWidget.title.label === 'small.ipynb'")
    window.wait_for_kernel()
    load, op, *_ = window.get_cell_sources()
    assert "ortlab.load('small.rten')" in load and "@ortlab.op" in op
    window.execute_command("docmanager:save")
    window.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")


def test_a_viewer_process_blocks_no_other_and_exits_with_its_tab(window, installed_lab):
    wait_until(lambda: len(list_viewer_pids(installed_lab)) == 1, window)
    (spare,) = list_viewer_pids(installed_lab)
    os.kill(spare, signal.SIGSTOP)  # Simulates a model that never finishes loading.
    blocked_tab = window.open_file("heavy.onnx")
    expect(blocked_tab.get_by_role("status")).to_have_text("Reading heavy.onnx…")
    window.open_file("small.rten").locator(READY).wait_for()
    os.kill(spare, signal.SIGKILL)  # Simulates a crash.
    expect(window.open_file("heavy.onnx").get_by_role("alert")).to_contain_text("stopped reading")
    window.execute_command("application:close-all")
    wait_until(lambda: len(list_viewer_pids(installed_lab)) == 1, window)


def test_the_view_route_checks_authorization_and_path(installed_lab, root):
    lab = installed_lab
    assert get_handshake_status(lab, "small.rten") == 101
    assert get_handshake_status(lab, "small.rten", token=False) == 403
    assert get_handshake_status(lab, "small.rten", **{"X-Deny": "read contents"}) == 403
    outside = str(root.parent / "outside.onnx")
    for path in ("../outside.onnx", "..%2Foutside.onnx", "%2e%2e/outside.onnx", outside):
        assert get_handshake_status(lab, path) == 404, path
    assert (
        get_handshake_status(lab, ".hidden.onnx") == get_handshake_status(lab, "absent.onnx") == 404
    )


def test_the_prepare_route_checks_authorization(installed_lab):
    def post_prepare(**headers):
        return send_request(installed_lab, "POST", "prepare", headers)

    token = {"Authorization": f"token {installed_lab.token}"}
    assert post_prepare(**token) == 204
    assert post_prepare() == post_prepare(**token, **{"X-Deny": "read contents"}) == 403


def test_the_server_never_loads_onnx_runtime(installed_lab, installed):
    assert "onnxruntime" not in Path(f"/proc/{installed_lab.pid}/maps").read_text()
    manifest = installed.parents[1] / "share/jupyter/labextensions/ortlab/package.json"
    assert json.loads(manifest.read_text())["name"] == "ortlab"
