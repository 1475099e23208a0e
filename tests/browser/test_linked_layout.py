"""The panes of linked views, their names and colors, and the themes of other hosts."""

import pytest

from tests.browser.test_freshness import SETUP, Group, expect
from tests.browser.test_graph import Graph

DARK_BACKGROUND, LIGHT_BACKGROUND = "rgb(20, 23, 28)", "rgb(255, 255, 255)"


@pytest.fixture(scope="module", autouse=True)
def prelude(shared_notebook):
    shared_notebook.run_cell(SETUP)
    expect.set_options(timeout=30_000)


@pytest.fixture
def resize_window(notebook):
    page, original = notebook.page, notebook.page.viewport_size
    yield lambda width: page.set_viewport_size({"width": width, "height": 900})
    page.set_viewport_size(original)


def test_the_panes_fit_the_window_and_can_be_resized(notebook, resize_window):
    resize_window(1440)
    group = Group(notebook, "ortlab.show(BUILTIN_MODEL, make_feeds())")
    graph, main, detail = map(group.get_pane, ("graph", "main", "detail"))
    for pane in (graph, main, detail):
        expect(pane).to_be_in_viewport(ratio=0.99)
    width = graph.bounding_box()["width"]
    group.root.get_by_label("Resize the graph").drag_to(main)
    assert graph.bounding_box()["width"] > width + 200

    group.root.get_by_role("button", name="Maximize").click()
    assert group.root.bounding_box() == {"x": 0, "y": 0, "width": 1440, "height": 900}
    group.root.get_by_role("button", name="Restore").click()
    expect(group.root).not_to_have_attribute("popover", "auto")
    assert group.root.bounding_box()["height"] == 710

    resize_window(700)
    expect(graph).to_be_hidden()
    group.root.get_by_role("button", name="Graph", exact=True).click()
    expect(main).to_be_hidden()
    assert graph.bounding_box()["width"] == detail.bounding_box()["width"] > 500


def test_a_graph_input_shows_its_own_tensor(notebook):
    group = Group(notebook, "ortlab.show(BUILTIN_MODEL, make_feeds())")
    graph = Graph(group.root.locator(".ortlab-graph"))
    for name, values in (("size", [1, 3, 5]), ("x", [-1, 3, 5]), ("y", [-3, -9, -15])):
        graph.click_item(name)
        expect(group.cells).to_have_text([f"{value}.0" for value in values])


def test_a_node_has_one_color_rendered_documentation_and_a_copyable_region(notebook):
    group = Group(notebook, "ortlab.show(BUILTIN_MODEL, make_feeds())")
    graph = Graph(group.root.locator(".ortlab-graph"))
    group.click_row("scale")
    expect(graph.panel.locator(".ortlab-graph-doc strong")).to_contain_text("broadcasting")
    chip = graph.panel.locator("h3 .ortlab-graph-chip")
    color = chip.evaluate("chip => getComputedStyle(chip).backgroundColor")
    bar = group.root.locator("tr[aria-selected=true] .ortlab-bar").first
    assert color in bar.evaluate("bar => getComputedStyle(bar).backgroundImage")

    notebook.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    graph.get_button("Show as a Region").click()
    graph.get_button("Copy").click()
    expect(graph.get_button("Copied")).to_be_visible()
    copied = notebook.page.evaluate("navigator.clipboard.readText()")
    assert notebook.evaluate_python(f"({copied}).outputs") == ["b"]


def test_the_legend_reports_infinite_values_and_covers_no_node(notebook):
    graph = Graph(
        notebook.show_view(
            "view = ortlab.show(BUILTIN_MODEL); view.color_by({'size': np.inf}, 'error'); view"
        )
    )
    legend, rail = (graph.root.locator(f".ortlab-graph-{name}") for name in ("legend", "rail"))
    expect(legend).to_have_text("errorinfinite or NaN")
    canvas = graph.canvas.bounding_box()
    assert legend.bounding_box()["y"] >= canvas["y"] + canvas["height"] - 1
    assert rail.bounding_box()["x"] >= canvas["x"] + canvas["width"] - 1


def test_tabs_keep_the_part_that_differs_and_an_index_is_clamped(notebook):
    view = notebook.show_view(
        "cube = np.arange(5 * 64).reshape(5, 8, 8)\n"
        "ortlab.show({f'/encoder/layer.{i}/self/Softmax_output_0': cube for i in range(12)})"
    )
    expect(view.get_by_role("tab")).to_have_text([f"…layer.{i}/…Softmax…" for i in range(12)])
    view.get_by_label("Index on axis 0").fill("99")
    expect(view.get_by_label("Index on axis 0")).to_have_value("4")
    view.get_by_role("button", name="Grid").click()
    expect(view.locator("td").first).to_have_text("256")


def test_the_theme_follows_vs_code_and_then_the_browser(notebook):
    view, page = notebook.show_view("ortlab.show(np.zeros(3))"), notebook.page
    try:
        page.evaluate("delete document.body.dataset.jpThemeLight")
        page.emulate_media(color_scheme="dark")
        expect(view).to_have_css("background-color", DARK_BACKGROUND)
        for kind in ("light", "dark", "high-contrast-light", "high-contrast"):
            page.evaluate(f"document.body.dataset.vscodeThemeKind = 'vscode-{kind}'")
            expected = LIGHT_BACKGROUND if kind.endswith("light") else DARK_BACKGROUND
            expect(view).to_have_css("background-color", expected)
    finally:
        page.evaluate("delete document.body.dataset.vscodeThemeKind")
        page.evaluate("document.body.dataset.jpThemeLight = 'true'")
        page.emulate_media(color_scheme="light")
