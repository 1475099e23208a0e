"""Time to the first rendered graph: the view in JupyterLab, and Netron in the same Chromium."""

import contextlib
import itertools
import logging
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import netron
import onnx
from huggingface_hub import hf_hub_download
from playwright.sync_api import Error as BrowserError

from benchmarks.common import MODELS, format_speedup, print_table
from ortlab.profiling.timing import format_duration
from tests.browser.lab import launch_chromium, new_page, serve_lab
from tests.graph_view.models import NODES_PER_LAYER, make_transformer

NETRON_TIMEOUT = 30

# Netron's page forbids eval, so both pages report through the console.
REPORT_WHEN_DRAWN = """
new MutationObserver((changes) => {
  if (changes.some(({target}) => target.matches("body.default, [data-ortlab-ready]")))
    requestAnimationFrame(() => console.log("drawn", Date.now()));
}).observe(document, {subtree: true, attributeFilter: [%r]})
"""
SLOWEST_SCOPE = """async (root) => {
  const viewport = root.ortlabViewport;
  const groups = viewport.state.graph.items.filter((item) => item.parent && item.children.length);
  let slowest = 0;
  for (const item of groups.filter((_, index) => index % Math.ceil(groups.length / 40) === 0)) {
    viewport.showOverview();
    viewport.revealItems([item]);
    viewport.state.setExpanded([item], false);
    await new Promise(requestAnimationFrame);
    const start = performance.now();
    viewport.toggleItem(item);
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    slowest = Math.max(slowest, performance.now() - start);
  }
  return slowest / 1000;
}"""


def time_until_drawn(page, open_graph, timeout):
    with page.expect_console_message(
        lambda message: message.text.startswith("drawn"), timeout=timeout * 1000
    ) as drawn:
        start = time.time()
        open_graph()
    return float(drawn.value.text.split()[1]) / 1000 - start


def time_netron(browser, path):
    """Return the seconds until Netron has drawn `path`, or None on a timeout."""
    page = new_page(browser, [])
    # Otherwise it waits for an answer about cookies. The page can reach no outside host.
    page.context.add_cookies([{"name": "consent", "value": "1", "url": "http://127.0.0.1"}])
    page.add_init_script(REPORT_WHEN_DRAWN % "class")

    def open_graph():
        host, port = netron.start(str(path), address=("127.0.0.1", 0), browse=False)
        page.goto(f"http://{host}:{port}", wait_until="commit")

    try:
        return time_until_drawn(page, open_graph, NETRON_TIMEOUT)
    except BrowserError:
        return None
    finally:
        page.close()
        netron.stop()


def time_view(notebook, path):
    notebook.execute_command("notebook:clear-all-cell-outputs")
    notebook.add_cell(f"ortlab.show({str(path)!r})")
    run_cell = partial(notebook.execute_command, "notebook:run-cell")
    return time_until_drawn(notebook.page, run_cell, 60)


def generate_model(directory, node_count, scoped):
    path = directory / f"{node_count}-{scoped}.onnx"
    # A mask that every layer reads is Netron's worst case, so there is none.
    onnx.save(make_transformer(node_count // NODES_PER_LAYER, scoped, shared_mask=False), path)
    return path


def format_row(case, seconds, netron_seconds, target):
    if netron_seconds:
        return [case, *format_speedup(seconds, netron_seconds), target]
    timeout = f"not drawn in {NETRON_TIMEOUT} s", f"over {NETRON_TIMEOUT / seconds:.0f}x"
    return [case, format_duration(seconds), *timeout, target]


def print_measurements(directory, browser, notebook):
    def time_median(path, runs=3):
        return statistics.median(time_view(notebook, path) for _ in range(runs))

    def time_slowest_scope():
        return format_duration(notebook.page.locator("[data-ortlab-ready]").evaluate(SLOWEST_SCOPE))

    # Netron does not serve symbolic links, which the download cache contains.
    minilm, piper = (
        shutil.copy(hf_hub_download(*MODELS[name]), directory / f"{name}.onnx")
        for name in ("MiniLM", "Piper")
    )
    netron_seconds = statistics.median(time_netron(browser, minilm) for _ in range(3))
    results = [
        ("MiniLM, first view, with imports", time_median(minilm, 1), netron_seconds, "2x"),
        ("MiniLM, later views", time_median(minilm), netron_seconds, "2x"),
        ("Piper", time_median(piper), time_netron(browser, piper), "2x"),
    ]
    scope_rows = [["Slowest of 40 scopes to open, Piper", time_slowest_scope(), "under 200 ms"]]
    for node_count, scoped in itertools.product((5_000, 20_000), (True, False)):
        path = generate_model(directory, node_count, scoped)
        case = f"{node_count:,} nodes, {'scoped' if scoped else 'plain'} names"
        results.append((case, time_median(path, 1), time_netron(browser, path), "5x"))
    heading = ["First drawn graph", "ortlab", "Netron", "Speedup", "Target"]
    print_table(heading, itertools.starmap(format_row, results))

    small, large = (
        time_median(generate_model(directory, count, True), 1) for count in (10_000, 100_000)
    )
    ratio = f"{large:.2f} s / {small:.2f} s = {large / small:.1f}x"
    scope_rows.append(["The same, 100,000 nodes", time_slowest_scope(), "under 200 ms"])
    rows = [["100,000 nodes against 10,000", ratio, "at most 12x"], *scope_rows]
    print_table(["Scale", "Measured", "Target"], rows)


@contextlib.contextmanager
def open_notebook():
    """Yield a temporary directory, a browser, and a notebook of a JupyterLab in that directory."""
    with (
        tempfile.TemporaryDirectory() as name,
        launch_chromium() as browser,
        serve_lab(Path(name), browser) as lab,
        lab.open_notebook() as notebook,
    ):
        yield Path(name), browser, notebook


def main():
    logging.getLogger("netron").setLevel(logging.WARNING)
    with open_notebook() as (directory, browser, notebook):
        notebook.run_cell("import ortlab")
        notebook.page.evaluate(REPORT_WHEN_DRAWN % "data-ortlab-ready")
        print_measurements(directory, browser, notebook)


if __name__ == "__main__":
    main()
