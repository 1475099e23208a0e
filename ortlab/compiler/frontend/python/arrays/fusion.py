"""Lowers array statements, and fuses an expression into the only statement that uses it.

Such an expression stays pending until that use. It is evaluated earlier if a statement may write
memory, or ends the basic block.
"""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import ir, lowering, types
from numba.core.typing import npydecl

from ortlab.compiler.frontend.python import matmul, type_promotion
from ortlab.compiler.frontend.python.array_view import ArrayView, is_real_array, is_slice_assignment
from ortlab.compiler.frontend.python.arrays import (
    calls,
    constructors,
    einsum,
    expressions,
    loops,
    products,
    reductions,
)
from ortlab.compiler.frontend.python.arrays.expressions import ArrayOperand, Expression
from ortlab.compiler.frontend.python.arrays.products import Product
from ortlab.compiler.frontend.python.arrays.unit_axes import UnitAxisPredictor
from ortlab.compiler.frontend.python.emit import CallSite, TypedValue, unpack_items
from ortlab.compiler.frontend.python.overload_resolution import (
    find_overload,
    get_callee_key,
    get_receiver_types,
)

_OPERATOR_UFUNCS: dict[Any, Any] = {abs: np.absolute} | {
    function: getattr(np, name)
    for template in (
        npydecl.NumpyRulesArrayOperator,
        npydecl.NumpyRulesInplaceArrayOperator,
        npydecl.NumpyRulesUnaryArrayOperator,
    )
    for function, name in template._op_map.items()
}
_FUSED_METHODS = (*calls.REDUCTION_NAMES, "astype")
_PURE_EXPRESSIONS = ("binop", "unary", "getattr", "getitem", "static_getitem", "build_tuple")
_PURE_FUNCTIONS = {slice, len, min, max, abs, int, float, "reshape"}
_PURE_FUNCTIONS |= set(filter(callable, vars(math).values()))


class ArrayLowerer(lowering.Lower):
    """numba's lowering, except for the statements that `arrays` compiles."""

    def init(self) -> None:
        super().init()
        self._pending: dict[str, Expression] = {}
        self._unit_axes = UnitAxisPredictor(self.fndesc.typemap)
        # For a variable that is assigned once and used once, this count is 2.
        statements = [statement for block in self.blocks.values() for statement in block.body]
        self._occurrences = Counter(name for item in statements for name in _list_names(item))

    @property
    def _site(self) -> CallSite:
        return CallSite(self.context, self.builder)

    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, ir.Assign) and self._lower_array_assignment(inst):
            return
        if isinstance(inst, ir.SetItem | ir.StaticSetItem) and self._lower_slice_store(inst):
            return
        if self._pending:
            self._evaluate_pending(_list_names(inst) if self._is_pure(inst) else None)
        if isinstance(inst, ir.Assign):
            self._unit_axes.set_axes(inst.target, self._unit_axes.predict_axes(inst.value))
        super().lower_inst(inst)

    def _is_pure(self, inst: Any) -> bool:
        """Whether `inst` is known to write no array."""
        if not isinstance(inst, ir.Assign) or isinstance(inst.value, ir.Yield):
            return isinstance(inst, ir.Del)
        value = inst.value
        if not isinstance(value, ir.Expr) or value.op in _PURE_EXPRESSIONS:
            return True
        if value.op != "call":
            return value.op == "inplace_binop" and not self.typeof(value.lhs.name).mutable
        callee = self.typeof(value.func.name)
        key = get_callee_key(callee)
        if isinstance(key, np.ufunc):
            return len(value.args) == key.nin and not (value.kws or value.vararg)
        return key in _PURE_FUNCTIONS or isinstance(callee, types.NumberClass)

    def _evaluate_pending(self, names: Sequence[str] | None = None) -> None:
        """Store the pending variables that are in `names`; by default, all."""
        for name in [name for name in self._pending if names is None or name in names]:
            self._store_result(name, self._pending.pop(name))

    def _store_result(self, name: str, result: Expression) -> None:
        if isinstance(result, Product):
            result = result.materialize_result(self._site)
        variable_type = self.typeof(name)
        variable_type = getattr(variable_type, "this", variable_type)  # A method is its receiver.
        layout = "F" if getattr(variable_type, "layout", None) == "F" else "C"
        value = reductions.evaluate_result(self._site, result, layout)
        rank = len(result.shape)
        result_type = types.Array(result.dtype, rank, layout) if rank else result.dtype
        self.storevar(self._site.cast_value((result_type, value), variable_type), name)

    def _take_operand(self, variable: Any, scalar_type: Any = None) -> Expression:
        """An expression that owns a reference to each of its arrays."""
        if variable.name in self._pending:
            result = self._pending.pop(variable.name)
            return result.materialize_result(self._site) if isinstance(result, Product) else result
        numba_type, value = self.typeof(variable.name), self.loadvar(variable.name)
        numba_type = getattr(numba_type, "this", numba_type)
        if not isinstance(numba_type, types.Array):
            scalar_type = types.unliteral(scalar_type)
            value = self._site.cast_value((numba_type, value), scalar_type)
            return expressions.make_scalar(self._site, (scalar_type, value))
        self.incref(numba_type, value)
        view = ArrayView(self._site, numba_type, value)
        return ArrayOperand(view, self._unit_axes.get_axes(variable))

    def _load_evaluated(self, variable: Any) -> TypedValue:
        self._evaluate_pending([variable.name])
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _take_reference(self, variable: Any) -> TypedValue:
        value = self._load_evaluated(variable)
        self.incref(*value)
        return value

    def _take_product(self, variable: Any, target_type: Any) -> Product | None:
        """The pending product in `variable`, if the microkernel can write it to this type."""
        product = self._pending.get(variable.name)
        if not isinstance(product, Product) or not product.can_write(target_type):
            return None
        del self._pending[variable.name]
        return product

    def _evaluate_if_repeated(self, operand: Expression, axis_count: int) -> Expression:
        """A loop over `axis_count` axes would compute each element of a smaller operand again."""
        is_computed = operand.shape and not isinstance(operand, ArrayOperand)
        if is_computed and len(operand.varying_axes) < axis_count:
            return loops.materialize_expression(self._site, operand, "C")
        return operand

    def _take_operands(self, variables: Sequence[Any], signature: Any) -> list[Expression]:
        operands = list(map(self._take_operand, variables, signature.args))
        axis_count = len({axis for operand in operands for axis in operand.varying_axes})
        return [self._evaluate_if_repeated(operand, axis_count) for operand in operands]

    def _lower_array_assignment(self, inst: Any) -> bool:
        """Return False, and emit nothing, unless `inst` assigns an array expression."""
        value, name = inst.value, inst.target.name
        is_method = getattr(value, "op", None) == "getattr" and value.attr in _FUSED_METHODS
        source = value.value if is_method else value
        if isinstance(source, ir.Var):
            result = self._pending.pop(source.name, None)
        elif isinstance(value, ir.Expr):
            if self._lower_update(inst):
                return True
            result = self._build_expression(value)
        else:
            return False
        if result is None:
            return False
        self._unit_axes.set_axes(inst.target, result.unit_axes)
        variable_type = getattr(self.typeof(name), "this", self.typeof(name))
        if result.shape and self._occurrences[name] == 2 and is_real_array(variable_type):
            self._pending[name] = result
        else:
            self._store_result(name, result)
        return True

    def _match_ufunc(self, expr: Any) -> tuple[Any, list[Any]]:
        """The ufunc that `expr` applies to arrays and its arguments, which include any output."""
        if expr.op in ("binop", "inplace_binop"):
            function, variables = expr.fn, [expr.lhs, expr.rhs]
        elif expr.op == "unary":
            function, variables = expr.fn, [expr.value]
        elif expr.op == "call" and not expr.vararg and set(dict(expr.kws)) <= {"out"}:
            function = get_callee_key(self.typeof(expr.func.name))
            variables = [*expr.args, *dict(expr.kws).values()]
        else:
            return None, []
        ufunc = _OPERATOR_UFUNCS.get(function, function)
        if not isinstance(ufunc, np.ufunc) or ufunc.nout != 1 or ufunc.signature:
            return None, []
        argument_types = [self.typeof(variable.name) for variable in variables]
        if not calls.are_elementwise_operands(argument_types):
            return None, []
        if find_overload(function, argument_types, {}):
            return None, []
        if function in type_promotion.IN_PLACE_OPERATORS and is_real_array(argument_types[0]):
            variables.append(variables[0])
        return ufunc, variables

    def _build_expression(self, expr: Any) -> Expression | None:
        site, signature = self._site, self.fndesc.calltypes.get(expr)
        ufunc, variables = self._match_ufunc(expr)
        if ufunc and len(variables) == ufunc.nin:
            operands = self._take_operands(variables, signature)
            return expressions.make_ufunc_call(site, ufunc, signature.return_type.dtype, operands)
        if expr.op == "binop" and expr.fn is operator.matmul:
            return self._build_product([expr.lhs, expr.rhs])
        if expr.op != "call" or expr.vararg:
            return None
        callee, keywords = self.typeof(expr.func.name), dict(expr.kws)
        key = get_callee_key(callee)
        if key in (np.dot, matmul.MATMUL) and len(expr.args) == 2 and not keywords:
            return self._build_product(expr.args)
        argument_types = get_receiver_types(callee)
        variables = [*([expr.func] if argument_types else []), *expr.args]
        argument_types += [self.typeof(variable.name) for variable in expr.args]
        keyword_types = {name: self.typeof(variable.name) for name, variable in keywords.items()}
        if call := calls.match_reduction(callee, argument_types, keyword_types):
            return self._build_reduction(call, calls.bind_reduction(variables, keywords))
        if calls.type_selection(callee, argument_types, keyword_types):
            operands = self._take_operands(variables, signature)
            return expressions.make_selection(site, signature.return_type.dtype, operands)
        if key is np.einsum:
            views = [ArrayView(site, *self._take_reference(array)) for array in variables[1:]]
            return einsum.build_einsum(site, einsum.parse_einsum(argument_types, {}), views)
        bound_types = constructors.bind_constructor(key, argument_types, keyword_types)
        if result_type := constructors.infer_constructed_type(key, bound_types):
            bound = constructors.bind_constructor(key, variables, keywords)
            values = {name: self._load_evaluated(variable) for name, variable in bound.items()}
            unit_axes = self._unit_axes.predict_axes(expr)
            return constructors.build_constructor(site, key, result_type, values, unit_axes)
        if key == "astype" and calls.are_elementwise_operands([callee.this, signature.return_type]):
            source = self._take_operand(expr.func)
            return expressions.make_cast(site, source, signature.return_type.dtype)
        return None

    def _build_product(self, variables: Sequence[Any]) -> Product | None:
        if not products.is_product(*(self.typeof(variable.name) for variable in variables)):
            return None
        return products.make_product(self._site, *map(self._take_reference, variables))

    def _build_reduction(self, call: calls.ReductionCall, variables: dict[str, Any]) -> Expression:
        site, source = self._site, self._take_operand(variables["a"])
        reduction = reductions.Reduction(site, call.name, call.dtype, call.keepdims)
        axis_type = self.typeof(variables["axis"].name) if "axis" in variables else types.none
        rank = len(source.shape)
        if call.name.startswith("arg") and not isinstance(source, ArrayOperand):  # Two passes.
            source = loops.materialize_expression(site, source, source.layout)
        if axis_type == types.none:
            result = reduction.reduce_axes(source, source.axes)
        elif getattr(axis_type, "literal_value", None) in range(-rank, rank):
            result = reduction.reduce_axes(source, [axis_type.literal_value % rank - rank])
        else:
            items = unpack_items(self.builder, axis_type, self.loadvar(variables["axis"].name))
            result = reduction.reduce_runtime_axes(source, list(map(site.cast_value, items)))
        source.release_arrays(site)
        return result

    def _lower_update(self, inst: Any) -> bool:
        """Lower an in-place operator, or a ufunc with an output."""
        ufunc, variables = self._match_ufunc(inst.value)
        if not ufunc or len(variables) == ufunc.nin:
            return False
        site, (*inputs, output) = self._site, variables
        output_type, signature = self.typeof(output.name), self.fndesc.calltypes[inst.value]
        if not output_type.ndim:
            return False
        self._evaluate_pending([output.name])
        target = self._take_operand(output)
        assert isinstance(target, ArrayOperand)
        is_sum = ufunc is np.add and inputs[0].name == output.name
        if is_sum and (product := self._take_product(inputs[1], output_type)):
            self._check_update(target, [product])
            product.write_result(site, target, accumulate=True)
        else:
            operands = [
                target if item.name == output.name else self._take_operand(item, numba_type)
                for item, numba_type in zip(inputs, signature.args, strict=False)
            ]
            self._apply_update(ufunc, target, operands)
        self._unit_axes.set_axes(inst.target, target.unit_axes)
        result = site.cast_value((output_type, target.view.value), self.typeof(inst.target.name))
        self.storevar(result, inst.target.name)
        return True

    def _check_update(self, target: ArrayOperand, operands: Sequence[Expression]) -> None:
        self._evaluate_pending()
        message = "an operand does not broadcast to the shape of the output"
        for operand in operands:
            self._site.raise_unless(target.view.is_compatible(operand.shape), ValueError, message)

    def _apply_update(self, ufunc: Any, target: ArrayOperand, operands: list[Expression]) -> None:
        site, axis_count = self._site, len(target.varying_axes)
        operands = [self._evaluate_if_repeated(operand, axis_count) for operand in operands]
        self._check_update(target, operands)
        source = expressions.make_ufunc_call(site, ufunc, target.dtype, operands)
        if len(source.shape) <= len(target.shape):  # Otherwise the check has raised.
            loops.assign_expression(site, target, source)
        for operand in operands:
            if operand is not target:
                operand.release_arrays(site)

    def _lower_slice_store(self, inst: Any) -> bool:
        """Lower `target[index] = array`. numba's version takes seconds to compile."""
        index = inst.index if isinstance(inst, ir.SetItem) else inst.index_var
        if index is None:
            return False
        target_type, index_type = self.typeof(inst.target.name), self.typeof(index.name)
        if not is_slice_assignment(target_type, index_type, self.typeof(inst.value.name)):
            return False
        self._evaluate_pending([inst.target.name])
        site, target = self._site, self._take_slice(inst.target, index)
        source = self._take_product(inst.value, target.view.type) or self._evaluate_if_repeated(
            self._take_operand(inst.value), len(target.varying_axes)
        )
        self._evaluate_pending()
        message = "the slice and the array differ in shape"
        site.raise_unless(target.view.is_compatible(source.shape), ValueError, message)
        if isinstance(source, Product):
            source.write_result(site, target, accumulate=False)
        else:
            loops.assign_expression(site, target, source)
            source.release_arrays(site)
        target.release_arrays(site)
        return True

    def _take_slice(self, array: Any, index: Any) -> ArrayOperand:
        index_type = self.typeof(index.name)
        if index_type == types.ellipsis:  # numba cannot lower `array[...]`.
            view_type, value = self._take_reference(array)
        else:
            signature = self.context.typing_context.resolve_function_type(
                operator.getitem, (self.typeof(array.name), types.unliteral(index_type)), {}
            )
            view_type = signature.return_type
            value = self.lower_getitem(view_type, None, array, index, signature)
        unit_axes = self._unit_axes.predict_indexed_axes(array, index_type)
        return ArrayOperand(ArrayView(self._site, view_type, value), unit_axes)


def _list_names(statement: Any) -> list[str]:
    """The name of each variable that `statement` assigns or reads, with repetitions."""
    if isinstance(statement, ir.Del):
        return []
    if not isinstance(statement, ir.Assign):
        return [variable.name for variable in statement.list_vars()]
    value = statement.value
    reads = value.list_vars() if isinstance(value, ir.Inst) else [value]
    return [item.name for item in (statement.target, *reads) if isinstance(item, ir.Var)]
