"""The scheduler's loop nest, and the source that the printer generates from it."""

import math

import numpy as np

from ortlab.compiler.ir import loop_nest as ir
from ortlab.compiler.ir.expression import apply_op, make_reduction, make_variable
from ortlab.compiler.ir.loop_printer import LoopPrinter, format_function
from ortlab.compiler.ir.op_printer import OpPrinter
from ortlab.compiler.schedule.scheduler import schedule_kernel

PARAMETERS = ["x", "out", "m", "n"]
SHAPE = make_variable("m", "int"), make_variable("n", "int")


def schedule_softmax():
    exponentials = apply_op("exp", make_variable("x", "float64", SHAPE))
    softmax = exponentials / make_reduction("add", exponentials, [-1])
    return schedule_kernel({"out": (softmax, SHAPE)}, {}, PARAMETERS)


def list_axes(statements):
    axes = []
    for statement in statements:
        if isinstance(statement, ir.Loop):
            axes.append((statement.axis.kind, statement.axis.size.value.payload))
        if isinstance(statement, ir.Loop | ir.Reduce):
            axes += list_axes(statement.body)
    return axes


def test_shared_exp_and_broadcast_reduction_are_materialized():
    statements = schedule_softmax()
    allocations = [statement for statement in statements if isinstance(statement, ir.Allocate)]
    assert [allocation.value.op for allocation in allocations] == ["exp", "reduce"]
    pointwise = [("parallel", "m"), ("parallel", "n")]
    assert list_axes(statements) == [*pointwise, ("parallel", "m"), ("reduction", "n"), *pointwise]


def test_printed_loop_nest_matches_numpy():
    lines = LoopPrinter(PARAMETERS, OpPrinter()).format_statements(schedule_softmax())
    namespace = {"np": np, "math": math}
    exec(format_function("softmax", PARAMETERS, lines), namespace)
    x, out = np.random.default_rng(0).standard_normal((3, 5)), np.empty((3, 5))
    namespace["softmax"](x, out, 3, 5)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(-1, keepdims=True))
