"""The views in marimo, which renders each widget in a shadow root."""

import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.browser.lab import TIMEOUT, new_page
from tests.support import require_module

expect = require_module("playwright.sync_api").expect

NOTEBOOK = """
import marimo

app = marimo.App(width="full")

@app.cell
def _():
    import ortlab
    from tests.widgets.scaled_model import BUILTIN_MODEL, make_feeds
    ortlab.show(BUILTIN_MODEL, make_feeds())
    return BUILTIN_MODEL, make_feeds, ortlab

@app.cell
def _(BUILTIN_MODEL, make_feeds, ortlab):
    ortlab.compare(BUILTIN_MODEL, BUILTIN_MODEL, make_feeds())
    return
"""


@pytest.fixture
def marimo_url(tmp_path):
    require_module("marimo")
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    (tmp_path / ".marimo.toml").write_text('[display]\ntheme = "dark"\n')
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, log = secrets.token_hex(), tmp_path / "server.log"
    command = [sys.executable, "-m", "marimo", "run", "notebook.py", "--headless", "--no-check"]
    command += ["--host=127.0.0.1", f"--port={port}", "--token", f"--token-password={token}"]
    environment = {
        **os.environ,
        **dict.fromkeys(("XDG_CONFIG_HOME", "XDG_STATE_HOME"), str(tmp_path)),
        "MARIMO_SKIP_UPDATE_CHECK": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PYTHONUNBUFFERED": "1",
    }
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not (f":{port}" in log.read_text() and is_listening(port)):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/?access_token={token}"
    finally:
        server.kill()
        server.wait()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_linked_views_are_styled_and_follow_each_other(browser, marimo_url, tmp_path):
    expect.set_options(timeout=TIMEOUT * 1000)
    with new_page(browser, [], 1440, 900) as page:
        page.goto(marimo_url)
        groups = page.locator(".ortlab-group[data-ortlab-ready]")
        expect(groups).to_have_count(2)
        linked, comparison = groups.all()
        expect(comparison).to_contain_text("The models agree")
        expect(linked).to_have_css("background-color", "rgb(20, 23, 28)")
        expect(linked.locator(".ortlab-panes")).to_have_css("display", "grid")
        linked.locator("td:first-child[title=size]").click()
        expect(linked.locator(".ortlab-tensor td")).to_have_text(["1.0", "3.0", "5.0"])
        expect(linked.locator(".ortlab-graph-panel h3")).to_have_text("Abs")
        expect(linked.locator(".ortlab-freshness")).to_have_text("")
        page.screenshot(path=tmp_path / "marimo.png")
