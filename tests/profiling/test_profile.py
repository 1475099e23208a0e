import json
import re
import tempfile
import threading
import time
from collections import Counter, defaultdict

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, OrtlabError
from ortlab.profiling import recording, span_buffer
from ortlab.profiling.profile import Profile
from ortlab.profiling.trace import Trace
from tests.profiling.sleep_op import (
    create_sleep_session,
    define_sleep_op,
    make_one_slow_item_feeds,
    make_thread_options,
    parse_graph,
)
from tests.support import download_minilm

# The profiler truncates a span's start and duration to microseconds.
ROUNDING_NS = 3000

LOOP_GRAPH = """g (int64[n] x, int64 trips) => (int64[n] y) {
    ["loop"] y = Loop(trips, "", x) <body = step (int64 i, bool go, int64[n] a)
        => (bool on, int64[n] b) {
        ["keep"] on = Identity(go)
        ["nap"] ids = naps.Nap(x)
        ["add"] b = Add(a, ids)
    }>
}"""


@pytest.fixture(scope="module", autouse=True)
def sleep_op():
    return define_sleep_op()


@pytest.fixture(scope="module")
def skewed_profile(sleep_op):
    return create_sleep_session().profile(make_one_slow_item_feeds(), runs=5)


def profile_with_batch_count(session, feeds, batches, runs=3):
    return Profile(session, feeds, recording.record_runs(session, feeds, runs, batches))


def get_duration(span):
    return span.stop_ns - span.start_ns


def group_batches_by_call(profile):
    calls = defaultdict(list)
    for batch in profile.batches:
        calls[batch.span].append(batch)
    return calls


def assert_batches_partition(profile, items):
    calls = group_batches_by_call(profile)
    assert calls
    for span_index, batches in calls.items():
        ranges = sorted((batch.begin, batch.end) for batch in batches)
        assert [begin for begin, _ in ranges] == [0] + [end for _, end in ranges[:-1]]
        assert {ranges[-1][1]} == {batch.total for batch in batches} == {items}
        span = profile.spans[span_index]
        for batch in batches:
            assert (batch.node, batch.run) == (span.node, span.run)
            assert span.start_ns - ROUNDING_NS <= batch.start_ns <= batch.stop_ns
            assert batch.stop_ns <= span.stop_ns + ROUNDING_NS


def test_an_injected_slow_batch_is_found_with_its_range(skewed_profile):
    for run in range(5):
        (slow,) = [b for b in skewed_profile.batches if b.run == run and b.begin <= 37 < b.end]
        assert slow.node == "/middle/nap"
        assert get_duration(slow) >= 30_000_000
        assert slow.end - slow.begin < 64
    node = skewed_profile.nodes[0]
    assert (node.name, node.op_type, node.calls) == ("/middle/nap", "Nap", 1)
    assert node.input_shapes == node.output_shapes == ("int64[64]",)
    assert node.provider == "CPUExecutionProvider"
    assert node.imbalance > 1.5
    assert node.thread_use < 0.7
    assert 0 <= node.outside_seconds < node.seconds
    first, *last = map(int, re.search(r"items? (\d+)(?: to (\d+))?", node.hint).groups("37"))
    assert node.hint.startswith("One batch dominates")
    assert first <= 37 <= last[0]
    assert list(skewed_profile.hints) == ["/middle/nap"]


def test_each_batch_has_the_thread_that_ran_it(monkeypatch):
    session, results = create_sleep_session(), []
    load_session = session.load_session

    def load_recording_session(*args, **options):
        loaded = load_session(*args, **options)
        run = loaded.run
        loaded.run = lambda *args: results.append(run(*args))
        return loaded

    monkeypatch.setattr(session, "load_session", load_recording_session)
    profile = profile_with_batch_count(session, {"x": np.full(16, 2000)}, batches=8)
    for batch in profile.batches:
        (ids,) = results[recording.WARM_UP_RUNS + batch.run]
        assert set(-ids[batch.begin : batch.end]) == {batch.native_id}
        assert (batch.thread == 0) == (batch.native_id == threading.get_native_id())
    assert {batch.thread for batch in profile.batches} == {0, 1}


@settings(max_examples=15)
@given(st.integers(1, 300), st.just(0) | st.integers(1, 400), st.integers(1, 3))
def test_batches_partition_the_work_and_lie_inside_their_node(items, batches, count):
    profile = profile_with_batch_count(
        create_sleep_session(count), {"x": np.zeros(items, np.int64)}, batches
    )
    assert profile.threads == count
    assert len(group_batches_by_call(profile)) == 3
    assert_batches_partition(profile, items)


def test_warm_up_is_excluded_and_profiles_can_be_repeated():
    calls = []

    @ortlab.op(domain="naps")
    def Counted(x: Float[...]) -> Float[...]:
        calls.append(time.monotonic_ns())
        return x + 1

    session = ortlab.Session(
        parse_graph('g (float[2] x) => (float[2] y) { ["n"] y = naps.Counted(x) }')
    )
    for runs in (1, 4):
        calls.clear()
        profile = session.profile({"x": np.zeros(2, "f4")}, runs=runs)
        assert len(calls) == runs + recording.WARM_UP_RUNS
        assert [batch.run for batch in profile.batches] == list(range(runs))
        for timestamp, batch in zip(calls[-runs:], profile.batches, strict=True):
            assert batch.start_ns <= timestamp <= batch.stop_ns


def test_a_loop_body_is_not_counted_twice():
    feeds = {"x": np.full(2, 2000), "trips": np.array(4)}
    profile = ortlab.Session(parse_graph(LOOP_GRAPH), make_thread_options(1)).profile(feeds, runs=1)
    loop, sleep_node = profile.node("loop"), profile.node("nap")
    assert (loop.calls, loop.parent, sleep_node.calls, sleep_node.parent) == (1, None, 4, "loop")
    assert sleep_node.seconds >= 4 * 2 * 0.002
    (loop_span,) = (span for span in profile.spans if span.node == "loop")
    assert sum(node.seconds for node in profile.nodes) == pytest.approx(
        get_duration(loop_span) / 1e9
    )
    assert len(group_batches_by_call(profile)) == 4
    assert_batches_partition(profile, 2)


def record_ort_trace(model, feeds, runs, directory):
    options = ortlab.register(make_thread_options(2))
    options.enable_profiling, options.profile_file_prefix = True, str(directory / "trace")
    session = onnxruntime.InferenceSession(model, options)
    for _ in range(runs):
        session.run(None, feeds)
    path = directory / session.end_profiling()
    times = defaultdict(list)
    for event in json.loads(path.read_text()):
        if event["name"].endswith("_kernel_time"):
            times[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e6)
    return path, times


def test_node_times_agree_with_an_onnxruntime_profile(skewed_profile, tmp_path):
    model = create_sleep_session().source.proto.SerializeToString()
    path, times = record_ort_trace(model, make_one_slow_item_feeds(), 5, tmp_path)
    assert {node.name for node in skewed_profile.nodes} == set(times)
    assert skewed_profile.nodes[0].seconds == pytest.approx(
        np.median(times["/middle/nap"]), rel=0.5
    )
    parsed = defaultdict(list)
    for run in Trace(times).read_runs(path, 0):
        for call in run.calls:
            parsed[call.name].append(call.self_ns / 1e9)
    assert parsed == times


@pytest.mark.slow
def test_minilm_has_the_nodes_of_an_onnxruntime_profile_traced_to_their_sources(tmp_path):
    ones = np.ones((1, 16), np.int64)
    feeds = {"input_ids": ones, "attention_mask": ones, "token_type_ids": ones}
    session = ortlab.Session(download_minilm(), make_thread_options(2))
    profile = session.profile(feeds, runs=2)
    _, times = record_ort_trace(download_minilm(), feeds, 1, tmp_path)
    assert {node.name: node.calls for node in profile.nodes} == {n: len(times[n]) for n in times}
    op_types = {node.name: node.op_type for node in session.source.proto.graph.node}
    assert all(node.sources and set(node.sources) <= set(op_types) for node in profile.nodes)
    gelu = profile.node("/encoder/layer.2/intermediate/intermediate_act_fn/Erf")
    assert gelu.op_type == "BiasGelu"
    assert [op_types[name] for name in gelu.sources] == ["Add", "Div", "Erf", "Add", "Mul", "Mul"]
    total = sum(node.seconds for node in profile.nodes)
    assert sum(profile.by_source().values()) == pytest.approx(total)


def test_the_batches_of_a_kernels_own_parallel_for_are_recorded():
    def double_element(i, x, out):
        out[i] = 2 * x[i]

    @ortlab.op(domain="naps")
    def ExplicitLoop(x: Float["n"]) -> Float["n"]: ...

    @ExplicitLoop.kernel
    def parallel_double(x, out, *, ctx):
        ctx.parallel_for(double_element, len(x), 4, (x, out))

    model = parse_graph("g (float[10] x) => (float[10] y) { y = naps.ExplicitLoop(x) }")
    profile = ortlab.Session(model, make_thread_options(2)).profile(
        {"x": np.ones(10, "f4")}, runs=2
    )
    assert len(profile.batches) == 8
    assert_batches_partition(profile, 10)


def make_parallel_options():
    options = make_thread_options(2)
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    return options


@pytest.mark.parametrize(
    ("body", "size", "options"),
    [
        ("y = Constant<value_ints = [1]>()", 1, None),
        ("y = naps.Nap(x)", 0, None),
        ("a = naps.Nap(x) b = naps.Nap(x) y = Add(a, b)", 3, make_parallel_options()),
        ("s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s)", 3, None),
    ],
    ids=["no node runs", "empty input", "parallel mode", "sequences"],
)
def test_edge_case_models_are_profiled_and_drawn(body, size, options):
    session = ortlab.Session(parse_graph(f"g (int64[n] x) => (int64[m] y) {{ {body} }}"), options)
    profile = session.profile({"x": np.zeros(size, np.int64)}, runs=2)
    executed = [node for node in session.source.proto.graph.node if node.op_type != "Constant"]
    assert {node.name for node in profile.nodes} == {node.name for node in executed}
    assert ortlab.show(profile)._repr_mimebundle_()[0]["image/png"]
    assert json.loads(profile.to_chrome_trace())["traceEvents"]


def test_files_named_in_the_session_options_are_not_overwritten(tmp_path):
    options = make_thread_options(2)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = ortlab.Session(create_sleep_session().source.proto, options)
    (tmp_path / "optimized.onnx").write_text("kept")
    feeds = make_one_slow_item_feeds(microseconds=0)
    session.profile(feeds, runs=1).sweep("/middle/nap", [2])
    ortlab.compare(session, session, feeds)
    ortlab.show(session, feeds).selection = ["/middle/nap"]
    assert (tmp_path / "optimized.onnx").read_bytes() == b"kept"


def test_names_with_special_characters_round_trip():
    model = parse_graph("g (float[2] x) => (float[2] y) { a = Exp(x) y = Cos(a) }")
    names = ['quote " and \\ slash', "two\nlines <b>é</b> \\n"]
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    profile = ortlab.Session(model).profile({"x": np.zeros(2, "f4")}, runs=1)
    assert [span.node for span in profile.spans] == names


def test_tiny_batches_and_a_single_batch_get_their_hints():
    session = create_sleep_session()
    assert (
        "too small"
        in profile_with_batch_count(session, {"x": np.zeros(4000, np.int64)}, 4000).hints[
            "/middle/nap"
        ]
    )
    uniform_feeds = {"x": np.full(8, 3000)}
    assert (
        "one batch, which uses one of 2 threads"
        in profile_with_batch_count(session, uniform_feeds, 1).hints["/middle/nap"]
    )
    assert not profile_with_batch_count(session, uniform_feeds, 8, runs=5).hints


def test_many_runs_use_bounded_storage_and_report_what_was_dropped(monkeypatch):
    monkeypatch.setattr(span_buffer, "MAX_SPANS", 50)
    monkeypatch.setattr(span_buffer, "MAX_SAMPLES", 16)
    monkeypatch.setattr(recording, "_SPANS_PER_SESSION", 200)
    result = recording.record_runs(
        create_sleep_session(), {"x": np.zeros(4, np.int64)}, 100, batches=2
    )
    assert (result.buffer.run_count, len(result.buffer.samples)) == (100, 13)
    assert (len(result.buffer.calls), len(result.buffer.batches)) == (30, 20)
    assert result.describe_dropped() == [
        "Only the first 10 of 100 runs are in the timeline and the batches: "
        "450 spans were dropped.",
        "Medians are over 13 runs: one in every 8.",
    ]


def test_batches_that_overflow_the_recorder_are_counted(monkeypatch):
    monkeypatch.setattr(recording, "MAX_SPANS", 10)
    profile = profile_with_batch_count(
        create_sleep_session(), {"x": np.zeros(25, np.int64)}, 25, runs=2
    )
    assert profile.dropped == ["30 batches were dropped: a run can record 10."]
    assert profile.node("/middle/nap").batches is None


def test_no_file_is_left_even_when_a_run_fails(tmp_path, monkeypatch):
    session = create_sleep_session()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    session.profile(make_one_slow_item_feeds(microseconds=0), runs=1)
    with pytest.raises(OrtlabError, match=r"x.*int64"):
        session.profile({"x": np.zeros(3, "f4")})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("runs", [0, -1, 2.5, "3"])
def test_invalid_run_counts_are_rejected(runs):
    with pytest.raises(OrtlabError, match="runs must be a whole number"):
        create_sleep_session().profile(make_one_slow_item_feeds(), runs=runs)


def test_the_repr_has_no_measurement(skewed_profile):
    expected = "Profile of 5 runs of a model with 3 nodes; batches of Nap (1 node, kernel sleep)"
    assert repr(skewed_profile) == expected


def test_a_diff_pairs_nodes_and_lists_added_and_removed_ones(skewed_profile):
    model = parse_graph("""g (int64[n] x) => (int64[n] y) {
        ["/middle/nap"] ids = naps.Nap(x)
        ["new"] y = Sign(ids)
    }""")
    after = ortlab.Session(model).profile(make_one_slow_item_feeds(microseconds=0), runs=3)
    changes = {change.name: change for change in after.diff(skewed_profile)}
    sleep_change = changes["/middle/nap"]
    assert next(iter(changes)) == "/middle/nap"
    assert (sleep_change.before, sleep_change.after) == (
        skewed_profile.nodes[0].seconds,
        after.node(sleep_change.name).seconds,
    )
    assert sleep_change.change == sleep_change.after - sleep_change.before
    assert changes["new"].before is changes["/front/Abs"].after is None
    assert len(changes) == 4


def test_a_sweep_runs_the_node_at_each_batch_count():
    profile = create_sleep_session().profile({"x": np.full(6, -1000)}, runs=1)
    points = profile.sweep("/middle/nap")
    assert [point.batches for point in points] == [1, 2, 4, 6]
    assert points[0].seconds >= 0.006  # One batch sleeps for all outputs of Abs.
    assert [point.batches for point in profile.sweep("/middle/nap", [3, 99])] == [3, 6]
    with pytest.raises(OrtlabError, match="only ortlab ops do"):
        profile.sweep("/front/Abs")
    with pytest.raises(OrtlabError, match="whole numbers of 1 or more"):
        profile.sweep("/middle/nap", [0])


def test_a_node_in_a_subgraph_can_be_swept():
    feeds = {"x": np.full(2, 1000), "trips": np.array(3)}
    (point,) = ortlab.Session(parse_graph(LOOP_GRAPH)).profile(feeds, runs=1).sweep("nap", [1])
    assert point.seconds >= 0.006


def test_the_chrome_trace_has_every_span_and_they_nest_on_each_track(skewed_profile, tmp_path):
    skewed_profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    titles = {
        event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"
    }
    slices = [event for event in events if event["ph"] == "X"]
    counts = Counter(titles[event["pid"]] for event in slices)
    assert counts == {"Runs": 5, "Nodes": 15, "Batches": len(skewed_profile.batches)}
    slowest = max(
        (event for event in slices if titles[event["pid"]] == "Batches"),
        key=lambda event: event["dur"],
    )
    assert slowest["args"]["begin"] <= 37 < slowest["args"]["end"]
    ends = {}
    for event in sorted(slices, key=lambda event: event["ts"]):
        assert event["ts"] >= ends.get(event["tid"], 0) - 1e-6
        ends[event["tid"]] = event["ts"] + event["dur"]
    with pytest.raises(OrtlabError, match="Cannot write"):
        skewed_profile.save(tmp_path / "absent" / "trace.json")
