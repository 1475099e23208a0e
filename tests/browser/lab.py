"""A real JupyterLab on the loopback interface, and notebooks in it under Chromium."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    # Every request but those to this machine fails inside the browser, even from a closing page.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise off-screen cells are removed from the DOM.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
VIEW = ":not([data-role=graph], [data-role=detail]) > [data-ortlab-ready]:not(.ortlab-group)"
TIMEOUT = 60  # seconds


def find_chromium():
    return next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )


@contextlib.contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)


def new_page(browser, errors, width=1400, height=1000):
    """A page that appends its uncaught exceptions and console errors to `errors`."""
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(TIMEOUT * 1000)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
    return page


@contextlib.contextmanager
def serve_lab(directory, browser, python=sys.executable, app="jupyterlab", base="", options=()):
    """Run JupyterLab with all its files under `folder`. `base` is a base URL, such as "/a"."""
    root = directory / "root"
    root.mkdir()
    for name, values in SETTINGS.items():
        path = directory / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    (directory / "config/labconfig").mkdir(parents=True)
    # The debugger logs an error if a notebook is closed while it is still attaching.
    disabled = {"disabledExtensions": {"@jupyterlab/debugger-extension": True}}
    (directory / "config/labconfig/page_config.json").write_text(json.dumps(disabled))
    token = secrets.token_hex()
    environment = {
        **os.environ,
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(directory / "config"),
        "JUPYTER_DATA_DIR": str(directory / "data"),
        "JUPYTER_RUNTIME_DIR": str(directory / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(directory / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(directory / "workspaces"),
        "IPYTHONDIR": str(directory / "ipython"),
    }
    command = [python, "-m", app, "--no-browser", "--allow-root", *options]
    command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command += [f"--ServerApp.base_url={base}/"]
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    log = directory / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=root, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        info = json.loads(next((directory / "runtime").glob("jpserver-*.json")).read_text())
        yield Lab(browser, f"http://127.0.0.1:{info['port']}{base}", token, root, server.pid)
    finally:
        server.terminate()
        server.wait()


class Lab:
    def __init__(self, browser, url, token, root, pid):
        self.browser, self.url, self.token, self.root, self.pid = browser, url, token, root, pid
        self._workspace_ids = itertools.count()

    @contextlib.contextmanager
    def open_notebook(self, *cells, path=None):
        """Open a new notebook of `cells`, or a copy of `path`. A console error fails the block."""
        name = f"notebook{next(self._workspace_ids)}"
        content = nbformat.read(path, 4) if path else nbformat.v4.new_notebook()
        content.cells += map(nbformat.v4.new_code_cell, cells)
        content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(content, self.root / f"{name}.ipynb")
        errors = []
        page = new_page(self.browser, errors)
        try:
            page.goto(f"{self.url}/lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}")
            notebook = Notebook(page, self.root / f"{name}.ipynb", errors)
            notebook.wait_for_kernel()
            yield notebook
            notebook.check_console()
            page.evaluate(f"{PANEL}.sessionContext.shutdown()")
        finally:
            page.close()


PANEL = "jupyterapp.shell.currentWidget"


class Notebook:
    def __init__(self, page, path, errors):
        self.page, self.path, self.errors = page, path, errors

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle'")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def execute_command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def run_all(self):
        """Run every cell. An exception in one fails the test."""
        self.execute_command("notebook:run-all-cells")
        self._check_outputs(self.page)

    def clear_cells(self):
        cells = f"{PANEL}.model.sharedModel"
        self.page.evaluate(f"{cells}.deleteCellRange(1, {cells}.cells.length)")

    def add_cell(self, source):
        """Add a cell at the end, and make it the active one."""
        self.page.evaluate(
            f"""source => {{
                const notebook = {PANEL}.content;
                const cell = {{cell_type: "code", source, metadata: {{trusted: true}}}};
                notebook.model.sharedModel.addCell(cell);
                notebook.deselectAll();
                notebook.activeCellIndex = notebook.widgets.length - 1;
            }}""",
            source,
        )

    def run_cell(self, source):
        """Add a cell at the end and run it. Returns the locator of its output."""
        self.add_cell(source)
        self.execute_command("notebook:run-cell")
        cells = self.page.locator(".jp-Notebook .jp-Cell")
        output = cells.nth(cells.count() - 1).locator(".jp-OutputArea")
        self._check_outputs(output)
        return output

    def show_view(self, source):
        """Run a cell that shows a view. Returns the locator of the view, once it is drawn.

        Of a group of views, it returns the main one.
        """
        view = self.run_cell(source).locator(VIEW).first
        view.scroll_into_view_if_needed()
        return view

    def evaluate_python(self, expression):
        """The value in the kernel of a JSON-serializable Python expression."""
        reply = self.page.evaluate(
            f"""async value => {{
                const request = {{code: "", silent: true, user_expressions: {{value}}}};
                const kernel = {PANEL}.sessionContext.session.kernel;
                const reply = await kernel.requestExecute(request).done;
                return reply.content.user_expressions.value;
            }}""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def wait_until(self, expression):
        """Wait for a Python expression to be true: a widget's messages may follow a cell's."""
        deadline = time.monotonic() + 20
        while not self.evaluate_python(f"bool({expression})"):
            assert time.monotonic() < deadline, f"timed out waiting for: {expression}"
            self.page.wait_for_timeout(50)

    def set_theme(self, dark):
        self.execute_command(
            "apputils:change-theme", theme=f"JupyterLab {'Dark' if dark else 'Light'}"
        )
        body = self.page.locator(f"body[data-jp-theme-light={str(not dark).lower()}]")
        body.wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def check_console(self):
        errors, self.errors[:] = list(self.errors), []
        assert not errors, f"errors in the browser's console: {errors}"

    @staticmethod
    def _check_outputs(container):
        texts = container.locator("[data-mime-type$='jupyter.stderr']").all_inner_texts()
        assert not [text for text in texts if "Traceback" in text or "Error" in text], texts
