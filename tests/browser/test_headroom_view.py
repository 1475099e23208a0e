"""The headroom table, the roofline plot, and the cells of fused nodes, in JupyterLab."""

from pathlib import Path

import pytest

from tests.browser.lab import PANEL
from tests.browser.test_graph import Graph
from tests.profiling.planted_chain import CHAIN
from tests.support import require_module

expect = require_module("playwright.sync_api").expect
expect.set_options(timeout=30_000)

SETUP = f"""
import sys; sys.path.append({str(Path(__file__).parents[2])!r})
import numpy as np, ortlab
from tests.profiling.planted_chain import make_recorded_profile
from tests.profiling.sleep_op import *
"""
FUSED_SESSION = """
text = "g (float[4096] x) => (float[4096] y) { a = Neg(x)  b = Mul(a, x)  y = Add(b, a) }"
fused_model = ortlab.fuse(parse_graph(text))
fused_session, fused_feeds = ortlab.Session(fused_model), {"x": np.full(4096, 2, "f4")}
"""


@pytest.fixture(scope="module", autouse=True)
def import_models(shared_notebook):
    shared_notebook.run_cell(SETUP)


def show_headroom(notebook, profile):
    view = notebook.show_view(f"timed = ortlab.show({profile}); timed")
    view.get_by_role("button", name="Headroom", exact=True).click()
    return view, view.locator(".ortlab-headroom tbody tr")


def get_active_cell(notebook):
    return notebook.page.locator(".jp-Cell.jp-mod-active")


def test_a_planted_chain_is_first_and_its_row_inserts_a_cell_that_runs(notebook):
    view, rows = show_headroom(notebook, "make_recorded_profile()")
    expect(rows.first).to_contain_text("Neg + Mul + Sub + Abs + Mul + Relu")
    expect(rows.first).to_contain_text("memory")
    expect(rows.filter(has_text="product")).to_contain_text("compute")
    expect(view.locator(".ortlab-profile-busy")).to_have_count(0)

    rows.first.locator("td").first.click()
    expect(view.locator("circle[data-selected]")).to_have_count(len(CHAIN))
    notebook.wait_until(f"set(timed.selection) == set({CHAIN})")
    view.locator("circle[data-node=product]").click()
    expect(view.locator("tr[aria-selected=true]")).to_contain_text("product")
    expect(view.locator(".ortlab-profile-details")).to_contain_text("268 MFLOP at 122 GFLOP/s")
    notebook.run_cell("timed.selection = ['shift']")
    expect(view.locator("circle[data-selected]")).to_have_attribute("data-node", "shift")

    view.get_by_label("Rank").select_option("op types")
    expect(rows.filter(has_text="Mul \N{MULTIPLICATION SIGN}2")).to_contain_text("360 µs")
    view.get_by_label("Rank").select_option("fusable chains")
    rows.get_by_role("button", name="Insert").click()
    expect(get_active_cell(notebook)).to_contain_text("def NegMulSubAbsOp(")
    notebook.execute_command("notebook:run-cell")
    assert notebook.evaluate_python("NegMulSubAbsOp(np.float32([3])).tolist()") == [18]


def test_a_busy_machine_is_reported(notebook):
    view = notebook.show_view("ortlab.show(make_recorded_profile([3_000_000, 9_000_000] * 2))")
    expect(view).to_contain_text("The machine was busy")
    expect(view).to_contain_text("runs took from 3.00 ms to 9.00 ms")


def test_a_node_without_a_cost_model_says_so(notebook):
    notebook.run_cell("define_sleep_op(); nap_feeds = make_one_slow_item_feeds(0, 1)")
    _, rows = show_headroom(notebook, "create_sleep_session().profile(nap_feeds, runs=1)")
    expect(rows.last).to_contain_text("nap")
    expect(rows.last).to_contain_text("no cost model")
    expect(rows.last.get_by_role("button")).to_have_count(0)


def test_a_fused_node_gives_its_kernel_and_an_edit_reaches_the_live_session(notebook):
    notebook.run_cell(FUSED_SESSION)
    graph = Graph(notebook.show_view("fused_graph = ortlab.show(fused_session); fused_graph"))
    notebook.run_cell("fused_graph.selection = [fused_model.graph.node[0].name]")
    graph.panel.get_by_role("button", name="Edit the kernel").click()
    expect(get_active_cell(notebook)).to_contain_text(".kernel")
    model = f"{PANEL}.content.activeCell.model.sharedModel"
    source = notebook.page.evaluate(f"{model}.getSource()")

    _, rows = show_headroom(notebook, "fused_session.profile(fused_feeds, runs=1)")
    rows.get_by_role("button", name="Insert").click()
    expect(get_active_cell(notebook)).to_contain_text(".kernel")
    assert notebook.page.evaluate(f"{model}.getSource()") == source

    first_output = "float(fused_session.run(None, fused_feeds)[0][0])"
    assert notebook.evaluate_python(first_output) == -6
    edited_source = source.replace("return ", "return 100 + ")
    notebook.page.evaluate(f"(source) => {model}.setSource(source)", edited_source)
    notebook.execute_command("notebook:run-cell")
    assert notebook.evaluate_python(first_output) == 94
