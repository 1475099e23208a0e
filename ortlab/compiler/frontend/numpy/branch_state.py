"""The branch decisions and run-time checks recorded during one trace."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from ortlab.compiler.ir.expression import Expr, apply_op
from ortlab.errors import UnsupportedOperationError

MAX_CONDITIONS = 16


@dataclass
class BranchState:
    """Conditions beyond the initial `decisions` are assumed true."""

    decisions: list[bool]
    sizes: list[Expr]  # The signature's size symbols.
    conditions: list[Expr] = field(default_factory=list)
    # Scalar conditions, and what the kernel raises if one is true.
    checks: dict[Expr, Exception] = field(default_factory=dict)
    unit_slices: set[Expr] = field(default_factory=set)  # The sizes of slices such as [:1].
    has_formatted_symbol: bool = False  # A size or attribute was converted to a string.

    def decide_branch(self, condition: Expr) -> bool:
        if condition not in self.conditions:
            if len(self.conditions) == MAX_CONDITIONS:
                raise UnsupportedOperationError("a loop bound that depends on a size or attribute")
            self.conditions.append(condition)
            self.decisions += [True] * (len(self.conditions) - len(self.decisions))
        return self.decisions[self.conditions.index(condition)]

    def require_equal(self, *sizes: Expr) -> None:
        first, *others = dict.fromkeys(sizes)
        for other in others:
            if apply_op("ne", other, first) not in self.checks:
                error = ValueError("the sizes of two operands differ")
                self.checks[apply_op("ne", first, other)] = error


BRANCH_STATE: ContextVar[BranchState] = ContextVar("branch_state")
