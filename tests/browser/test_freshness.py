"""A view shows one run, or says that it is stale, waiting or disconnected."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest

from tests.browser.lab import PANEL
from tests.support import require_module

expect = require_module("playwright.sync_api").expect

SETUP = f"""
import sys; sys.path.append({str(Path(__file__).parents[2])!r})
import numpy as np, ortlab
from tests.profiling.sleep_op import parse_graph
from tests.widgets.scaled_model import *
"""


@pytest.fixture(scope="module", autouse=True)
def prelude(shared_notebook):
    shared_notebook.run_cell(SETUP)
    expect.set_options(timeout=30_000)


class Group:
    """The linked views in a cell's output."""

    def __init__(self, notebook, source):
        self.root = notebook.run_cell(source).locator(".ortlab-group[data-ortlab-ready]")
        self.root.scroll_into_view_if_needed()
        self.status = self.root.locator(".ortlab-freshness")
        self.cells = self.root.locator(".ortlab-tensor td")

    def click_row(self, name):
        self.root.locator(f".ortlab-table td:first-child[title='{name}']").click()

    def click_run_again(self):
        self.root.get_by_role("button", name="Run again").click()

    def get_pane(self, role):
        return self.root.locator(f".ortlab-pane[data-role={role}]")


def test_a_comparison_never_shows_tensors_of_a_later_kernel(notebook):
    group = Group(
        notebook,
        "Triple = define_triple_op(); set_factor(Triple, 4)\n"
        "ortlab.compare(BUILTIN_MODEL, ortlab.Session(CUSTOM_MODEL), make_feeds())",
    )
    expect(group.root).to_contain_text("a is builtin; b is a session of custom.")
    expect(group.cells).to_have_text(["1.0", "3.0", "5.0"])
    notebook.run_cell("set_factor(Triple, 3)")
    expect(group.status).to_have_text("Stale: the kernel of Triple has changed since this run.")
    group.click_row("y")
    expect(group.get_pane("detail")).to_contain_text("were not fetched")
    expect(group.cells).to_have_count(0)
    group.click_run_again()
    expect(group.get_pane("main")).to_contain_text("The models agree")
    expect(group.cells).to_have_text(["-3.0", "-9.0", "-15.0"])
    expect(group.status).to_have_text("")


def test_a_profile_by_itself_goes_stale(notebook):
    group = Group(
        notebook, "Triple = define_triple_op(); ortlab.Session(CUSTOM_MODEL).profile(make_feeds())"
    )
    expect(group.status).to_have_text("")
    notebook.run_cell("set_factor(Triple, 4)")
    expect(group.status).to_contain_text("Stale: the kernel of Triple")
    group.click_run_again()
    expect(group.root.locator("th").get_by_role("button", name="Change")).to_be_visible()
    expect(group.status).to_have_text("")


def test_a_successful_run_clears_the_error_of_a_failed_one(notebook):
    group = Group(notebook, "Triple = define_triple_op(); ortlab.show(CUSTOM_MODEL, make_feeds())")
    notebook.run_cell("Triple = define_triple_op(should_fail=True)")
    group.click_run_again()
    expect(group.root.get_by_role("alert")).to_contain_text("planted failure")
    expect(group.status).to_contain_text("Stale")
    notebook.run_cell("Triple = define_triple_op()")
    group.click_run_again()
    expect(group.status).to_have_text("")
    expect(group.root.get_by_role("alert")).to_have_count(0)


def test_panes_are_dimmed_until_a_busy_kernel_answers(notebook):
    group = Group(notebook, "ortlab.show(BUILTIN_MODEL, make_feeds())")
    expect(group.cells).to_have_text(["-3.0", "-9.0", "-15.0"])
    kernel_pid = notebook.evaluate_python("__import__('os').getpid()")
    os.kill(kernel_pid, signal.SIGSTOP)  # A long cell would not block the comms' subshell.
    try:
        group.click_row("size")
        expect(group.status.get_by_text("Waiting for the kernel")).to_be_visible()
        for role, opacity in {"graph": "0.35", "main": "1", "detail": "0.35"}.items():
            expect(group.get_pane(role)).to_have_css("opacity", opacity)
        group.click_row("scale")
    finally:
        os.kill(kernel_pid, signal.SIGCONT)
    expect(group.cells).to_have_text(["3.0", "9.0", "15.0"])
    expect(group.get_pane("detail")).to_have_css("opacity", "1")
    expect(group.status).to_have_text("")


def test_a_restart_and_a_shutdown_are_each_reported_once(lab):
    with lab.open_notebook() as notebook:
        for command, cause in (("restartKernel", "restarted"), ("shutdown", "shut down")):
            notebook.wait_for_kernel()
            group = Group(notebook, f"{SETUP}\nortlab.show(BUILTIN_MODEL, make_feeds())")
            expect(group.cells).to_have_count(3)
            notebook.page.evaluate(f"{PANEL}.sessionContext.{command}()")
            expect(group.status).to_contain_text(f"Disconnected: The kernel has {cause}.")
            group.click_row("size")
            expect(group.get_pane("detail")).to_have_css("opacity", "0.35")
            group.click_run_again()
            expect(group.root.get_by_role("alert")).to_have_count(1)


def test_the_saved_image_is_of_the_latest_run(notebook):
    def read_saved_image():
        notebook.execute_command("docmanager:save")
        (output,) = json.loads(notebook.path.read_text())["cells"][1]["outputs"]
        return base64.b64decode(output["data"]["image/png"])

    def get_current_image():
        source = "__import__('ortlab.profiling.display').profiling.display.encode_png"
        return base64.b64decode(notebook.evaluate_python(f"{source}(view.to_figure())"))

    group = Group(
        notebook,
        "Triple = define_triple_op(); set_factor(Triple, 4)\n"
        "view = ortlab.show(ortlab.compare(BUILTIN_MODEL, CUSTOM_MODEL, make_feeds())); view",
    )
    first_image, element = read_saved_image(), group.root.element_handle()
    notebook.run_cell("set_factor(Triple, 3)")
    group.click_run_again()
    expect(group.get_pane("main")).to_contain_text("The models agree")
    expect(group.root.get_by_role("button", name="Run again")).to_be_enabled()
    assert read_saved_image() == get_current_image() != first_image
    assert element.evaluate("root => root.isConnected"), "the output was rendered again"


def test_an_array_or_a_feed_that_is_modified_in_place_does_not_change_a_view(notebook):
    view = notebook.show_view("buffer = np.ones((40, 50), 'f4'); ortlab.show(buffer)")
    notebook.run_cell("buffer[:] = np.nan")
    view.get_by_role("button", name="Highest").click()
    expect(view.locator("output")).to_have_text("[0, 0] 1.0")
    expect(view.locator(".ortlab-tensor-summary")).to_contain_text("0 NaN")

    group = Group(notebook, "feeds = make_feeds(); ortlab.show(BUILTIN_MODEL, feeds)")
    notebook.run_cell("feeds['x'][:] = 7")
    group.click_row("size")
    expect(group.cells).to_have_text(["1.0", "3.0", "5.0"])
    group.click_run_again()
    expect(group.cells).to_have_text(["7.0"] * 3)


def test_an_array_that_is_too_large_to_copy_goes_stale(notebook):
    view = notebook.show_view("buffer = np.zeros((8200, 8200), 'f4'); ortlab.show(buffer)")
    notebook.run_cell("buffer[0, 0] = np.nan")
    view.get_by_role("button", name="Highest").click()
    expect(view.get_by_role("status").first).to_contain_text("Stale: an array has changed")
    expect(view.locator("output")).to_have_text("")
