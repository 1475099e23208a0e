"""Build decisions are logged under `ortlab`."""

import logging

import numpy as np
import pytest

import ortlab
from ortlab import Float
from tests.ops.support import make_single_node_model

X = np.ones(2, np.float32)


@pytest.fixture
def drain_log(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("ORTLAB_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.DEBUG, "ortlab")

    def drain_records():
        assert all(record.levelno <= logging.INFO for record in caplog.records)
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    return drain_records


def test_cache_hits_misses_and_compiler_runs_are_logged(op, drain_log, tmp_path):
    @op
    def Twice(x: Float[...]) -> Float[...]: ...

    def build_kernel():
        Twice.native("KERNEL { *out = 2 * x; }")
        return drain_log()

    log = build_kernel()
    assert "building <c kernel c> for x: Float32" in log
    assert "cache miss (no entry)" in log and "running " in log and "cache hit" not in log
    log = build_kernel()
    assert "cache hit" in log and "cache miss" not in log and "running " not in log
    (entry,) = tmp_path.glob("*.ortlab-build")
    entry.unlink()  # Writing to the loaded library would change its mapped pages.
    entry.write_bytes(b"truncated")
    assert "cache miss (corrupt entry)" in build_kernel()


def test_rebuild_and_reload_reasons_are_logged(op, drain_log):
    @op
    def Scale(x: Float[...]) -> Float[...]: ...

    factor = 2.0
    Scale.native("KERNEL { *out = x * *(double *)state[0].data; }", setup=lambda: factor)
    session = ortlab.Session(make_single_node_model(Scale, X))
    session.run(None, {"x": X})
    assert "loading the model: first use" in drain_log()
    session.run(None, {"x": X})
    assert drain_log() == ""

    factor = 3.0
    assert session.run(None, {"x": X})[0].tolist() == [3, 3]
    assert f"rebuilding <c kernel c> of {Scale.definition}: a captured value changed" in drain_log()

    @op
    def Scale(x: Float[...], *, offset: float = 1.0) -> Float[...]:
        return x + offset

    session.run(None, {"x": X})
    assert "loading the model: an op's signature or device changed" in drain_log()
