"""The Ops panel's freshness, error marks, and the commands that edit a notebook."""

import pytest

from tests.browser.extension import Window
from tests.browser.lab import PANEL
from tests.browser.test_lab_ops import (
    C_KERNEL,
    SCALE,
    expect,
    get_active_cell,
    get_kernel_row,
    get_op_section,
    run_failing_cell,
)

ENDLESS_KERNEL = """\
%%kernel Scale --name endless
#include <stdio.h>
KERNEL { fclose(fopen("endless-started", "w")); for (;;) {} }"""


@pytest.fixture(scope="module")
def shared_window(installed_lab):
    with installed_lab.open_notebook() as notebook:
        window = Window(notebook.page, notebook.path, notebook.errors)
        window.run_cell(SCALE)
        window.run_cell(C_KERNEL.format(name="right", value="x[i] * by"))
        yield window


@pytest.fixture
def window(shared_window):
    shared_window.clear_cells()
    shared_window.execute_command("ortlab:show-ops")
    yield shared_window
    shared_window.execute_command("docmanager:open", path=shared_window.path.name)
    shared_window.check_console()


def get_panel(window):
    return window.page.get_by_role("region", name="Ops", exact=True)


def start_cell(window, source):
    window.add_cell(source)
    window.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")


@pytest.mark.parametrize(
    ("source", "token", "message"),
    [
        ("@Scale.kernel\ndef f(x, out):\n    out[0] = = 1", "=", "SyntaxError"),
        ("@Scale.kernel\ndef f(x, out):\n    é = '漢😀' größe", "größe", "SyntaxError"),
        ("@Scale.kernel\ndef é(x, out, *, byy):\n    out[:] = x", "byy", "nothing named byy"),
        ("@Scale.kernel\ndef f(x, out):\n    é = '😀'; out[0] = größe", "größe", "not defined"),
        ("%%kernel Scale\nKERNEL {\n\t/* é漢😀 */ out[0] = nope;\n}", "nope", "undeclared"),
    ],
)
def test_an_error_is_marked_at_its_token(window, source, token, message):
    cell = run_failing_cell(window, source)
    expect(cell.locator(".ortlab-diagnostic")).to_have_text(token)
    expect(cell.locator(".ortlab-diagnostic-message")).to_contain_text(message)


def test_an_undefined_name_is_marked_in_the_helper(window):
    window.run_cell("def helper(v):\n    w = v\n    return w * gain")
    run_failing_cell(window, "@Scale.kernel\ndef f(x, out):\n    out[0] = helper(x[0])")
    helper_cell = window.page.locator(".jp-Cell", has_text="def helper")
    expect(helper_cell.locator(".ortlab-diagnostic")).to_have_text("gain")
    get_op_section(window).get_by_text("f did not compile").click()
    message = get_op_section(window).locator("[open] .ortlab-message")
    expect(message.locator("pre")).to_have_text(["out[0] = helper(x[0])", "return w * gain"])
    expect(message).not_to_contain_text("`")
    get_op_section(window).get_by_role("button", name="Remove f", exact=True).click()
    expect(get_op_section(window)).not_to_contain_text("f did not compile")


def test_a_renamed_kernel_leaves_no_compile_error(window):
    cell = run_failing_cell(window, C_KERNEL.format(name="before", value="nope"))
    expect(get_op_section(window)).to_contain_text("before did not compile")
    cell.locator(".cm-content").fill(C_KERNEL.format(name="after", value="x[i] * by"))
    window.execute_command("notebook:run-cell")
    expect(get_kernel_row(window, "after")).to_be_visible()
    expect(get_op_section(window)).not_to_contain_text("before did not compile")


def test_the_panel_names_its_notebook_and_follows_its_console(window):
    expect(get_panel(window).get_by_role("heading", level=2)).to_contain_text(window.path.name)
    window.run_cell("Scale.use('right')")
    expect(get_kernel_row(window, "right").get_by_role("radio")).to_be_checked()
    window.execute_command("notebook:create-console", activate=True)
    window.page.wait_for_function(f"{PANEL}.console?.sessionContext.session?.kernel")
    window.page.evaluate(f"{PANEL}.console.inject(`Scale.use('numpy')`)")
    expect(get_kernel_row(window, "numpy").get_by_role("radio")).to_be_checked()
    window.page.evaluate(f"{PANEL}.dispose()")


def test_an_endless_kernel_is_stopped_and_removed(window):
    window.run_cell(ENDLESS_KERNEL)
    section = get_op_section(window)
    section.get_by_role("button", name="Check").click()
    window.wait_for_file("endless-started")
    section.get_by_role("button", name="Stop").click()
    expect(section.get_by_role("status")).to_have_text("Interrupted.")
    section.get_by_role("button", name="Remove endless").click()
    expect(section.get_by_role("status")).to_contain_text("Removed endless.")
    expect(get_kernel_row(window, "endless")).to_have_count(0)
    section.get_by_role("button", name="Check").click()
    expect(section.get_by_role("status")).to_contain_text("with numpy")


def test_each_inserted_kernel_has_its_own_name(window):
    commands = [f"ortlab:insert-{name}" for name in ("kernel", "kernel", "c-kernel", "c-kernel")]
    window.page.evaluate(f"Promise.all({commands}.map((id) => jupyterapp.commands.execute(id)))")
    texts = "def fast(", "def fast2(", "--name c ", "--name c2 "
    assert all(map(str.__contains__, window.get_cell_sources()[-4:], texts))


def test_a_hidden_notebook_is_not_edited(window):
    sources = window.get_cell_sources()
    window.execute_command("launcher:create")
    section = window.page.locator(".jp-Launcher-section:visible", has_text="Op Notebook")
    expect(section.locator(".jp-Launcher-sectionTitle")).to_have_text("Notebook")
    for name in ("op", "kernel", "c-kernel"):
        assert not window.page.evaluate(f"jupyterapp.commands.isEnabled('ortlab:insert-{name}')")
        window.execute_command(f"ortlab:insert-{name}")
    get_op_section(window).get_by_role("button", name="Scale").click()
    expect(get_op_section(window)).to_contain_text("No cell of this notebook defines it")
    window.execute_command("docmanager:open", path=window.path.name)
    assert window.get_cell_sources() == sources
    window.execute_command("ortlab:insert-op")
    expect(get_active_cell(window)).to_contain_text("def MyOp(")


def test_after_a_reload_during_a_cell_the_panel_is_waiting(window):
    window.run_cell("Scale.use('right')")
    start_cell(
        window,
        "import os, time\nopen('cell-started', 'w').close()\n"
        "while not os.path.exists('cell-released'): time.sleep(0.02)\nScale.use('numpy')",
    )
    window.wait_for_file("cell-started")
    window.page.evaluate(f"{PANEL}.context.save()")
    window.page.reload()
    window.wait_until_restored()
    window.execute_command("ortlab:show-ops")
    expect(get_panel(window)).to_contain_text("Waiting for the kernel. This is its last known")
    expect(get_kernel_row(window, "right").get_by_role("radio")).to_be_checked()
    window.path.with_name("cell-released").touch()
    expect(get_kernel_row(window, "numpy").get_by_role("radio")).to_be_checked()
    expect(get_panel(window)).not_to_contain_text("Waiting for the kernel")
