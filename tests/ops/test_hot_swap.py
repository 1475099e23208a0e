"""Hot-swapping: sessions run the latest definition."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnxruntime
import pytest

import ortlab
from ortlab import CompileError, Float, OrtlabError
from tests.ops.support import (
    SESSION_FACTORIES,
    create_inference_session,
    make_model,
    make_options,
    make_single_node_model,
)

X = np.ones(4, np.float32)
SCALE = 2.0


def get_first_output(session):
    return session.run(None, {"x": X})[0].tolist()[0]


def define_adder(op, amount, **settings):
    @op(**settings)
    def Plus(x: Float[...]) -> Float[...]:
        return x + amount

    return Plus


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
def test_live_sessions_follow_every_redefinition(op, create_session):
    add = define_adder(op, 1)
    session = create_session(make_single_node_model(add, X))
    loaded = getattr(session, "_session", None)
    assert get_first_output(session) == 2

    @add.kernel
    def fast(x):
        return x + 2

    assert get_first_output(session) == 3
    add.native("KERNEL { *out = x + 3; }")
    assert get_first_output(session) == 4
    with add.use("fast"):
        assert get_first_output(session) == 3
    assert get_first_output(session) == 4
    redefined = define_adder(op, 10)
    assert get_first_output(session) == 11
    assert add(X)[0] == 11
    assert list(redefined.kernels) == ["numpy", "fast", "c"]
    redefined.use("c")
    assert get_first_output(session) == 4
    assert getattr(session, "_session", None) is loaded


def test_new_signature_reloads_session_but_not_inference_session(op):
    add = define_adder(op, 1)
    add.native("KERNEL { *out = x + 3; }")
    model = make_single_node_model(add, X)
    session, inference_session = (
        ortlab.Session(model, make_options(intra_op_num_threads=1)),
        create_inference_session(model),
    )

    @op()
    def Plus(x: Float[...], *, amount: float = 7) -> Float[...]:
        return x + amount

    assert (get_first_output(session), get_first_output(inference_session)) == (8, 4)
    assert list(Plus.kernels) == ["numpy"]
    define_adder(op, 20)
    assert (get_first_output(session), get_first_output(inference_session)) == (21, 21)


def test_session_recovers_from_mismatched_signature(op):
    session = ortlab.Session(make_single_node_model(define_adder(op, 1), X))

    @op()
    def Plus(x: Float[...], y: Float[...]) -> Float[...]:
        return x + y

    with pytest.raises(OrtlabError, match="node 'it': input `y` is missing"):
        get_first_output(session)
    define_adder(op, 2)
    assert get_first_output(session) == 3


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
def test_changed_defaults_reach_live_sessions(op, create_session):
    def define_op(default):
        @op()
        def Plus(x: Float[...], *, amount: float = default) -> Float[...]:
            return x + amount

        return Plus

    add = define_op(1)
    add.native("KERNEL { *out = x + amount; }")
    session = create_session(make_single_node_model(add, X))
    assert get_first_output(session) == 2
    define_op(5).use("c")
    assert get_first_output(session) == 6


def test_changed_default_invalidates_folded_shape(op):
    from onnx.helper import make_node

    def define_op(default):
        @op()
        def Tile(x: Float["n"], *, times: int = default) -> Float["n * times"]:
            return np.tile(x, times)

        return Tile

    session = ortlab.Session(
        make_model([define_op(2).node("x", "t"), make_node("Shape", ["t"], ["y"])], {"x": X}, ["y"])
    )
    assert get_first_output(session) == 8
    define_op(3)
    assert get_first_output(session) == 12


def test_failed_definition_changes_nothing(op):
    add = define_adder(op, 1)

    @add.kernel
    def fast(x):
        return x + 2

    session = ortlab.Session(make_single_node_model(add, X))
    with pytest.raises(CompileError) as caught:

        @add.kernel
        def fast(x):
            y = x + 1
            return y + undefined

    assert "return y + undefined" in str(caught.value)
    assert "'undefined' is not defined" in str(caught.value)
    with pytest.raises(CompileError) as caught:
        add.native("KERNEL {\n  T y = x;\n  *out = y + z;\n}", name="fast")
    assert "Line 3\n    *out = y + z;\n               ^" in str(caught.value)
    with pytest.raises(OrtlabError):

        @op()
        def Plus(x: Float["n"]) -> Float["m"]: ...

    assert get_first_output(session) == 3
    assert add.kernels["fast"].language == "python"


def test_stateful_kernel_is_rolled_back_if_first_build_fails(op):
    add = define_adder(op, 1)

    @add.kernel(setup=lambda: 1.0)
    def broken(x, *, state):
        return x + state[0]

    with pytest.raises(CompileError, match=r"state\[0\]"):
        add(X)
    assert add(X)[0] == 2
    assert list(add.kernels) == ["numpy"]


def test_kernels_never_run_on_stale_values(op, monkeypatch):
    add, lookup_table, offset = define_adder(op, 1), np.zeros(1, np.float32), 0.0
    config = types.ModuleType("config")
    config.shift = 0.0

    def scale_input(x):
        return x * SCALE

    @add.kernel
    def fast(x):
        return scale_input(x) + lookup_table[0] + offset + config.shift

    session = ortlab.Session(make_single_node_model(add, X))
    assert get_first_output(session) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert get_first_output(session) == 3
    lookup_table[0] = 10
    assert get_first_output(session) == 13
    lookup_table = np.full(1, 20, np.float32)
    assert add(X)[0] == 23
    offset, config.shift = 100.0, 1000.0
    assert get_first_output(session) == 1123

    def scale_input(x):
        return -x

    assert get_first_output(session) == 1119
    offset = "text"
    with pytest.raises(CompileError):
        get_first_output(session)
    offset = 0.0
    assert get_first_output(session) == 1019


def test_in_flight_call_finishes_on_previous_kernel(op):
    entered, swapped = threading.Event(), threading.Event()

    @op()
    def Plus(x: Float[...]) -> Float[...]:
        entered.set()
        swapped.wait(60)
        return x + 1

    session = ortlab.Session(make_single_node_model(Plus, X))
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(get_first_output, session)
        entered.wait(60)
        define_adder(op, 2)
        assert get_first_output(session) == 3
        swapped.set()
        assert pending.result() == 2


@pytest.mark.parametrize("create_session", SESSION_FACTORIES)
def test_concurrent_runs_during_swaps_never_mix_kernels(op, create_session):
    add = define_adder(op, 1)
    add.native("KERNEL { *out = x + 2; }")

    @add.kernel
    def fast(x):
        return x + 3

    session, swap_count = create_session(make_single_node_model(add, ("f4", ["n"]))), 0

    def collect_differences(seed):
        x, differences, run_count = np.full(20_000 + seed, seed, np.float32), set(), 0
        # On a loaded machine, 300 runs can end before the main thread is scheduled.
        while run_count < 300 or swap_count < 60:
            (difference,) = np.unique(session.run(None, {"x": x})[0] - x)
            differences.add(difference)
            run_count += 1
        return differences

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(collect_differences, seed) for seed in range(4)]
        while wait(futures, timeout=0.0005).not_done:
            swap_count += 1
            add.use(("numpy", "c", "fast")[swap_count % 3])
        differences = set().union(*(future.result() for future in futures))
        assert len(differences) > 1 and differences <= {1, 2, 3}


def test_options_can_be_registered_twice_and_shared(op):
    model, shared_options = make_single_node_model(define_adder(op, 1), X), make_options()
    assert ortlab.register(ortlab.register(shared_options)) is shared_options
    assert (
        get_first_output(onnxruntime.InferenceSession(model.SerializeToString(), shared_options))
        == 2
    )
    assert [get_first_output(ortlab.Session(model, shared_options)) for _ in range(2)] == [2, 2]
    assert shared_options.log_severity_level == -1
    define_adder(op, 1, name="Another")
    with pytest.raises(OrtlabError, match="register a new SessionOptions"):
        ortlab.register(shared_options)


def test_session_uses_ops_defined_later(op, domain):
    from onnx import helper

    body = [helper.make_node("Neg", ["a"], ["b"])]
    fallback = helper.make_function(
        domain, "Plus", ["a"], ["b"], body, [helper.make_opsetid("", 23)]
    )
    node = helper.make_node("Plus", ["x"], ["y"], domain=domain)
    session = ortlab.Session(make_model([node], {"x": X}, ["y"], functions=[fallback]))
    assert get_first_output(session) == -1
    define_adder(op, 1)
    assert get_first_output(session) == 2
