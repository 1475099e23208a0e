"""The profile, comparison and linked views in JupyterLab."""

import json
import re
from pathlib import Path

import pytest

SETUP = f"""
import sys; sys.path.append({str(Path(__file__).parents[2])!r})
import numpy as np, ortlab
from ortlab import Float
from tests.widgets.gpu_profiles import make_mixed_provider_profile
from tests.profiling.sleep_op import *
define_sleep_op()
profile = create_sleep_session().profile(make_one_slow_item_feeds(), runs=3)

@ortlab.op(domain="naps")
def Scale(x: Float[...]) -> Float[...]:
    return 2 * x

model = parse_graph('''g (float[3] x) => (float[3] y) {{
    ["size"] a = Abs(x)
    ["scale"] b = naps.Scale(a)
    ["<b>flip</b>"] y = Neg(b)
}}''')
feeds = {{"x": np.array([-1, 3, 5], "f4")}}
"""
AXIS, LANE = 22, 26  # Heights on the timeline.

# The centroid of the pixels that have the color of a dominant batch.
FIND_SLOW_BATCH = """canvas => {
    const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const pixels = [];
    for (let i = 0; i < data.length; i += 4)
        if (data[i] === 255 && data[i + 1] === 194 && data[i + 2] === 51) pixels.push(i / 4);
    const middle = part => pixels.reduce((sum, i) => sum + part(i), 0) / pixels.length;
    return {x: middle(i => i % width), y: middle(i => Math.floor(i / width))};
}"""


@pytest.fixture(scope="module", autouse=True)
def expect(shared_notebook):
    from playwright.sync_api import expect

    shared_notebook.run_cell(SETUP)
    expect.set_options(timeout=30_000)
    return expect


def get_name_cells(view):
    return view.locator(".ortlab-table tbody td:first-child")


def get_selected_cells(view):
    return view.locator(".ortlab-table tr[aria-selected=true] td:first-child")


def get_time_range(view):
    start, stop = map(float, view.locator(".ortlab-timeline").get_attribute("data-view").split())
    return start, stop - start


def test_the_slow_batch_is_marked_and_shows_its_range_and_thread(notebook, expect):
    view = notebook.show_view("linked = ortlab.show(profile); linked")
    expect(view.locator(".ortlab-profile-hint")).to_contain_text("/middle/nap One batch dominates")
    run = view.get_by_label("Run", exact=True).input_value()
    (batch,) = notebook.evaluate_python(
        f"[b._asdict() for b in profile.batches if b.run == {run} and b.begin <= 37 < b.end]"
    )
    first, last = batch["begin"], batch["end"] - 1
    expected_text = (
        f"{f'items {first} to {last}' if last > first else 'item 37'} on thread {batch['thread']}"
    )
    canvas = view.locator(".ortlab-timeline canvas")
    slow_batch = canvas.evaluate(FIND_SLOW_BATCH)
    assert (slow_batch["y"] - AXIS) // LANE == 1 + batch["thread"]
    canvas.hover(position=slow_batch)
    expect(view.get_by_role("tooltip")).to_contain_text(expected_text)
    canvas.click(position=slow_batch)
    expect(get_selected_cells(view)).to_have_text(["/middle/nap"])
    expect(view.locator("dl")).to_contain_text(expected_text)
    notebook.wait_until("linked.graph.selection == ['/middle/nap']")


def test_the_timeline_zooms_pans_and_shows_every_run(notebook):
    view = notebook.show_view("profile")
    canvas, page = view.locator(".ortlab-timeline canvas"), notebook.page
    _, full_length = get_time_range(view)
    view.get_by_label("Zoom in").click()
    assert get_time_range(view) == pytest.approx((full_length / 4, full_length / 2))
    canvas.drag_to(canvas, source_position={"x": 100, "y": 10}, target_position={"x": 600, "y": 10})
    assert get_time_range(view) == pytest.approx((0, full_length / 2))
    page.keyboard.press("ArrowRight")
    assert get_time_range(view) == pytest.approx((full_length / 8, full_length / 2))
    page.mouse.wheel(0, -600)
    page.wait_for_timeout(200)
    assert get_time_range(view)[1] < full_length / 4
    view.get_by_role("button", name="Fit").click()
    assert get_time_range(view) == (0, full_length)
    view.get_by_label("Run", exact=True).select_option(label="all")
    view.and_(page.locator("[aria-busy=false]")).wait_for()
    assert get_time_range(view)[1] * 1000 == pytest.approx(
        notebook.evaluate_python("sum(stop - start for start, stop in profile.run_bounds)")
    )


def test_the_table_sorts_groups_filters_and_follows_keys(notebook, expect):
    view = notebook.show_view("profile")
    expect(get_name_cells(view).first).to_have_text("/middle/nap")
    view.locator("th").get_by_role("button", name="Node").click()
    expect(get_name_cells(view)).to_have_text(["/front/Abs", "/middle/nap", "/middle/Neg"])
    get_name_cells(view).first.click()
    notebook.page.keyboard.press("ArrowDown")
    expect(get_selected_cells(view)).to_have_text(["/middle/nap"])
    view.get_by_label("Group by").get_by_role("button", name="Op type").click()
    expect(get_name_cells(view)).to_have_text(["Abs", "Nap", "Neg"])
    view.get_by_label("Group by").get_by_role("button", name="Scope").click()
    expect(get_name_cells(view)).to_have_text(["/front", "/middle"])
    view.get_by_label("Filter").fill("abs")
    expect(get_name_cells(view)).to_have_text(["/front"])


def test_a_table_scrolls_to_its_initial_selection(notebook, expect):
    view = notebook.show_view(
        "steps = ' '.join(f'[\"n{i}\"] t{i + 1} = Sin(t{i})' for i in range(60))\n"
        "chain = parse_graph(f'g (float[3] t0) => (float[3] t60) {{ {steps} }}')\n"
        "long = ortlab.show(ortlab.Session(chain).profile({'t0': feeds['x']}, runs=1))\n"
        "long.selection = [long.timings.profile.nodes[-1].name]\n"
        "long"
    )
    expect(get_selected_cells(view)).to_be_in_viewport()


def test_the_batch_control_runs_the_op_again(notebook, expect):
    view = notebook.show_view(
        "create_sleep_session().profile(make_one_slow_item_feeds(microseconds=2000), runs=3)"
    )
    get_name_cells(view).filter(has_text="nap").click()
    view.get_by_label("Batches", exact=True).fill("3")
    view.get_by_role("button", name="Run", exact=True).click()
    expect(view.locator("output")).to_contain_text("Fastest of 1 tried: 3 batches")
    view.get_by_role("button", name="Try a range").click()
    expect(view.locator("output")).to_contain_text("Fastest of 8 tried")
    expect(view.get_by_role("img", name="Time against batches")).to_be_visible()


def test_the_trace_can_be_saved(notebook):
    view = notebook.show_view("profile")
    with notebook.page.expect_download() as saved:
        view.get_by_role("button", name="Save trace").click()
    events = json.loads(Path(saved.value.path()).read_text())["traceEvents"]
    assert sum(event["name"] == "/front/Abs" for event in events) == 3


def test_two_profiles_are_diffed(notebook, expect):
    view = notebook.show_view(
        "fast = create_sleep_session().profile(make_one_slow_item_feeds(microseconds=0))\n"
        "ortlab.show(fast, against=profile)"
    )
    row = view.locator("tbody tr").first
    expect(row).to_contain_text("/middle/nap")
    expect(row.locator(".ortlab-faster")).to_have_text(re.compile(r"[\d.]+ ms"))


def test_linked_views_follow_each_other_go_stale_and_run_again(notebook, expect):
    output = notebook.run_cell("linked = ortlab.show(ortlab.Session(model), feeds); linked")
    expect(output.locator("[data-ortlab-ready]")).to_have_count(4)
    cells, tabs = output.locator(".ortlab-tensor td"), output.get_by_role("tab")
    expect(tabs).to_have_text(["inx", "outy"])
    get_name_cells(output).filter(has_text="<b>flip</b>").click()
    expect(tabs).to_have_text(["inb", "outy"])
    notebook.wait_until("linked.graph.selection == linked.selection == ['<b>flip</b>']")
    notebook.run_cell("linked.graph.selection = ['scale']")
    expect(get_selected_cells(output)).to_have_text(["scale"])
    expect(cells).to_have_text(["2.0", "6.0", "10.0"])
    tabs.first.click()
    expect(cells).to_have_text(["1.0", "3.0", "5.0"])

    status = output.locator(".ortlab-status")
    expect(status).not_to_contain_text("Stale")
    notebook.run_cell("@Scale.kernel\ndef thrice(x):\n    return 3 * x")
    expect(status).to_contain_text("Stale: the kernel of Scale has changed")
    status.get_by_role("button", name="Run again").click()
    expect(cells).to_have_text(["3.0", "9.0", "15.0"])
    expect(status).not_to_contain_text("Stale")
    expect(output.locator("th").get_by_role("button", name="Change")).to_be_visible()
    expect(get_selected_cells(output)).to_have_text(["scale"])


def test_a_comparison_opens_on_the_first_difference(notebook, expect):
    output = notebook.run_cell(
        "Scale.native('KERNEL { *out = x > 4 ? x : 2 * x; }', name='wrong')\n"
        "both = {Scale: ('numpy', 'wrong')}\n"
        "linked = ortlab.show(ortlab.compare(model, model, feeds, kernels=both)); linked"
    )
    expect(output).to_contain_text("first part at Scale node 'scale'")
    expect(get_selected_cells(output)).to_have_text(["b"])
    expect(output.locator(".ortlab-tensor td")).to_have_text(["0.0", "0.0", "-5.0"])
    output.get_by_role("button", name="2 that differ").click()
    expect(get_name_cells(output)).to_have_text(["b", "y"])
    get_name_cells(output).last.click()
    expect(output.locator(".ortlab-tensor td")).to_have_text(["0.0", "0.0", "5.0"])
    notebook.wait_until("linked.graph.selection == ['<b>flip</b>']")


def test_the_table_has_providers_and_copies(notebook, expect):
    output = notebook.run_cell("linked = ortlab.show(make_mixed_provider_profile()); linked")
    expect(output.locator(".ortlab-profile-providers")).to_contain_text("copies 30 µs in 2 nodes")
    rows = output.locator(".ortlab-table tbody tr")
    expect(rows.filter(has_text="Halve").locator(".ortlab-tag")).to_have_text("CPU")
    expect(rows.filter(has_text="Exp").locator(".ortlab-tag")).to_have_text("CUDA")
    rows.filter(has_text="a → CPU").click()
    expect(output.locator(".ortlab-graph-panel")).to_contain_text("CUDA → CPU 20 µs")
    output.get_by_label("Group by").get_by_role("button", name="Provider").click()
    assert sorted(get_name_cells(output).all_inner_texts()) == ["CPU", "CUDA", "copies"]
