"""The Cholesky factorisation, and the solve with its factor."""

import numpy as np

import diffqr
from tests.support.contract import Entry, Misfit
from tests.support.references import adjoint, dense_triangle


def hermitian(random, n):
    """Its diagonal dominates, so any triangle of it stands for a definite matrix."""
    u = random(n, n)
    return {"x": (u + adjoint(u)) / 16 + np.eye(n)}


def factored(x, upper=False):
    return adjoint(np.linalg.cholesky(adjoint(x))) if upper else np.linalg.cholesky(x)


def is_a_factor(c, upper=False):
    assert not (np.tril(c, -1) if upper else np.triu(c, 1)).any()
    assert not np.linalg.diagonal(c).imag.any()


CHOLESKY = Entry(
    diffqr.cholesky,
    hermitian,
    {"n": 4},
    factored,
    verify=is_a_factor,
    gradient_runs=2,
    reads={"x": np.tril},
    hermitian=["x"],
    keeps=(diffqr.Diagonal,),
    constrained=True,
    misfits=[Misfit([(4, 3)], message="must be square")],
)


def system(random, n, k):
    return {"c": random(n, n) / 2 + 3 * np.eye(n), "b": random(n, k)}


def solved(c, b, upper=False):
    c = adjoint(dense_triangle(c, True)) if upper else dense_triangle(c, False)
    return np.linalg.solve(adjoint(c), np.linalg.solve(c, b))


SOLVE = Entry(
    diffqr.cholesky_solve,
    system,
    {"n": 4, "k": 3},
    solved,
    gradient_runs=2,
    reads={"c": np.tril},
    free="k",
    misfits=[Misfit([(4, 3), (4, 3)], message="must be square"), Misfit([(3, 3), (4, 3)])],
)

UPPER = {"options": {"upper": True}, "thorough": ["structured_operands"]}
ENTRIES = [
    CHOLESKY,
    CHOLESKY.variant("upper", reads={"x": np.triu}, **UPPER),
    SOLVE,
    SOLVE.variant("upper", reads={"c": np.triu}, **UPPER),
    SOLVE.variant(
        "vector",
        draw=lambda random, n: {"c": system(random, n, 0)["c"], "b": random(n)},
        sizes={"n": 4},
        unbatched=["b"],
    ),
]
