"""`ortlab.subroutine`, and `reshape` of a contiguous array."""

import numpy as np
import pytest

import ortlab
from ortlab import Float32, Int64


@ortlab.subroutine
def take_prefix(x, count):
    prefix = np.empty(count, x.dtype)
    for i in range(count):
        prefix[i] = x[i]
    return prefix, count


@ortlab.subroutine
def get_tail(x):
    return x[1:]


@ortlab.subroutine
def apply_function(function, value):
    return function(value)


def define_op():
    @ortlab.op
    def SubroutineCaller(x: Float32["n"], *, count: int = 2) -> Float32[()]: ...

    return SubroutineCaller


def test_kernels_share_a_subroutine_and_report_its_lines():
    op, x = define_op(), np.float32([1, 2, 4])

    @op.kernel
    def last(x, *, count):
        prefix, size = take_prefix(x, count)
        return prefix[size - 1]

    assert op(x) == 2

    @op.kernel
    def first(x, *, count):
        return take_prefix(x, count)[0][0]

    assert op(x) == 1
    symbols = [
        {w for w in k.llvm_ir.replace("(", " ").split() if "routine_python" in w}
        for k in (first, last)
    ]
    assert symbols[0] == symbols[1] and len(symbols[0]) == 1
    with pytest.raises(ortlab.KernelError, match=r"prefix\[i\] = x\[i\]"):
        op(x, count=4)


def test_a_view_of_an_argument_cannot_be_returned():
    op = define_op()
    op.kernel(lambda x: get_tail(x)[0])
    with pytest.raises(ortlab.KernelError, match="view of an argument"):
        op(np.float32([1, 2]))


def test_a_function_cannot_be_an_argument():
    def call_with_function(x):
        return apply_function(get_tail, x)[0]

    with pytest.raises(ortlab.CompileError, match="only numbers, arrays"):
        define_op().kernel(call_with_function)


def test_reshape_follows_numpy():
    @ortlab.op
    def ReshapeProbe(x: Float32["n"], *, rows: int = 1, columns: int = 1) -> Int64[4]: ...

    @ReshapeProbe.kernel
    def probe(x, out, *, rows, columns):
        matrix = x.reshape(rows, columns)
        out[0], out[1] = matrix.shape
        out[2], out[3] = matrix.size, matrix[-1, 0] if matrix.size else -1

    for size in 0, 12:
        x = np.arange(size, dtype=np.float32)
        for rows, columns in (3, 4), (-1, 6), (4, -1), (5, -1), (-1, -1), (0, 7), (2**62 + 3, 4):
            try:
                matrix = x.reshape(rows, columns)
            except ValueError:
                with pytest.raises(ortlab.KernelError, match="ValueError"):
                    ReshapeProbe(x, rows=rows, columns=columns)
                continue
            expected = [*matrix.shape, size, matrix[-1, 0] if size else -1]
            assert ReshapeProbe(x, rows=rows, columns=columns).tolist() == expected
