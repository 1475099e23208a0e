"""Two models that compute `-3 * abs(x)`: with built-in ops, and with an op that can be edited."""

import numpy as np

import ortlab
from ortlab import Float
from tests.profiling.sleep_op import parse_graph

BUILTIN_MODEL = parse_graph("""builtin (float[3] x) => (float[3] y) <float[1] w = {3}> {
    ["size"] a = Abs(x)
    ["scale"] b = Mul(a, w)
    ["flip"] y = Neg(b)
}""")
CUSTOM_MODEL = parse_graph("""custom (float[3] x) => (float[3] y) {
    ["size"] a = Abs(x)
    ["scale"] b = naps.Triple(a)
    ["flip"] y = Neg(b)
}""")


def make_feeds():
    return {"x": np.array([-1, 3, 5], "f4")}


def define_triple_op(should_fail=False):
    @ortlab.op(domain="naps")
    def Triple(x: Float[...]) -> Float[...]:
        if should_fail:
            raise ValueError("planted failure")
        return 3 * x

    return Triple


def set_factor(op, factor):
    op.native(f"KERNEL {{ *out = {factor} * x; }}", name="edited")
