"""Prints ONNX nodes as readable NumPy source."""

import keyword
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortlab.compiler.frontend.onnx import onnx_lowering
from ortlab.compiler.ir.expression import Expr, sort_expressions
from ortlab.compiler.ir.op_printer import OpPrinter, strip_parentheses
from ortlab.errors import ModelError, UnsupportedOperationError
from ortlab.graph import describe_node, op_schemas
from ortlab.transforms.fusion.groups import create_placeholders, get_node_context
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex
from ortlab.transforms.node_attributes import get_attributes, get_explicit_attributes

RUN_NODE = '''\
def run_node(domain, opset, op_type, inputs, count=1, **attributes):
    """A node that is not written out in NumPy here runs in ONNX Runtime."""
    names = ["" if each is None else f"x{i}" for i, each in enumerate(inputs)]
    feeds = {name: np.asarray(each) for name, each in zip(names, inputs) if name}
    make, outputs = onnx.helper, [f"y{i}" for i in range(count)]
    graph = make.make_graph(
        [make.make_node(op_type, names, outputs, domain=domain, **attributes)],
        op_type,
        [make.make_tensor_value_info(n, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
         for n, x in feeds.items()],
        [make.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [make.make_opsetid(*each) for each in ({"": 21} | {domain: opset}).items()]
    model = make.make_model(graph, ir_version=10, opset_imports=opsets)
    results = ortlab.Session(model).run(None, feeds)
    return results[0] if count == 1 else results
'''
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}

Assign = Callable[[str], str]  # Assigns an expression to a temporary, and returns its name.


def format_literal(value: Any) -> str:
    """Return the source of an attribute or a small constant. Strings are escaped."""
    if isinstance(value, np.ndarray):
        dtype = "object" if value.dtype == object else format_dtype(value.dtype)
        text = f"np.array({format_literal(value.tolist())}, {dtype})"
        return text if value.size else f"np.empty({value.shape}, {dtype})"
    if isinstance(value, list):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, float) and not np.isfinite(value):
        return f"float({str(value)!r})"
    if not isinstance(value, int | float | str | bytes):
        raise ModelError(f"Cannot extract an attribute of type {type(value).__name__}.")
    return repr(value)


def format_dtype(dtype: np.dtype[Any]) -> str:
    return f"{'np' if dtype.isbuiltin == 1 else 'ml_dtypes'}.{dtype.name}"


def format_node(graph: SymbolicShapeIndex, index: int, operands: list[str], assign: Assign) -> str:
    """`operands` has the source of each input of the node, with "None" for an absent one."""
    try:
        context = get_node_context(graph, index)
    except UnsupportedOperationError:
        text = _format_numpy_call(graph, index, operands)
        return text or _format_run_node(graph, index, operands)
    value = onnx_lowering.lower_node(context, create_placeholders(graph, context, operands))
    text = _format_expression(value, assign)
    if context.is_terminal and not context.drops_axes:
        dtype = format_dtype(context.element.dtype)
        return strip_parentheses(f"({text}).astype({dtype}).astype(np.float32)")
    return text


def _format_expression(root: Expr, assign: Assign) -> str:
    order, printer = sort_expressions([root]), OpPrinter(on_arrays=True)
    use_counts = Counter(operand for value in order for operand in value.operands)
    sources: dict[Expr, str] = {}
    for value in order:
        operands = [sources[operand] for operand in value.operands]
        if value.op == "reduce":
            source = _format_reduction(value, operands[0])
        elif value.op == "view":  # ONNX lowering creates views only to drop reduced axes.
            axis_maps = enumerate(value.payload, -len(value.payload))
            dropped = [axis for axis, (target, _) in axis_maps if target is None]
            source = f"np.squeeze({operands[0]}, {_format_axes(dropped)})"
        else:
            source = printer.format_operation(value, operands)
        sources[value] = assign(source) if operands and use_counts[value] > 1 else source
    return printer.format_typed(root, sources[root])


def _format_axes(axes: Sequence[int]) -> str:
    return str(axes[0] if len(axes) == 1 else tuple(axes))


def _format_reduction(value: Expr, operand: str) -> str:
    (op, axes), options = value.payload, ""
    if op in ("max", "min") and value.is_float:
        options = f", initial={'-' * (op == 'max')}np.inf"
    elif op in ("max", "min"):
        options = f", initial=np.iinfo(np.{value.dtype}).{'min' if op == 'max' else 'max'}"
    elif not value.is_float:
        options = f", dtype=np.{value.dtype}"
    arguments = f"{_format_axes(axes)}, keepdims=True{options}"
    return strip_parentheses(f"({operand}).{_REDUCTIONS[op]}({arguments})")


def _format_numpy_call(graph: SymbolicShapeIndex, index: int, operands: list[str]) -> str | None:
    """Return the source of a node that is a single NumPy call, or None."""
    node = graph.nodes[index]
    if op_schemas.get_node_domain(node) or not operands:
        return None
    attributes = get_attributes(graph.source, node)
    first, *others = operands
    has_second_input = others and node.input[1]
    constant = graph.get_constant(node.input[1]) if has_second_input else attributes.get("axes")
    has_rank = graph.get_rank(node.input[-1]) is not None
    integers = np.ravel(constant).tolist() if constant is not None and has_rank else None
    match node.op_type:
        case "MatMul":
            return f"{first} @ {others[0]}"
        case "Gemm":
            a = first + ".T" * bool(attributes["transA"])
            b = others[0] + ".T" * bool(attributes["transB"])
            terms = [("alpha", f"({a} @ {b})"), *(("beta", c) for c in others[1:] if c != "None")]
            factors = {name: f"{format_literal(attributes[name])} * " for name, _ in terms}
            scaled = (factors[name] * (attributes[name] != 1) + term for name, term in terms)
            return strip_parentheses(" + ".join(scaled))
        case "Transpose":
            permutation = format_literal(attributes["perm"]) if attributes["perm"] else None
            return f"np.transpose({first}, {permutation})"
        case "Concat":
            return f"np.concatenate([{', '.join(operands)}], {format_literal(attributes['axis'])})"
        case "Gather":
            return f"np.take({first}, {others[0]}, {format_literal(attributes['axis'])})"
        case "Shape" if not node.attribute:
            return f"np.array({first}.shape, np.int64)"
        case "Reshape" if integers and 0 not in integers:
            return f"{first}.reshape({format_literal(integers)})"
        case "Unsqueeze" | "Squeeze" if integers:
            function = "squeeze" if node.op_type == "Squeeze" else "expand_dims"
            return f"np.{function}({first}, {_format_axes(list(map(int, integers)))})"
    return None


def _format_run_node(graph: SymbolicShapeIndex, index: int, operands: list[str]) -> str:
    node = graph.nodes[index]
    functions = {(function.domain, function.name) for function in graph.source.proto.functions}
    if (node.domain, node.op_type) in functions:
        raise ModelError(
            f"The region contains {describe_node(node)}, which calls a function of the model. "
            "Extract from the model before it was fused, or after ortlab.inline_functions."
        )
    domain = op_schemas.get_node_domain(node)
    arguments = list(map(format_literal, (domain, graph.opsets.get(domain, 1), node.op_type)))
    arguments.append(f"[{', '.join(operands)}]")
    arguments += [str(len(node.output))] * (len(node.output) > 1)
    for name, value in get_explicit_attributes(graph.source, node).items():
        text = format_literal(value)
        text = f"onnx.numpy_helper.from_array({text})" if isinstance(value, np.ndarray) else text
        is_keyword = re.fullmatch(r"[a-z]\w*", name, re.ASCII) and not keyword.iskeyword(name)
        arguments.append(f"{name}={text}" if is_keyword else f"**{{{name!r}: {text}}}")
    return f"run_node({', '.join(arguments)})"
