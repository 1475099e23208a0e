"""From a double-click to the drawn graph: a 300 MB model, the same graph with tiny weights, and
Netron in the same Chromium."""

import logging
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common import print_table
from benchmarks.graph import REPORT_WHEN_DRAWN, format_row, time_netron, time_until_drawn
from tests.browser.extension import open_window, serve_installed
from tests.browser.lab import launch_chromium
from tests.graph_view.models import make_transformer
from tests.wheel import build_wheel, install

WEIGHT_BYTES = 300 << 20
SETTLE_MILLISECONDS = 4000  # For the server's spare process to finish its imports.


def save_models(directory):
    model = make_transformer(12, shared_mask=False)
    onnx.save(model, directory / "light.onnx")
    matrices = [weight for weight in model.graph.initializer if len(weight.dims) == 2]
    side = int((WEIGHT_BYTES / 4 / len(matrices)) ** 0.5)
    for weight in matrices:
        weight.CopyFrom(
            onnx.numpy_helper.from_array(np.ones((side, side), np.float32), weight.name)
        )
    onnx.save(model, directory / "heavy.onnx")


def time_tab(window, name):
    window.execute_command("application:close-all")
    window.page.wait_for_timeout(SETTLE_MILLISECONDS)
    return time_until_drawn(
        window.page, lambda: window.execute_command("docmanager:open", path=name), 60
    )


def main():
    logging.getLogger("netron").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as name, launch_chromium() as browser:
        directory = Path(name)
        python = install(build_wheel(directory), directory / "environment")
        with serve_installed(directory, browser, python) as lab, open_window(lab) as window:
            save_models(lab.root)
            window.page.evaluate(REPORT_WHEN_DRAWN % "data-ortlab-ready")
            time_tab(window, "light.onnx")
            rounds = [
                [time_tab(window, f"{size}.onnx") for size in ("heavy", "light")] for _ in range(3)
            ]
            heavy, light = map(statistics.median, zip(*rounds, strict=True))
            window.page.wait_for_timeout(SETTLE_MILLISECONDS)
            netron = time_netron(browser, lab.root / "heavy.onnx")
    rows = [
        format_row("its graph alone", heavy, light, "1x"),
        format_row("Netron", heavy, netron, "2x"),
    ]
    print_table(
        ["A 300 MB model in a tab, against", "ortlab", "Baseline", "Speedup", "Target"], rows
    )


if __name__ == "__main__":
    main()
