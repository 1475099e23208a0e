"""Derives the polynomials in `coefficients.json`. Needs mpmath; nothing imports it.

    python -m ortlab.compiler.targets.cpu.vector_math.fit

Each is a minimax fit, weighted so that the error is the relative error of the
finished function. Coefficients are rounded one at a time, and the rest fitted again.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

RealFunction = Callable[[Any], Any]


class Problem(NamedTuple):
    """Approximate `target` on [low, high], with `terms` coefficients in float32 and float64."""

    target: RealFunction
    weight: RealFunction
    low: float
    high: float
    terms: tuple[int, int]


def _compute_atanh_tail(z: Any) -> Any:
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def _divide_by_root(function: RealFunction) -> RealFunction:
    return lambda z: function(mp.sqrt(z)) / mp.sqrt(z)


def _compute_erf_complement(z: Any) -> Any:
    return 1 - mp.erf(mp.sqrt(z)) ** 2


def _compute_erf_ratio(z: Any) -> Any:
    return _divide_by_root(mp.erf)(z) / mp.sqrt(_compute_erf_complement(z))


# The intervals are a little wider than exact reduction would need.
PROBLEMS = {
    # exp(r) = 1 + r p(r)
    "exp": Problem(lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -0.3467, 0.3467, (5, 11)),
    # exp2(r) = 1 + r p(r)
    "exp2": Problem(lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, (5, 11)),
    # expm1(r) = r + r^2 p(r)
    "expm1": Problem(
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -0.3467, 0.3467, (5, 11)
    ),
    # tanh(r) = r + r z p(z), where z = r^2
    "tanh": Problem(
        lambda z: (_divide_by_root(mp.tanh)(z) - 1) / z, lambda z: z, 0, 0.03004, (2, 6)
    ),
    # erf(x) = w / sqrt(1 + w^2), where w = x + x p(x^2)
    "erf": Problem(
        lambda z: _compute_erf_ratio(z) - 1,
        lambda z: _compute_erf_complement(z) / _compute_erf_ratio(z),
        0,
        36,
        (9, 30),
    ),
    # 2 atanh(s) = 2 s + s z p(z), where z = s^2
    "log": Problem(_compute_atanh_tail, lambda z: z / 2, 0, 0.02944, (3, 7)),
    # 2 atanh(s) = 2 s + s z (2/3 + z p(z))
    "pow": Problem(
        lambda z: (_compute_atanh_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: z**2 / 2,
        0,
        0.02944,
        (3, 8),
    ),
    # sin(r) = r + r z p(z), where z = r^2
    "sin": Problem(
        lambda z: (_divide_by_root(mp.sin)(z) - 1) / z,
        lambda z: z / _divide_by_root(mp.sin)(z),
        0,
        2.49,
        (4, 8),
    ),
}


def _solve_minimax(basis: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Lawson's algorithm: least squares, iteratively reweighted by the absolute error."""
    weights = np.ones(len(target))
    for _ in range(200):
        solution = np.linalg.solve(basis.T * weights @ basis, basis.T * weights @ target)
        weights *= abs(basis @ solution - target)
        weights = weights / weights.max() + 1e-9
    return solution


def fit_polynomial(
    problem: Problem, terms: int, precision: int, samples: int = 300
) -> tuple[list[float], Any]:
    """Return the coefficients by ascending degree, rounded to `precision` bits, and the error."""
    middle, radius = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
    grid = [middle - radius * mp.cospi(mp.mpf(i + 0.5) / samples) for i in range(samples)]
    points = [(x, problem.weight(x)) for x in grid]
    error = mp.matrix([problem.target(x) * w for x, w in points])
    # With the highest power first, the leading columns of q span the powers still to be chosen.
    powers = mp.matrix([[w * x**n for n in reversed(range(terms))] for x, w in points])
    q, r = mp.qr(powers, mode="skinny")
    coefficients = []
    for column in reversed(range(terms)):
        # The least-squares residual is small enough to minimize in float64.
        basis = q[:, : column + 1]
        estimate = basis.T * error
        residual = np.array(list(error - basis * estimate), float)
        correction = _solve_minimax(np.array(basis.tolist(), float), residual)
        exact = (estimate[column] + correction[column]) / r[column, column]
        with mp.workprec(precision):
            rounded = +exact
        coefficients.append(float(rounded))
        error -= powers[:, column] * rounded
    return coefficients, mp.norm(error, mp.inf)


def main() -> None:
    mp.mp.prec = 250
    polynomials: dict[str, list[float]] = {}
    for name, problem in PROBLEMS.items():
        for width, precision, terms in zip((32, 64), (24, 53), problem.terms, strict=True):
            polynomials[f"{name}{width}"], error = fit_polynomial(problem, terms, precision)
            print(f"{name}{width}: at most {float(error) * 2**precision:.3g} ULP")
    path = Path(__file__).with_name("coefficients.json")
    path.write_text(json.dumps(polynomials, indent=1) + "\n")


if __name__ == "__main__":
    main()
