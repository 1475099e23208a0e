"""The cost of batch timing, of opening a 1 GB tensor, and of a timeline of 100,000 spans.

Run as `python -m benchmarks.profile`. It needs Chromium and JupyterLab, and downloads MiniLM.
"""

import contextlib
import io
import math
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import ortlab
from benchmarks.common import make_minilm_feeds, print_table
from benchmarks.graph import open_notebook
from ortlab import Float
from ortlab.engine import BatchRecorder, SessionOverrides
from ortlab.profiling.timing import sample_interleaved, time_call
from tests.support import download_minilm

READY = "[data-ortlab-ready]"
ROUNDS = 200
SIDE = 16384  # A square of float32 with this side is 1 GiB.

TENSOR = f"""
import numpy as np, ortlab
from ortlab.widgets import rpc
from ortlab.widgets.tensor.service import TensorService
huge = np.tile(np.random.default_rng(0).standard_normal((64, {SIDE}), "f4"), ({SIDE // 64}, 1))
"""

SPANS = """
from ortlab.profiling.profile import Profile
from ortlab.profiling.recording import record_runs
from ortlab.widgets.profile.view import ProfileView
from tests.profiling.sleep_op import create_sleep_session, define_sleep_op
define_sleep_op()
session, feeds = create_sleep_session(), {"x": np.zeros(100_000, np.int64)}
profile = Profile(session, feeds, record_runs(session, feeds, 1, batches=100_000))
assert len(profile.batches) == 100_000
ProfileView(profile)
"""

# Zooms all the way in and out again, one step per frame. Returns the duration of each frame.
ZOOM = """async canvas => {
    const box = canvas.getBoundingClientRect(), durations = [];
    let last = await new Promise(requestAnimationFrame);
    for (let step = 0; step < 120; step++) {
        const position = {clientX: box.left + box.width / 2, deltaY: step < 60 ? -40 : 40};
        canvas.dispatchEvent(new WheelEvent("wheel", {...position, ctrlKey: true}));
        const now = await new Promise(requestAnimationFrame);
        durations.push(now - last);
        last = now;
    }
    return durations;
}"""


@ortlab.op(domain="benchmarks")
def RowSoftmax(x: Float[..., "n"], *, axis: int = -1) -> Float[..., "n"]: ...


@RowSoftmax.kernel
def softmax_row(x, out):
    maximum, total = x.max(), 0.0
    for i in range(len(x)):
        out[i] = math.exp(x[i] - maximum)
        total += out[i]
    for i in range(len(x)):
        out[i] /= total


def measure_batch_timing():
    """Time MiniLM with batch timing never enabled, disabled and enabled."""
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    feeds = make_minilm_feeds(ids)
    with contextlib.redirect_stdout(None):
        model = ortlab.replace(download_minilm(), "Softmax", RowSoftmax)
    options = onnxruntime.SessionOptions()
    # The idle sessions' threads would otherwise spin on the cores that the timed one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    never, profiled = ortlab.Session(model, options), ortlab.Session(model, options)
    profiled.profile(feeds, runs=1)
    recorder = BatchRecorder(100_000)
    sessions = {
        "never": never.load_session(),
        "off": profiled.load_session(),
        "on": profiled.load_session(overrides=SessionOverrides(recorder=recorder)),
    }

    def sample_run(name):
        seconds = time_call(partial(sessions[name].run, None, feeds))
        assert name != "on" or len(recorder.drain_records()) >= 6
        return [seconds]

    samples = sample_interleaved([partial(sample_run, name) for name in sessions], ROUNDS)
    never, off, on = (1000 * statistics.median(times) for times in samples)
    yield "MiniLM, 128 tokens, batch timing on", on, "off", off, "ms", "under 1.03"
    yield "MiniLM, batch timing off after a profile", off, "never profiled", never, "ms", "1.00"


def time_imshow():
    from matplotlib.figure import Figure

    huge = np.tile(np.random.default_rng(0).standard_normal((64, SIDE), "f4"), (SIDE // 64, 1))
    start = time.perf_counter()
    figure = Figure()
    figure.subplots().imshow(huge, interpolation_stage="data")
    figure.savefig(io.BytesIO(), format="png")
    return time.perf_counter() - start


def time_show(notebook, source):
    return time_call(lambda: notebook.run_cell(source).locator(READY).first.wait_for())


def measure_views(notebook):
    notebook.run_cell(f"import sys; sys.path.append({str(Path.cwd())!r})\n{TENSOR}")
    notebook.show_view("ortlab.show(huge[:9, :9])")  # Loads the views, as any first widget does.
    opened = statistics.median(time_show(notebook, "ortlab.show(huge)") for _ in range(3))
    sent = notebook.evaluate_python(
        "sum(map(len, rpc.encode_message(TensorService({'': huge}).get_initial_state())))"
    )
    yield "1 GB tensor, from cell to image", opened, "matplotlib", time_imshow(), "s", "under 1 s"
    yield "1 GB tensor, sent", sent / 1e6, "all of it", 4 * SIDE**2 / 1e6, "MB", "under 1 MB"
    frames = notebook.show_view(SPANS).locator(".ortlab-timeline canvas").evaluate(ZOOM)
    slow = statistics.quantiles(frames, n=20)[-1]
    yield "100,000 spans, 95th percentile frame", slow, "60 Hz", 1000 / 60, "ms", "under 2"


def main():
    results, rows = list(measure_batch_timing()), []
    with open_notebook() as (_, _, notebook):
        results += measure_views(notebook)
    for case, value, baseline_name, baseline, unit, target in results:
        cells = f"{value:.3g} {unit}", f"{baseline_name}: {baseline:.4g} {unit}"
        rows.append([case, *cells, f"{value / baseline:.3g}", target])
    print_table(["Case", "ortlab", "Baseline", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
