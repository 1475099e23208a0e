"""The graph view, driven with mouse and keyboard in JupyterLab."""

import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from tests.browser.lab import new_page
from tests.support import require_module

expect = require_module("playwright.sync_api").expect

SOFTMAX = "/layer.3/attention/Softmax_17"
UNSAFE_NAME = "</script><img src=x onerror=document.title='run'>\x01$x^$"
PRELUDE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import numpy as np, onnx, ortlab
from ortlab.widgets.graph import GraphView
from tests.graph_view.models import *
from tests.widgets.gpu_profiles import simulate_cuda_placement
"""


class Graph:
    """A drawn view. The canvas has no elements, so boxes are found through the view's viewport."""

    def __init__(self, root):
        self.root, self.page = root, root.page
        self.canvas = root.locator(".ortlab-graph-canvas")
        self.panel = root.locator(".ortlab-graph-panel")
        self.search = root.get_by_label("Search the graph")

    def evaluate_js(self, expression, argument=None):
        return self.root.evaluate(
            f"""async (root, argument) => {{
                do await new Promise(requestAnimationFrame);
                while (root.querySelector("[aria-busy=true]"));
                const {{camera, state}} = root.ortlabViewport, {{scene}} = state;
                const boxes = [...scene.iterateBoxes(scene.bounds)];
                return {expression};
            }}""",
            argument,
        )

    def get_collapsed_names(self):
        return self.evaluate_js("boxes.filter((box) => box.nodeLabel).map((box) => box.item.name)")

    def get_label_text(self, name):
        card = "boxes.find((box) => box.item.name === argument).nodeLabel"
        texts = (
            "({title, subtitle, rows}) => [title, subtitle, ...rows.flatMap(r => [r.key, r.text])]"
        )
        return " ".join(filter(None, self.evaluate_js(f"({texts})({card})", name)))

    def get_point(self, name, toggle=False):
        """A point of the box's header on the canvas: near its right end, or on its toggle."""
        box = self.evaluate_js(
            "(({x, y, width}) => ({x, y, width}))(boxes.find((box) => box.item.name === argument))",
            name,
        )
        x, y, scale = self.get_camera()
        inset = 14 if toggle else box["width"] - 6
        return {"x": (box["x"] + inset - x) * scale, "y": (box["y"] + 11 - y) * scale}

    def click_item(self, name, toggle=False, **options):
        self.canvas.click(position=self.get_point(name, toggle), **options)

    def drag_mouse(self, start, end):
        origin = self.canvas.bounding_box()
        self.page.mouse.move(origin["x"] + start["x"], origin["y"] + start["y"])
        self.page.mouse.down()
        self.page.mouse.move(origin["x"] + end["x"], origin["y"] + end["y"], steps=3)
        self.page.mouse.up()

    def get_camera(self):
        return self.evaluate_js("[camera.x, camera.y, camera.scale]")

    def get_pixel(self, point):
        image = Image.open(io.BytesIO(self.canvas.screenshot())).convert("RGB")
        return image.getpixel((round(point["x"]), round(point["y"])))

    def run_search(self, query):
        self.search.fill(query)
        self.evaluate_js("null")
        return self.root.get_by_role("status").filter(has_not_text="searching").inner_text()

    def get_button(self, name):
        return self.root.get_by_role("button", name=name)

    def export_as(self, file_format):
        with self.page.expect_download() as download:
            self.root.get_by_label("Export").select_option(file_format)
        return Path(download.value.path()).read_bytes()


@pytest.fixture(scope="module", autouse=True)
def prelude(shared_notebook):
    shared_notebook.run_cell(PRELUDE)


@pytest.fixture
def show_graph(notebook):
    return lambda model, setup="": Graph(
        notebook.show_view(f"view = GraphView({model}); {setup}\nview")
    )


def test_the_overview_expands_one_layer_and_stacks_the_others(show_graph):
    graph = show_graph("make_transformer(6)")
    assert {"x", "mask", "attention", "mlp", "layer.1 … layer.5"} <= set(
        graph.get_collapsed_names()
    )
    stack = graph.get_label_text("layer.1 … layer.5")
    assert "5 250 nodes" in stack and "each like layer.0" in stack
    assert stack.endswith(" mask"), "a tensor that every layer reads is a stub"
    assert "f32 batch\N{MULTIPLICATION SIGN}tokens" in graph.export_as("SVG").decode()
    expect(graph.panel).to_contain_text("300 nodes")

    graph.click_item("attention", toggle=True)
    assert "attention" not in graph.get_collapsed_names()
    assert graph.get_label_text("/layer.0/attention/q/MatMul_3").startswith("MatMul q B f32 16")
    assert not [name for name in graph.get_collapsed_names() if "/Shape" in name]
    graph.get_button("Shape ops (24)").click()
    assert "/layer.0/attention/Shape_0" in graph.get_collapsed_names()
    graph.get_button("Overview").click()
    graph.canvas.dblclick(position=graph.get_point("layer.1 … layer.5"))
    assert "layer.5" in graph.get_collapsed_names()
    graph.canvas.press("Escape")
    graph.get_button("Unfold").click()
    assert len(graph.get_collapsed_names()) == 303


def test_pan_zoom_fit_and_minimap(show_graph):
    graph = show_graph("make_transformer(6)")
    minimap = graph.root.locator(".ortlab-graph-minimap")
    graph.get_button("Fit").click()
    x, y, scale = fitted = graph.get_camera()
    expect(minimap).to_be_hidden()
    graph.drag_mouse({"x": 60, "y": 200}, {"x": 30, "y": 100})
    assert graph.get_camera() == pytest.approx([x + 30 / scale, y + 100 / scale, scale], abs=1)
    graph.page.mouse.wheel(0, 50)
    assert graph.get_camera()[1] == pytest.approx(y + 150 / scale, abs=1)
    graph.page.keyboard.down("Control")
    graph.page.mouse.wheel(0, -100)
    graph.page.keyboard.up("Control")
    assert graph.get_camera()[2] > scale
    graph.get_button("Zoom in").click()
    minimap.click(position={"x": 30, "y": 10})
    top = graph.get_camera()[1]
    minimap.click(position={"x": 30, "y": 180})
    assert graph.get_camera()[1] > top + 100
    graph.canvas.press("f")
    assert graph.get_camera() == pytest.approx(fitted)


def test_a_selection_becomes_the_cell_of_an_op(show_graph, notebook):
    graph = show_graph("make_transformer(1)")
    # Simulates a front end without the JupyterLab extension.
    graph.root.evaluate("root => root.addEventListener('ortlab-cell', e => e.stopPropagation())")
    norm = "[n.name for n in make_transformer(1).graph.node if '/attention/norm/' in n.name]"
    notebook.evaluate_python(f"setattr(view, 'selection', {norm})")
    expect(graph.panel).to_contain_text("9 nodes")
    graph.get_button("Make an op").click()
    source = graph.panel.locator("pre").text_content()
    assert source == notebook.evaluate_python(
        "str.__str__(ortlab.extract(make_transformer(1), view.region))"
    )
    notebook.evaluate_python(f"exec({source!r}, globals())")
    assert notebook.evaluate_python("list(ReduceMeanSubPowAddOp.kernels)") == ["numpy", "fused"]

    graph.root.evaluate("root => root.addEventListener('ortlab-cell', e => e.preventDefault())")
    notebook.evaluate_python("setattr(view, 'selection', ['/layer.0/attention/Softmax_17'])")
    expect(graph.panel).to_contain_text("Softmax_17")
    graph.get_button("Make an op").click()
    expect(graph.panel).to_contain_text("in a new cell")


def test_selection_is_synchronized_and_converts_to_a_region(show_graph, notebook):
    graph = show_graph("make_transformer(6)")
    graph.click_item("mlp")
    notebook.wait_until("len(view.selection) == 18")
    assert all(
        name.startswith("/layer.0/mlp/") for name in notebook.evaluate_python("view.selection")
    )

    notebook.evaluate_python(f"setattr(view, 'selection', [{SOFTMAX!r}])")
    expect(graph.panel).to_contain_text(SOFTMAX)
    after = "/layer.3/attention/MatMul_18"
    graph.click_item(after, modifiers=["Shift"])
    notebook.wait_until(f"view.selection == {[SOFTMAX, after]}")
    assert notebook.evaluate_python("view.region.outputs") == [f"{after}_output_0"]
    graph.get_button("Show as a Region").click()
    expect(graph.panel.locator("pre")).to_contain_text(f"['{after}_output_0']")

    graph.canvas.press("Escape")
    notebook.wait_until("view.selection == []")
    start, end = graph.get_point(SOFTMAX), graph.get_point(after)
    graph.page.keyboard.down("Shift")
    graph.drag_mouse(start, {"x": end["x"] - 20, "y": end["y"]})
    graph.page.keyboard.up("Shift")
    notebook.wait_until(f"view.selection == {[SOFTMAX, after]}")


def test_a_selection_too_large_to_send_keeps_the_kernel_connected(show_graph, notebook):
    graph = show_graph(
        "make_model_from_nodes(*((c * 4_000_000, 'Relu', ['x'], [c]) for c in 'abc'), "
        "outputs='abc')"
    )
    graph.get_button("Relu").click()
    expect(graph.root.get_by_role("alert")).to_contain_text("too large to send")
    assert notebook.evaluate_python("view.selection") == []


def test_keyboard_and_tracing(show_graph, notebook):
    graph = show_graph("make_transformer(6)", f"view.selection = [{SOFTMAX!r}]")
    cells = graph.page.locator(".jp-Cell").count()
    graph.click_item(SOFTMAX)
    graph.page.keyboard.press("ArrowUp")
    notebook.wait_until("view.selection == ['/layer.3/attention/Add_16']")
    graph.page.keyboard.press("ArrowDown")
    notebook.wait_until(f"view.selection == [{SOFTMAX!r}]")

    traced = "state.graph.items.filter((item) => state.traced.has(item)).map((item) => item.name)"
    graph.page.keyboard.press("p")
    assert {"x", "mask", "/layer.3/attention/k/Add_8"} <= set(graph.evaluate_js(traced))
    assert "/layer.3/attention/v/Add_12" not in graph.evaluate_js(traced)
    graph.get_button("Trace consumers").click()
    assert "/layer.5/mlp/Relu_49" in graph.evaluate_js(traced) and "x" not in graph.evaluate_js(
        traced
    )

    graph.canvas.press("Backspace")
    assert SOFTMAX not in graph.get_collapsed_names()
    graph.canvas.press("Enter")
    assert SOFTMAX in graph.get_collapsed_names()
    graph.canvas.press("b")
    assert graph.page.locator(".jp-Cell").count() == cells, "JupyterLab's shortcuts do not fire"
    graph.canvas.press("/")
    expect(graph.search).to_be_focused()


def test_search(show_graph, notebook):
    graph = show_graph("make_transformer(6)")
    assert graph.run_search("softmax") == "6 found"
    assert graph.run_search("op:MatMul layer.2/") == "7 found"
    assert graph.run_search(r"re:layer\.[12]/.*/[qk]/Add") == "4 found"
    assert graph.run_search("re:(") == "bad regular expression"
    assert graph.run_search("16x32") == graph.run_search("[16, 32]") == "6 found"
    assert graph.run_search("[batch, *, 32]") == graph.run_search("shape:[...,?,32]") == "30 found"
    graph.run_search("op:Softmax")
    graph.root.get_by_role("option", name=SOFTMAX).click()
    assert SOFTMAX in graph.get_collapsed_names()
    graph.search.press("Enter")
    notebook.wait_until(f"view.selection == [{SOFTMAX.replace('.3', '.4')!r}]")
    graph.search.press("Alt+Enter")
    notebook.wait_until("len(view.selection) == 6")


def test_a_backtracking_regular_expression_times_out(show_graph):
    graph = show_graph("make_model_from_nodes(('a' * 60 + '!', 'Relu', ['x'], ['y']))")
    graph.search.fill("re:^(a+)+$")
    expect(graph.root.get_by_role("status")).to_have_text("searching…")
    assert graph.run_search("re:^(a+)!$") == "1 found"
    assert graph.run_search("re:^(a+)+$") == "the regular expression is too slow"


def test_a_shape_op_that_is_found_is_shown(show_graph):
    graph = show_graph("make_transformer(6)")
    graph.search.fill("re:layer.4/.*/Shape_0$")
    graph.search.press("Enter")
    expect(graph.get_button("Shape ops")).to_have_attribute("aria-pressed", "true")
    assert "/layer.4/attention/Shape_0" in graph.get_collapsed_names()


def test_a_large_layout_does_not_block_the_event_loop(show_graph):
    graph = show_graph("make_transformer(70)")
    unfold = """async (button) => {
        button.click();
        await new Promise((resolve) => setTimeout(resolve));
        return document.querySelector(".ortlab-graph-canvas").ariaBusy;
    }"""
    assert graph.get_button("Unfold").evaluate(unfold) == "true"
    assert len(graph.get_collapsed_names()) == 70 * 46 + 3
    graph.get_button("Fit").click()
    assert len(Image.open(io.BytesIO(graph.canvas.screenshot())).getcolors(1 << 20)) > 20


def test_providers_and_copies_are_marked_on_nodes_scopes_and_edges(show_graph, notebook):
    notebook.run_cell(
        "feeds = {'x': np.ones((1, 4, 16), 'f4'), 'mask': np.ones(4, 'f4')}\n"
        "result = ortlab.Session(make_transformer(6)).profile(feeds, runs=1)\n"
        "result = simulate_cuda_placement(result, lambda node: node.op_type == 'Softmax')"
    )
    graph = show_graph("result.runner", "view.show_profile(result)")
    footer = "boxes.find((box) => box.item.name === argument).nodeLabel.footer.map((f) => f.text)"
    stack = "layer.1 … layer.5"
    assert "10 copies · 150 µs" in graph.get_label_text(stack)
    assert [text.split()[0] for text in graph.evaluate_js(footer, stack)] == ["CUDA", "CPU"]
    expect(graph.panel).to_contain_text("12 copies between devices, 180 µs a run")

    graph.get_button("CPU 6").click()
    notebook.wait_until(f"len(view.selection) == 6 and {SOFTMAX!r} in view.selection")
    first = SOFTMAX.replace(".3", ".0")
    assert graph.evaluate_js(footer, first) == ["CPU"]
    assert graph.get_label_text(first).endswith("copy to CUDA · 10 µs")
    assert graph.export_as("SVG").count(b'stroke="#7c3aed" stroke-width="3.5"') == 2

    graph.get_button("Optimised").click()
    expect(graph.panel).to_contain_text("Selection")
    expect(graph.get_button("Optimised")).to_have_attribute("aria-pressed", "true")
    assert graph.run_search("op:MemcpyToHost") == "6 found"
    graph.search.press("Enter")
    expect(graph.panel).to_contain_text("CUDA → CPU 20 µs")


def test_the_panel_has_attributes_documentation_and_weights(show_graph):
    graph = show_graph("make_transformer(1)", "view.selection = ['/layer.0/attention/Transpose_6']")
    expect(graph.panel).to_contain_text("perm[0, 2, 1, 3]")
    expect(graph.panel).to_contain_text("numpy.transpose")
    for producer in ("Reshape", "Add", "MatMul"):
        graph.panel.locator("section", has_text="Inputs").get_by_role(
            "button", name=producer
        ).click()
    graph.get_button("Statistics and values").click()
    expect(graph.panel).to_contain_text("0 NaN")
    expect(graph.panel.locator("pre")).to_contain_text("0.02515")


def test_values_color_nodes_and_collapsed_scopes(show_graph, notebook):
    graph = show_graph("make_transformer(6)")
    point = graph.get_point("layer.1 … layer.5")
    default_color = graph.get_pixel(point)
    values = {SOFTMAX: 0.002, SOFTMAX.replace(".3", ".4"): 0.001}
    notebook.evaluate_python(f"view.color_by({values}, 'time', 's')")
    expect(graph.root.locator(".ortlab-graph-legend")).to_have_text("time0600 µs")
    assert ">3 ms<" in graph.export_as("SVG").decode()
    assert graph.get_pixel(point) == (150, 84, 0)
    notebook.evaluate_python(f"view.color_by({values}, 'error', total=False)")
    expect(graph.root.locator(".ortlab-graph-legend")).to_have_text("error00.002")
    notebook.evaluate_python("view.color_by(None)")
    expect(graph.root.locator(".ortlab-graph-legend")).to_be_hidden()
    assert graph.get_pixel(point) == default_color


def test_the_graph_follows_the_theme(show_graph, notebook):
    graph = show_graph("make_nested_model()", "view.color_by({'call': 1})")
    corner = {"x": 5, "y": 5}
    assert min(graph.get_pixel(corner)) > 240
    notebook.set_theme(dark=True)
    assert max(graph.get_pixel(corner)) < 40
    scale = graph.root.locator(".ortlab-graph-legend i").get_attribute("style")
    notebook.set_theme(dark=False)
    assert "rgb(48, 54, 64)" in scale


def test_subgraphs_and_functions_expand_inline(show_graph):
    graph = show_graph("make_nested_model()")
    graph.get_button("Unfold").click()
    assert {"call/gate", "up", "down", "again/product", "gain"} <= set(graph.get_collapsed_names())
    graph.get_button("Fit").click()
    graph.click_item("choose", toggle=True)
    assert "choose" in graph.get_collapsed_names() and "up" not in graph.get_collapsed_names()


def test_a_loop_counts_its_body(show_graph):
    graph = show_graph(
        "make_nested_model()",
        "view.color_by({'repeat': 1, 'gain': 20}); view.selection = ['repeat']",
    )
    expect(graph.panel).to_contain_text("value21")


def test_validation_issues_are_drawn_and_listed(show_graph):
    graph = show_graph("make_invalid_model()")
    assert {"first", "twin", "twin#2", "last", "ghost"} <= set(graph.get_collapsed_names())
    assert graph.get_label_text("ghost") == "ghost nothing produces this"
    assert graph.evaluate_js("scene.rootLevel.edges.filter((edge) => edge.closesCycle).length") == 1
    graph.panel.locator("p", has_text="cycle").get_by_role("button").click()
    expect(graph.panel.locator("h3")).not_to_have_text("wired")
    expect(graph.panel).to_contain_text("has a cycle")


def test_an_op_is_marked_as_missing_until_a_cell_defines_it(show_graph, notebook):
    notebook.run_cell(
        "m = make_model_from_nodes(('mine', 'Triple', ['x'], ['y'])); "
        "m.graph.node[0].domain = 'local'"
    )
    graph = show_graph("m", "view.selection = ['mine']")
    assert graph.get_label_text("mine") == "Triple not implemented"
    graph.get_button("Optimised").click()
    expect(graph.root.get_by_role("alert")).to_contain_text("Triple")
    notebook.run_cell(
        "@ortlab.op(domain='local')\n"
        "def Triple(x: ortlab.Float[...]) -> ortlab.Float[...]:\n"
        "    return 3 * x"
    )
    expect(graph.panel).to_contain_text("return 3 * x")
    expect(graph.panel).to_contain_text("Triple(x: Float[...]) -> Float[...]")
    assert graph.get_label_text("mine") == "Triple ortlab op · local"


def test_the_optimized_model_keeps_the_original_names(show_graph, notebook):
    variance = "/layer.0/mlp/norm/Pow_42"
    graph = show_graph("make_transformer(2)", f"view.selection = [{variance!r}]")
    expect(graph.panel.locator("h3")).to_have_text("Pow")
    graph.get_button("Optimised").click()
    expect(graph.panel.locator("h3")).to_contain_text("LayerNormalization")
    expect(graph.panel.locator("section", has_text="Made from")).to_contain_text(variance)
    assert notebook.evaluate_python("[view.optimized, view.selection]") == [True, [variance]]
    graph.get_button("Optimised").click()
    expect(graph.panel.locator("h3")).to_have_text("Pow")


def test_exports_are_self_contained_and_escape_names(show_graph, notebook, browser, tmp_path):
    name = repr(UNSAFE_NAME)
    model = f"make_model_from_nodes(({name}, {name}, [{name}], ['y']), inputs=[{name}])"
    graph = show_graph(
        f"(m := {model}, m.graph.MergeFrom(onnx.GraphProto(name={UNSAFE_NAME!r})))[0]"
    )
    texts = [
        element.text
        for element in ElementTree.fromstring(graph.export_as("SVG")).iter()
        if element.text
    ]
    assert any(text.startswith("</script><img") for text in texts)
    assert len(Image.open(io.BytesIO(graph.export_as("PNG"))).getcolors(1 << 20)) > 50

    path = tmp_path / "graph.html"
    notebook.evaluate_python(f"view.save({str(path)!r})")
    assert graph.export_as("HTML") == path.read_bytes()
    errors, requests = [], []
    page = new_page(browser, errors)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    saved = Graph(page.locator("[data-ortlab-ready]"))
    assert saved.run_search("re:oner+or") == "2 found"
    saved.search.press("Shift+Enter")
    expect(saved.panel).to_contain_text("Nothing implements this op")
    expect(saved.panel).to_contain_text("</script><img")
    assert page.title().startswith("</script>") and not page.locator("img").count()
    assert not errors
    assert [url for url in requests if not url.startswith("blob:")] == [path.as_uri()]
    page.close()


FIND_LAYOUT_ERRORS = """(() => {
  const errors = [];
  const check = (level) => {
    const {boxes, edges} = level;
    const inside = (b, x, y) =>
      b.x < x && x < b.x + b.width && b.y + 0.1 < y && y < b.y + b.height - 0.1;
    for (const a of boxes) {
      if (a.x < 0 || a.x + a.width > level.width + 0.1) errors.push(`${a.item.name} overflows`);
      if (boxes.some((b) => b !== a && b.y === a.y && b.x <= a.x && a.x < b.x + b.width))
        errors.push(`${a.item.name} overlaps`);
      if (a.level) check(a.level);
    }
    for (const {points: p, tensors, closesCycle} of edges) {
      if (closesCycle || !p.every(Number.isFinite)) errors.push(`${tensors[0].name} is invalid`);
      for (let i = 2; i < p.length; i += 2) for (const t of [0.02, 0.3, 0.5, 0.7, 0.98]) {
        const [x, y] = [p[i - 2] + t * (p[i] - p[i - 2]), p[i - 1] + t * (p[i + 1] - p[i - 1])];
        if (boxes.some((b) => inside(b, x, y))) errors.push(`${tensors[0].name} crosses a box`);
      }
    }
    for (const {item, nodeLabel} of boxes)
      for (const tensor of nodeLabel ? scene.visibility.getBoundary(item).inputs : [])
        if (!edges.some((edge) => edge.to === item && edge.tensors.includes(tensor)))
          errors.push(`${tensor.name} has no edge`);
  };
  check(scene.rootLevel);
  return errors;
})()"""


@pytest.mark.parametrize(
    "model",
    [
        "make_transformer(3)",
        "make_nested_model()",
        "make_random_dag(1, 150, 6)",
        "make_random_dag(2, 40, 40)",
    ],
)
def test_boxes_never_overlap_and_edges_never_cross_them(show_graph, model):
    graph = show_graph(model)
    graph.get_button("Unfold").click()
    assert graph.evaluate_js(FIND_LAYOUT_ERRORS) == []


def test_a_large_graph_without_scopes_opens_as_a_few_boxes(show_graph):
    graph = show_graph("make_random_dag(3, 12_000, 5, scopes=0)")
    assert 4 <= len(graph.get_collapsed_names()) <= 130
    graph.run_search("re:^n11000$")
    graph.search.press("Enter")
    assert "n11000" in graph.get_collapsed_names() and len(graph.get_collapsed_names()) < 400
