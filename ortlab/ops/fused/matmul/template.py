"""Generates the op of a product with packed weights."""

from dataclasses import dataclass

from onnx import FunctionProto

from ortlab import Float32
from ortlab.compiler.frontend.onnx.chain import Chain, Operand
from ortlab.compiler.frontend.onnx.template import GeneratedOp, Precision, Template
from ortlab.schema.tensors import TensorType

OPERAND_ROLE = "operand"

_SOURCE = """\
import ortlab
from ortlab.ops.fused.matmul.kernel import {imports}


def setup(weight):
    return ortlab.pack_matrix({weight}, "{precision}")


{epilogue}def multiply_block(index, blocks, m, x, weight, out{parameters}):
    top, bottom, left, right = get_block(index, blocks, m, weight.shape[1])
    block = {block}
    np.matmul({rows}, weight[:, left:right], out=block)
{loop}{store}

def fused({inputs}, out, *, state, ctx, {sizes}):
    m = {row_count}
    blocks = plan_blocks(m, n, k)
    arguments = blocks, m, {x}, state, {out}{arguments}
    ctx.parallel_for(multiply_block, blocks[0] * blocks[1], args=arguments)
"""
_LOOP = """\
    for i in range(top, bottom):
        row = block[i - top]
{rows}        for j in range(len(row)):
            row[j] = {value}
"""


@dataclass(frozen=True)
class MatMulTemplate(Template):
    """`epilogue(alpha * (x @ weight) + beta * bias)`, where `x` has `rank` axes."""

    kind = "matmul"

    rank: int
    epilogue: Chain
    # Whether the last two axes of each tensor are swapped.
    transposes_x: bool = False
    transposes_weight: bool = False
    transposes_out: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    bias: Operand | None = None

    def is_profitable(self, precision: Precision) -> bool:
        return precision == "bfloat16" or self.epilogue.source != self.epilogue.result

    def generate_op(self, function: FunctionProto, precision: Precision) -> GeneratedOp:
        if not 1 + (self.transposes_x or self.transposes_out) <= self.rank <= 32:
            raise ValueError(f"invalid rank {self.rank}")
        leading = [f"m{axis}" for axis in range(self.rank - 1)]
        operands = {"bias": self.bias} if self.bias else {}
        operands |= self.epilogue.get_operands(OPERAND_ROLE)
        x_type, x_view = _describe_rows("x", leading, "k", self.transposes_x)
        out_type, out_view = _describe_rows("out", leading, "n", self.transposes_out)
        inputs = {
            "x": x_type,
            "weight": Float32[("n", "k") if self.transposes_weight else ("k", "n")],
        }
        inputs |= {name: operand.get_type([*leading, "n"]) for name, operand in operands.items()}
        views = [_format_matrix(name, operand, leading) for name, operand in operands.items()]
        needs_sizes = any("//" in _format_row(operand, leading) for operand in operands.values())
        epilogue = self.epilogue.generate_function("epilogue", OPERAND_ROLE, function) + "\n\n"
        source = _SOURCE.format(
            weight="weight.T" if self.transposes_weight else "weight",
            precision=precision,
            epilogue=epilogue if self.epilogue.source != self.epilogue.result else "",
            parameters="".join(f", {name}" for name in [*operands, *leading * needs_sizes]),
            loop=self._format_loop(operands, leading),
            inputs=", ".join(sorted(inputs, key=list(function.input).index)),
            sizes=", ".join([*leading, "k", "n"]),
            row_count=" * ".join(leading) or 1,
            x=x_view,
            out=out_view,
            imports="get_block, plan_blocks"
            + ", load_transposed" * self.transposes_x
            + ", store_transposed" * self.transposes_out,
            rows="load_transposed(x, top, bottom)" if self.transposes_x else "x[top:bottom]",
            block="np.empty((bottom - top, right - left), np.float32)"
            if self.transposes_out
            else "out[top:bottom, left:right]",
            store="    store_transposed(block, out, top, left)\n" * self.transposes_out,
            arguments="".join(f", {item}" for item in [*views, *leading * needs_sizes]),
        )
        return GeneratedOp(inputs, {"out": out_type}, source)

    def _format_loop(self, operands: dict[str, Operand], leading: list[str]) -> str:
        rows, elements = "", {}
        for name, operand in operands.items():
            columns = "left:right" if _has_columns(operand) else "0"
            rows += f"        {name}_row = {name}[{_format_row(operand, leading)}, {columns}]\n"
            elements[name] = f"{name}_row" + "[j]" * _has_columns(operand)
        value = "row[j]" if self.alpha == 1 else f"{self.alpha!r} * row[j]"
        if self.bias:
            value += " + " + f"{self.beta!r} * " * (self.beta != 1) + elements.pop("bias")
        if self.epilogue.source != self.epilogue.result:
            value = f"epilogue({', '.join([value, *elements.values()])})"
        return "" if value == "row[j]" else _LOOP.format(rows=rows, value=value)


def _describe_rows(
    name: str, leading: list[str], width: str, is_transposed: bool
) -> tuple[TensorType, str]:
    """Return the tensor's type, and the source of the view that the tasks get."""
    if not is_transposed:
        return Float32[(*leading, width)], f"{name}.reshape(m, {width})"
    *batch, rows = leading
    view = f"{name}.reshape({' * '.join(batch) or 1}, {width}, {rows})"
    return Float32[(*batch, width, rows)], view


def _has_columns(operand: Operand) -> bool:
    return any(operand.full_axes[-1:])


def _get_row_dims(operand: Operand, leading: list[str]) -> list[str]:
    pairs = zip(leading[::-1], operand.full_axes[-2::-1], strict=False)
    return [dim for dim, is_full in pairs if is_full][::-1]


def _format_matrix(name: str, operand: Operand, leading: list[str]) -> str:
    """Return the source of the operand as a matrix."""
    if not operand.full_axes:
        return f"np.full((1, 1), {name})"
    row_count = " * ".join(_get_row_dims(operand, leading)) or 1
    return f"{name}.reshape({row_count}, {'n' if _has_columns(operand) else 1})"


def _format_row(operand: Operand, leading: list[str]) -> str:
    """Return the source of the index of the operand's row for row `i` of the result."""
    dims, index = _get_row_dims(operand, leading), ""
    if dims == leading:
        return "i"
    for dim in dims:
        stride = " * ".join(leading[leading.index(dim) + 1 :]) or 1
        index = f"({index}) * {dim} + " * bool(index) + f"i // ({stride}) % {dim}"
    return index or "0"


TEMPLATE_CLASS = MatMulTemplate
