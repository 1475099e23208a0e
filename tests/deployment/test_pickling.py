"""Pickling ops and sessions to other processes."""

import copy
import ctypes
import importlib.metadata
import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from ortlab import Float, Float32
from tests.deployment.support import parse_model, random_floats, run_python
from tests.support import require_module

op = ortlab.op(domain="pickled")
MODEL = "g (float[N] x) => (y) { y = pickled.Scale(x) }"


def define_scale(factor):
    @op
    def Scale(x: Float[...], *, more: float = 0.0) -> Float[...]:
        """Scales."""
        return x * factor + more

    return Scale


def test_all_op_state_round_trips(tmp_path):
    table = np.float32([10, 20])

    @op
    def Parts(x: Float32["n"], *, count: int) -> Float32["?k"]:
        return Parts(x, count=1).repeat(count) if count > 1 else x[:1]

    Parts.shape(lambda x, *, count: (count,))

    def add_offset(value):
        return value + table[1]

    @Parts.kernel(setup=lambda count: count * 100, exact=True)
    def compiled(x, out, *, state):
        for i in range(len(out)):
            out[i] = add_offset(x[0]) + state

    Parts.native("KERNEL { for (int i = 0; i < count; i++) out[i] = FILL; }", flags="-DFILL=7")
    Parts.use("compiled")
    (tmp_path / "op").write_bytes(pickle.dumps(Parts))
    script = """
import pickle
op = pickle.load(open("op", "rb"))
print(repr(op), op([1.0], count=2))
for name in ("c", "numpy"):
    op.use(name)
    print(op([1.0], count=2))
"""
    assert run_python(script, cwd=tmp_path) == f"{Parts!r} [221. 221.]\n[7. 7.]\n[1. 1.]\n"


def test_compiled_references_and_fused_models_round_trip(tmp_path):
    Scale = define_scale(2)
    Scale.compile()
    unfused = parse_model(
        "g (float[N] x) => (float[N] y) { a = Sin(x) b = Mul(a, a) y = Add(x, b) }"
    )
    (tmp_path / "both").write_bytes(pickle.dumps((Scale, ortlab.Session(ortlab.fuse(unfused)))))
    script = """
import pickle, numpy as np
op, session = pickle.load(open("both", "rb"))
print(op.definition.current.name, op(4.0), session.run(None, {"x": np.float32([0])})[0])
print("ortlab.fused" in repr(session))
"""
    assert run_python(script, cwd=tmp_path) == "compiled 8.0 [0.]\nTrue\n"


def test_an_old_pickle_does_not_undo_a_new_definition():
    old = pickle.dumps(define_scale(2))
    Scale = define_scale(3)
    assert pickle.loads(old)(1.0) == copy.deepcopy(Scale)(1.0) == 3
    assert pickle.loads(old).__doc__ == "Scales."
    assert pickle.dumps(Scale) == pickle.dumps(Scale)


def test_a_forked_worker_does_not_undo_a_new_definition():
    script = """
import multiprocessing, pickle, ortlab, ortlab.api.pickling
def define_scale(factor):
    @ortlab.op
    def Scale(x: ortlab.Float[...]) -> ortlab.Float[...]:
        return x * factor
    return Scale
def get_inherited_op():
    return Scale
Scale = define_scale(2)
with multiprocessing.get_context("fork").Pool(1) as pool:
    define_scale(3)
    inherited = pool.apply(get_inherited_op)
    print(inherited(1.0), pool.apply(Scale, [1.0]), pool.apply(define_scale, [4])(1.0))
"""
    assert run_python(script) == "3.0 3.0 4.0\n"


def test_mutually_recursive_ops_can_be_forwarded(tmp_path):
    @op
    def Ping(x: Float[...], *, depth: int = 1) -> Float[...]:
        return Pong(x, depth=depth - 1) + 1 if depth else x

    @op
    def Pong(x: Float[...], *, depth: int = 1) -> Float[...]:
        return Ping(x, depth=depth) * 2

    (tmp_path / "op").write_bytes(pickle.dumps((Ping, Pong)))
    load_script = 'import pickle; ops = pickle.load(open("op", "rb")); '
    run_python(load_script + 'pickle.dump(ops[1:], open("op", "wb"))', cwd=tmp_path)
    assert run_python(load_script + "print(ops[0](1.0))", cwd=tmp_path) == "6.0\n"


@pytest.mark.parametrize(
    ("value", "message"), [(threading.Lock(), "lock"), (ctypes.pointer(ctypes.c_int()), "pointers")]
)
def test_error_names_unpicklable_value(value, message):
    @op
    def Unpicklable(x: Float[...]) -> Float[...]:
        return x if value else -x

    with pytest.raises(ortlab.OrtlabError, match=f"pickled::Unpicklable uses a value .*{message}"):
        pickle.dumps(Unpicklable)


def test_session_pickle_has_weights_and_options(tmp_path):
    define_scale(2)
    model = parse_model("g (float[N] x) => (y) { a = pickled.Scale(x) y = Add(a, w) }", "pickled")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2000, np.float32), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (tmp_path / "session").write_bytes(
        pickle.dumps(ortlab.Session(tmp_path / "model.onnx", options))
    )
    script = """
import pickle, sys, numpy as np
session = pickle.load(open(sys.argv[1], "rb"))
print(session.run(None, {"x": np.float32([3])})[0][-1])
print(session.load_session().inference.get_session_options().intra_op_num_threads)
"""
    assert run_python(script, tmp_path / "session") == "7.0\n1\n"


@pytest.mark.parametrize("is_session", [False, True])
def test_pickle_of_another_version_is_rejected(is_session):
    Scale = define_scale(2)
    content = pickle.dumps(ortlab.Session(parse_model(MODEL, "pickled")) if is_session else Scale)
    version = importlib.metadata.version("ortlab")
    other_version = "9" + version[1:]
    # The other version may have classes that this one lacks.
    content = content.replace(version.encode(), other_version.encode())
    content = content.replace(b"SerializedOp", b"SerializedOq")
    with pytest.raises(
        ortlab.OrtlabError, match=f"by ortlab {other_version}, but this is ortlab {version}"
    ):
        pickle.loads(content)


@pytest.mark.parametrize("module", ["op", "session"])
def test_pickle_of_first_release_is_rejected(module):
    # A pickle of 0.1.0 begins with this global, and then names classes that no longer exist.
    content = f"cortlab.api.{module}\n_unpickled\ncortlab.api.pickling\nParcel\n.".encode()
    with pytest.raises(ortlab.OrtlabError, match=r"written by ortlab 0\.1\.0"):
        pickle.loads(content)


def test_on_a_dask_cluster():
    distributed = require_module("distributed")
    import dask.array

    Scale, x = define_scale(2), random_floats(1000)
    session = ortlab.Session(parse_model(MODEL, "pickled"))
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = list(client.scheduler_info()["workers"])

        def run_on_all_workers(function, *arguments):
            return client.gather(
                [client.submit(function, *arguments, workers=[w], pure=False) for w in workers]
            )

        assert run_on_all_workers(Scale, 1.0) == [2, 2]
        old = pickle.dumps(Scale)
        Scale.kernel(lambda x: x * 5)
        np.testing.assert_equal(run_on_all_workers(session.run, None, {"x": x}), [[x * 5]] * 2)
        assert run_on_all_workers(lambda: pickle.loads(old)(1.0)) == [5, 5]
        blocks = dask.array.from_array(x, chunks=100).map_blocks(Scale, dtype=x.dtype)
        np.testing.assert_equal(blocks.compute(), x * 5)
        returned = client.submit(lambda op: op, Scale)
        distributed.wait(returned)
        define_scale(7)
        assert returned.result()(1.0) == 7
        assert run_on_all_workers(Scale, 1.0) == [7, 7]
        assert client.submit(Scale, 2.0).result() == 14
        first = client.submit(Scale, 3.0)
        assert first.result() == 21
        define_scale(8)
        assert client.submit(Scale, 3.0).result() == 24
        with pytest.raises(ortlab.SignatureError, match="did you mean `more`"):
            client.submit(Scale, x, mor=1).result()
