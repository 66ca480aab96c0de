"""LU, square systems, inverses and determinants."""

import numpy as np
import scipy.linalg

import diffqr
from tests.support.contract import Entry, Misfit


def exchanged(random, m, n):
    """A well-conditioned matrix that elimination must pivot, in a way that is far from any tie."""
    return np.roll(random(m, n) / 2 + 3 * np.eye(m, n), 1, axis=0)


def signed(random, n):
    return {"x": exchanged(random, n, n) * np.sign(random(n).real) / 2}


def factors(x):
    (m, n), k = x.shape, min(x.shape)
    if k == 0:
        return x, np.arange(m)
    rows, lower, upper = scipy.linalg.lu(x, p_indices=True)
    lu = np.zeros((m, n), x.dtype)
    lu[:, :k] += np.tril(lower, -1)
    lu[:k] += upper
    return lu, np.argsort(rows)


def from_factors(lu, p, b, adjoint=False):
    a = ((np.tril(lu, -1) + np.eye(len(p))) @ np.triu(lu))[np.argsort(p)]
    return np.linalg.solve(a.conj().T if adjoint else a, b)


def packed(random, n):
    return {"lu": random(n, n) / 4 + 2 * np.eye(n), "p": np.argsort(random(n).real)}


LU = Entry(
    diffqr.lu_factor,
    lambda random, m, n: {"x": exchanged(random, m, n)},
    {"m": 4, "n": 4},
    factors,
    gradient_runs=2,
    misfits=[Misfit([(4,)])],
)
LU_SOLVE = Entry(
    diffqr.lu_solve,
    lambda random, n, k: packed(random, n) | {"b": random(n, k)},
    {"n": 4, "k": 3},
    from_factors,
    free="k",
    gradient_runs=2,
)
SOLVE = Entry(
    diffqr.solve,
    lambda random, n, k: {"a": exchanged(random, n, n), "b": random(n, k)},
    {"n": 4, "k": 3},
    np.linalg.solve,
    free="k",
    gradient_runs=2,
    misfits=[Misfit([(4, 3), (4, 3)], message="use lstsq"), Misfit([(3, 3), (4, 3)])],
)


def of_one_matrix(function, reference, **fields):
    return Entry(function, signed, {"n": 4}, reference, misfits=[Misfit([(4, 3)])], **fields)


ENTRIES = [
    LU,
    LU.variant("tall", sizes={"m": 5, "n": 3}),
    LU.variant("wide", sizes={"m": 3, "n": 5}),
    LU_SOLVE,
    LU_SOLVE.variant(
        "adjoint-vector",
        draw=lambda random, n: packed(random, n) | {"b": random(n)},
        sizes={"n": 4},
        options={"adjoint": True},
        unbatched=["b"],
    ),
    SOLVE,
    SOLVE.variant(
        "vector",
        draw=lambda random, n: {"a": exchanged(random, n, n), "b": random(n)},
        sizes={"n": 4},
        unbatched=["b"],
    ),
    of_one_matrix(
        diffqr.inv, np.linalg.inv, keeps=(diffqr.Diagonal, diffqr.Triangular), gradient_runs=2
    ),
    of_one_matrix(diffqr.det, np.linalg.det, gradient_runs=1),
    of_one_matrix(diffqr.slogdet, np.linalg.slogdet, gradient_runs=1),
]
