"""Elementary functions as LLVM IR, for any float width and lane count.

A lane's result is independent of the other lanes and of the lane count, and therefore of how a
loop is split into vectors and batches.
"""

import functools
import inspect
from collections.abc import Callable

from llvmlite import ir

from ortlab.compiler.targets.cpu.vector_math import exponential, logarithm, trigonometry
from ortlab.compiler.targets.cpu.vector_math.vector_builder import VectorType, VectorValue

__all__ = ["FUNCTIONS", "VectorType", "generate_definition", "get_arity", "get_symbol"]

# Keyed by libm name.
FUNCTIONS: dict[str, Callable[..., VectorValue]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log1p": logarithm.log1p,
    "pow": logarithm.pow_,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
}


def get_arity(name: str) -> int:
    return len(inspect.signature(FUNCTIONS[name]).parameters)


def get_symbol(name: str, vector_type: VectorType) -> str:
    return f"ortlab.{name}.{vector_type.suffix}"


@functools.cache
def generate_definition(name: str, vector_type: VectorType) -> str:
    """Return a module that defines `get_symbol(name, vector_type)`."""
    module, float_type = ir.Module(), vector_type.float_type
    function_type = ir.FunctionType(float_type, [float_type] * get_arity(name))
    function = ir.Function(module, function_type, get_symbol(name, vector_type))
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = [VectorValue(builder, vector_type, value) for value in function.args]
    builder.ret(FUNCTIONS[name](*arguments).value)
    return str(module)
