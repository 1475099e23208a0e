"""`Op.check` finds bugs that need several blocks or several copies of an output."""

import numpy as np
import pytest

import ortlab
from ortlab import CheckError, Float32, Int64

op = ortlab.op(domain="block_checks")
ADD_ROW_INDEX = """KERNEL {{
  for (int64_t i = 0; i < {rows}; i++)
    for (int64_t j = 0; j < x_shape[1]; j++)
      out[i * out_strides[0] + j] = x[i * {stride} + j] + {offset} + i;
}}"""
CORRECT = {"rows": "x_shape[0]", "stride": "x_strides[0]", "offset": "m_start"}


@pytest.fixture
def row_index_op(request):
    @ortlab.op(domain="block_checks", name=f"AddRowIndex{request.node.callspec.id}")
    def AddRowIndex(x: Float32["m", "n"]) -> Float32["m", "n"]:
        return x + np.arange(len(x))[:, None]

    return AddRowIndex


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        pytest.param({}, None, id="Correct"),
        pytest.param({"offset": "0"}, "with blocks of m=300, n=280", id="Offset"),
        pytest.param({"stride": "x_shape[1]"}, "with blocks of m=300, n=280", id="Stride"),
        pytest.param({"rows": "(m < 300 ? m : 300)"}, "overrun", id="RaggedEnd"),
        pytest.param({"offset": "m_start / 300 * 300"}, "with blocks of m=290", id="Candidate"),
    ],
)
def test_check_finds_tile_bugs(row_index_op, bug, message):
    row_index_op.native(ADD_ROW_INDEX.format(**CORRECT | bug), tile={"m": (300, 290), "n": 280})
    if message is None:
        row_index_op.check()
        return
    with pytest.raises(CheckError, match=message):
        row_index_op.check()


def test_check_finds_assignment_in_place_of_accumulation():
    @op
    def Total(x: Float32["n"]) -> Float32[1]:
        return x.sum(keepdims=True)

    @Total.kernel(tile={"n": 1000}, reduce="sum")
    def assign(x, out):
        out[0] = x.sum()

    with pytest.raises(CheckError, match="with blocks of n=1000"):
        Total.check()


def test_check_finds_wrong_reduction():
    @op
    def Largest(x: Float32["n"]) -> Float32[()]:
        return np.where(x > 0, x, 0).max(initial=0)

    Largest.native("KERNEL { if (x > *out) *out = x; }", over="n", reduce="sum")
    with pytest.raises(CheckError, match="but numpy gives"):
        Largest.check()


def test_check_spans_blocks_with_constrained_inputs():
    @op
    def Gather(table: Float32["k"], indices: Int64["n"]) -> Float32["n"]:
        return table[indices] + np.arange(len(indices))

    source = "KERNEL { for (int i = 0; i < out_shape[0]; i++) out[i] = table[indices[i]] + i; }"
    Gather.native(source, tile={"n": 500})
    with pytest.raises(CheckError, match="with blocks of n=500"):
        Gather.check(np.float32([1, 2, 3]), [0, 2])


def test_check_reports_tile_that_exceeds_every_case(capsys):
    @op
    def Identity(x: Float32["n"]) -> Float32["n"]:
        return x

    Identity.native("KERNEL { for (int i = 0; i < n; i++) out[i] = x[i]; }", tile={"n": 2**30})
    Identity.check()
    assert "could not exceed one block in `n`" in capsys.readouterr().out
