"""JupyterLab with the extension from the wheel, under a base URL as on JupyterHub."""

import contextlib
import itertools
import time

from tests.browser.lab import TIMEOUT, Notebook, new_page, serve_lab

# The authorizer denies the action and resource that a request names in its X-Deny header.
CONFIG = """
from jupyter_server.auth import Authorizer

class HeaderAuthorizer(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return handler.request.headers.get("X-Deny") != f"{action} {resource}"

c.ServerApp.authorizer_class = HeaderAuthorizer
"""

_workspace_ids = itertools.count()


def serve_installed(directory, browser, python, app="jupyterlab"):
    (directory / "config").mkdir(parents=True)
    (directory / "config/jupyter_server_config.py").write_text(CONFIG)
    return serve_lab(directory, browser, python, app, base="/user/a")


class Window(Notebook):
    """A JupyterLab page, with any documents open in it."""

    def wait_until_restored(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def open_file(self, name):
        """Double-click a file. Returns the locator of its tab's content."""
        self.page.evaluate("jupyterapp.shell.activateById('filebrowser')")
        self.execute_command("filebrowser:refresh")
        self.page.locator(".jp-DirListing-itemText").get_by_text(name, exact=True).dblclick()
        self.page.wait_for_function(
            "n => jupyterapp.shell.currentWidget?.title.label === n", arg=name
        )
        return self.page.locator(".ortlab-tab:visible")

    def run_palette_command(self, label):
        """Run a command from the palette, by keyboard."""
        self.page.keyboard.press("Control+Shift+C")
        self.page.locator(".lm-CommandPalette-input:focus").fill(label)
        self.page.locator(".lm-CommandPalette-item.lm-mod-active", has_text=label).wait_for()
        self.page.keyboard.press("Enter")

    def wait_for_file(self, name):
        """Wait until the kernel has created `name` beside the notebook."""
        deadline = time.monotonic() + TIMEOUT
        while not self.path.with_name(name).exists():
            assert time.monotonic() < deadline, f"timed out waiting for the file {name}"
            self.page.wait_for_timeout(50)

    def get_cell_sources(self):
        cells = "jupyterapp.shell.currentWidget.model.sharedModel.cells"
        return self.page.evaluate(f"{cells}.map((cell) => cell.getSource())")


@contextlib.contextmanager
def open_window(lab):
    """A console error fails the block."""
    errors = []
    page = new_page(lab.browser, errors)
    try:
        page.goto(f"{lab.url}/lab/workspaces/window{next(_workspace_ids)}?token={lab.token}")
        window = Window(page, None, errors)
        window.wait_until_restored()
        yield window
        window.check_console()
    finally:
        page.close()
