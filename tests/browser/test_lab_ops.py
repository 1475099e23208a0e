"""The Ops panel, and editing."""

import json

import nbformat
import pytest

from tests.browser.extension import Window, serve_installed
from tests.browser.lab import new_page
from tests.support import require_module, require_nvcc

expect = require_module("playwright.sync_api").expect
expect.set_options(timeout=30_000)

READY = "[data-ortlab-ready]"
SCALE = """\
import numpy as np, ortlab
from ortlab import Float

@ortlab.op(domain="com.acme")
def Scale(x: Float[..., "n"], *, by: float = 2.0) -> Float[..., "n"]:
    return x * by"""
C_KERNEL = """\
%%kernel Scale --name {name}
KERNEL {{
    for (int64_t i = 0; i < n; i++) out[i] = {value};
}}"""


@pytest.fixture(scope="module")
def shared_window(installed_lab):
    with installed_lab.open_notebook() as notebook:
        window = Window(notebook.page, notebook.path, notebook.errors)
        window.run_cell(SCALE)
        window.run_cell(C_KERNEL.format(name="right", value="x[i] * by"))
        window.run_cell(C_KERNEL.format(name="wrong", value="x[i] + by"))
        yield window


@pytest.fixture
def window(shared_window):
    shared_window.execute_command("ortlab:show-ops")
    yield shared_window
    shared_window.check_console()


def get_op_section(window, name="Scale"):
    return window.page.get_by_role("region", name=name, exact=True)


def get_kernel_row(window, name, op="Scale"):
    return get_op_section(window, op).locator(f"[data-kernel={name}]")


def get_active_cell(window):
    return window.page.locator(".jp-Cell.jp-mod-active:visible")


def run_failing_cell(window, source):
    window.add_cell(source)
    window.execute_command("notebook:run-cell")
    return get_active_cell(window)


def test_the_kernel_has_ortlab_from_the_wheel(window, installed):
    assert window.evaluate_python("ortlab.__file__").startswith(str(installed.parents[1]))


def test_the_panel_lists_kernels_and_goes_to_their_cells(window):
    expect(get_op_section(window)).to_contain_text(
        '(x: Float[..., "n"], *, by: float = 2.0) -> Float'
    )
    expect(get_kernel_row(window, "right")).to_contain_text("C, built")
    get_op_section(window).get_by_role("button", name="right", exact=True).click()
    expect(get_active_cell(window)).to_contain_text("--name right")
    get_op_section(window).get_by_role("button", name="Scale").click()
    expect(get_active_cell(window)).to_contain_text("def Scale")


def test_kernels_are_switched_by_keyboard(window):
    window.run_cell("Scale.use('wrong')")
    expect(get_kernel_row(window, "wrong").get_by_role("radio")).to_be_checked()
    window.page.keyboard.press("Alt+Shift+O")
    expect(get_op_section(window).get_by_role("button", name="Scale")).to_be_focused()
    for _ in ("numpy", "right", "its remove button", "the current kernel's button"):
        window.page.keyboard.press("Tab")
    expect(get_kernel_row(window, "wrong").get_by_role("radio")).to_be_focused()
    window.page.keyboard.press("ArrowUp")
    expect(get_kernel_row(window, "right")).to_have_attribute("data-current", "")
    expect(get_kernel_row(window, "right").get_by_role("radio")).to_be_focused()
    assert window.evaluate_python("Scale(np.float32([5])).tolist()") == [10]


def test_a_check_is_shown_until_the_code_changes(window):
    get_op_section(window).get_by_role("button", name="Check").click()
    expect(get_kernel_row(window, "right")).to_contain_text("passed")
    expect(get_kernel_row(window, "wrong")).to_contain_text("failed")
    get_op_section(window).get_by_text("wrong fails the check").click()
    expect(get_op_section(window).get_by_text("The smallest failing case")).to_be_visible()
    window.run_cell(SCALE)
    expect(get_kernel_row(window, "right").locator("[data-stale]")).to_contain_text("passed")


def test_timings_come_from_the_panel_and_from_cells(window):
    get_op_section(window).get_by_role("button", name="Benchmark").click()
    expect(get_op_section(window).locator(".ortlab-kernel-timing")).to_have_count(3)
    window.run_cell("result = Scale.benchmark(np.ones((3, 5), np.float32), threads=1)")
    expect(get_op_section(window)).to_contain_text("Timed on [3, 5], 1 thread")
    median = window.evaluate_python(
        "ortlab.profiling.timing.format_duration(result.rows[1].seconds)"
    )
    expect(get_kernel_row(window, "right").locator(".ortlab-kernel-timing")).to_have_text(median)


def test_export_asks_before_it_replaces_a_file(window):
    library, page = window.path.with_name("libscale.so"), window.page
    library.write_text("existing")
    window.run_cell("Scale.use('right')")
    for button_label in ("Cancel", "Replace"):
        assert library.read_text() == "existing"
        get_op_section(window).get_by_role("button", name="Export").click()
        page.locator(".jp-Dialog").get_by_role("button", name="Export").click()
        page.locator(".jp-Dialog", has_text="Replace libscale.so?").get_by_text(
            button_label, exact=True
        ).click()
        expect(get_op_section(window).get_by_text("Exporting…")).to_be_hidden(timeout=90_000)
    expect(get_op_section(window)).to_contain_text("Wrote libscale.so")
    assert library.read_bytes().startswith(b"\x7fELF")


def test_kernel_cells_are_highlighted_in_their_language(window):
    def get_token_color(word):
        token = get_active_cell(window).locator(".cm-line span").get_by_text(word, exact=True)
        return token.evaluate("(span) => getComputedStyle(span).color")

    for language, word in (("c", "typedef"), ("c++", "template"), ("cuda", "__global__")):
        window.add_cell(f"%%kernel Scale --lang {language}\n{word} thing;\nreturn 1; // remark")
        expect(get_active_cell(window).locator(".cm-content")).to_have_attribute(
            "data-language", language
        )
        assert get_token_color(word) == get_token_color("return") != get_token_color("// remark")
    editor = get_active_cell(window).locator(".cm-content")
    editor.fill("x = 1")
    expect(editor).to_have_attribute("data-language", "python")
    editor.fill("%%kernel Scale")
    expect(editor).to_have_attribute("data-language", "c")


def test_a_c_error_is_marked_until_its_line_is_edited(window):
    cell = run_failing_cell(window, C_KERNEL.format(name="right", value="x[i] * nope"))
    expect(cell.locator(".ortlab-diagnostic")).to_have_text("nope")
    expect(cell.locator(".ortlab-diagnostic-message")).to_contain_text("undeclared")
    expect(get_op_section(window)).to_contain_text("right did not compile")
    cell.locator(".ortlab-diagnostic").dblclick()
    window.page.keyboard.type("by")
    expect(cell.locator(".ortlab-diagnostic-message")).to_have_count(0)
    window.execute_command("notebook:run-cell")
    expect(get_op_section(window)).not_to_contain_text("did not compile")


def test_a_python_error_is_marked_in_the_cell_that_has_it(window):
    window.run_cell("\n\ndef helper(v):\n    w = v\n    return w.nope")
    cell = run_failing_cell(window, "@Scale.kernel\ndef rows(x, out):\n    out[0] = helper(x[0])")
    expect(cell.locator(".ortlab-diagnostic-line")).to_have_text("out[0] = helper(x[0])")
    other = window.page.locator(".jp-Cell", has_text="def helper")
    expect(other.locator(".ortlab-diagnostic-line")).to_have_text("return w.nope")


def test_the_cpu_and_the_gpu_each_have_a_current_kernel(window):
    require_nvcc()
    window.run_cell("@ortlab.op\ndef Twice(x: Float[...]) -> Float[...]:\n    return 2 * x")
    window.run_cell("%%kernel Twice\nKERNEL { *out = 2 * x; }")
    cell = run_failing_cell(window, "%%kernel Twice --lang cuda\nKERNEL {\n    return x;\n}")
    expect(cell.locator(".ortlab-diagnostic-line")).to_have_text("return x;")
    expect(cell).to_contain_text("KERNEL returns nothing")
    window.run_cell("%%kernel Twice --lang cuda\nKERNEL { *out = 2 * x; }")
    twice = get_op_section(window, "Twice")
    expect(twice.get_by_role("radiogroup", name="on the GPU")).to_contain_text("CUDA, built")
    is_unavailable = window.evaluate_python("bool(ortlab.binding.cuda.get_unavailable_reason())")
    expect(twice.get_by_text("CUDA cannot run here", exact=True)).to_have_count(int(is_unavailable))
    for clicked, current in (
        ("c", ["c", "cuda"]),
        ("numpy", ["numpy"]),
        ("cuda", ["numpy", "cuda"]),
        ("numpy", ["numpy"]),
    ):
        get_kernel_row(window, clicked, "Twice").get_by_role("radio").click()
        for rows in ("[data-current]", ".ortlab-kernel:has(:checked)"):
            expect(twice.locator(f"{rows} .ortlab-ops-name")).to_have_text(current)


def test_the_palette_inserts_cells_that_run(window):
    window.run_palette_command("Insert a NumPy Op")
    expect(get_active_cell(window)).to_contain_text("def MyOp(")
    window.execute_command("notebook:run-cell")
    expected = {
        "Compiled": ("fast", "def fast(x, weight, out, *, eps)"),
        "C": ("c", "%%kernel MyOp"),
    }
    for kind, (name, text) in expected.items():
        window.run_palette_command(f"Insert a {kind} Kernel")
        window.page.locator(".jp-Dialog select").select_option("MyOp (com.example)")
        window.page.locator(".jp-Dialog .jp-mod-accept").click()
        expect(get_active_cell(window)).to_contain_text(text)
        window.execute_command("notebook:run-cell")
        expect(get_kernel_row(window, name, "MyOp").get_by_role("radio")).to_be_checked()


def test_an_op_from_a_graphs_selection_is_inserted_below_the_graph(window):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) '
    text += "{ [a] t = Neg(x) [b] y = Exp(t) }"
    view = window.show_view(
        f"import onnx\ngraph = ortlab.show(onnx.parser.parse_model({text!r}))\ngraph"
    )
    window.run_cell("graph.selection = ['a', 'b']")
    expect(view).to_contain_text("2 nodes")
    view.get_by_role("button", name="Make an op").click()
    expect(get_active_cell(window)).to_contain_text("@ortlab.op")
    assert "@ortlab.op" in window.get_cell_sources()[-2]
    window.execute_command("notebook:run-cell")
    expect(window.page.locator(".ortlab-op h3").last).to_contain_text("NegExp")


def test_the_panel_updates_while_cells_are_queued(window):
    release = window.path.with_name("release")
    window.add_cell(SCALE.replace("Scale", "Early"))
    window.add_cell("import os, time\nwhile not os.path.exists('release'): time.sleep(0.02)")
    window.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex--")
    window.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-below')")
    expect(get_op_section(window, "Early")).to_be_visible()
    release.touch()


def test_a_reload_keeps_kernel_state_and_a_restart_shows_static_images(window):
    window.show_view("ortlab.show(np.eye(41))")
    window.execute_command("docmanager:save")
    window.page.reload()
    window.wait_for_kernel()
    last = window.page.locator(".jp-Cell", has_text="np.eye(41)")
    view, static_image = last.locator(READY), last.locator(".ortlab-saved img")
    last.scroll_into_view_if_needed()
    expect(view).to_be_visible()
    expect(static_image).to_be_hidden()
    window.execute_command("ortlab:show-ops")
    get_op_section(window).get_by_role("button", name="wrong", exact=True).click()
    expect(get_active_cell(window)).to_contain_text("--name wrong")
    window.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(window.page.locator(".ortlab-op")).to_have_count(0)

    window.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    window.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    window.execute_command("docmanager:open", path=window.path.name)
    window.wait_for_kernel()
    last.scroll_into_view_if_needed()
    expect(last.locator(".jp-OutputArea")).to_contain_text("model not found")
    expect(last.get_by_text("model not found")).to_be_hidden()
    expect(static_image).to_be_visible()
    assert static_image.evaluate("image => image.naturalWidth") > 100
    window.errors[:] = [error for error in window.errors if "widget model not found" not in error]


def test_the_launcher_makes_a_notebook_that_runs(window):
    window.execute_command("launcher:create")
    window.page.locator(".jp-LauncherCard:visible", has_text="Op Notebook").click()
    window.page.wait_for_function("jupyterapp.shell.currentWidget.title.label === 'op.ipynb'")
    window.wait_for_kernel()
    window.run_all()
    window.execute_command("ortlab:show-ops")
    expect(get_kernel_row(window, "rows", "MyOp")).to_contain_text("passed")
    window.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    window.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    window.execute_command("docmanager:open", path=window.path.name)


def test_notebook_7_shows_widgets_with_the_extension_and_without(browser, installed, tmp_path):
    require_module("notebook")
    cells = [f"{SCALE}\nortlab.show(np.eye(40))", "%%kernel Absent"]
    with serve_installed(tmp_path, browser, installed, app="notebook") as lab:
        content = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(content, lab.root / "seven.ipynb")
        errors = []
        for has_extension in (True, False):
            settings = {"disabledExtensions": {"ortlab": not has_extension}}
            (tmp_path / "config/labconfig/page_config.json").write_text(json.dumps(settings))
            page = new_page(browser, errors)
            page.goto(f"{lab.url}/notebooks/seven.ipynb?token={lab.token}")
            kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            page.wait_for_function(f"{kernel}?.status === 'idle'")
            assert page.evaluate("jupyterapp.hasPlugin('ortlab:ops')") == has_extension
            page.locator(".cm-content").first.press("Shift+Enter")
            expect(page.locator(READY)).to_contain_text("float64")
            language = "c" if has_extension else "python"
            expect(page.locator(".cm-content").nth(1)).to_have_attribute("data-language", language)
            page.close()
        # Notebook 7.7 logs this one by itself, also without ortlab.
        assert set(errors) <= {"Cannot read properties of undefined (reading 'schema')"}
