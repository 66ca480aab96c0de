"""Triangular systems and least squares."""

import numpy as np

import diffqr
from tests.support.contract import Entry, Misfit
from tests.support.references import dense_triangle


def square(random, n):
    """Both of its triangles are well conditioned, as it is itself."""
    return random(n, n) / 2 + 3 * np.eye(n)


def substituted(t, b, upper, left=True, unit_diagonal=False):
    inverse = np.linalg.inv(dense_triangle(t, upper, unit_diagonal))
    return inverse @ b if left else b @ inverse


TRIANGULAR = Entry(
    diffqr.solve_triangular,
    lambda random, n, k: {"t": square(random, n), "b": random(n, k)},
    {"n": 5, "k": 3},
    substituted,
    {"upper": True},
    free="k",
    reads={"t": np.triu},
    misfits=[
        Misfit([(2, 2), (2,)], message="upper must be True or False, got None"),
        Misfit([(2, 3), (2,)], {"upper": True}),
        Misfit([(2, 2), (3, 2)], {"upper": True}),
    ],
    thorough=[
        "mixed_dtypes",
        "broadcasting",
        "empty_axes",
        "what_is_not_read",
        "vmap",
        "gradcheck",
    ],
)


def triangular(label, draw_b, *, upper, left, unit, **changes):
    return TRIANGULAR.variant(
        label,
        draw=lambda random, n, k: {"t": square(random, n), "b": draw_b(random, n, k)},
        options={"upper": upper, "left": left, "unit_diagonal": unit},
        reads={"t": lambda t: np.triu(t, int(unit)) if upper else np.tril(t, -int(unit))},
        **changes,
    )


def columns(random, n, k):
    return random(n, k)


def rows(random, n, k):
    return random(k, n)


def vector(random, n, k):
    return random(n)


def system(random, m, n, k):
    return {"a": random(m, n) + 3 * np.eye(m, n), "b": random(m, k)}


def shortest_fit(a, b, damp=0.0, assume_full_rank=False):
    """By the SVD. The rank is that of the damped system."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    alive = s > 1e-5 * s.max(initial=0)
    gains = s[alive] / (s[alive] ** 2 + abs(damp) ** 2)
    x = (vh[alive].conj().T * gains) @ u[:, alive].conj().T @ b
    return x, (abs(a @ x - b) ** 2).sum(axis=0), len(s) if damp else alive.sum()


LSTSQ = Entry(
    diffqr.lstsq,
    system,
    {"m": 6, "n": 4, "k": 2},
    shortest_fit,
    free="k",
    misfits=[Misfit([(4, 3), (3, 3)])],
)
WIDE, FULL_RANK = {"m": 3, "n": 5, "k": 2}, {"assume_full_rank": True}


def low_rank(random, m, n, j):
    return {"u": system(random, m, j, 0)["a"], "v": system(random, j, n, 0)["a"], "b": random(m)}


def damped(label, scale, shift, **changes):
    """With a damping that is an operand, of the size of `shift`."""
    return LSTSQ.variant(
        label,
        draw=lambda random, **sizes: system(random, **sizes) | {"damp": scale * random() + shift},
        call=lambda a, b, damp, **options: diffqr.lstsq(a, b, damp=damp, **options),
        runs=None,
        **changes,
    )


JAX_TOO = ["values", "what_is_not_read"]
VECTOR = {"unbatched": ["b"], "empty": ["n"], "thorough": ["values", "gradcheck", "gradgradcheck"]}
ENTRIES = [
    TRIANGULAR,
    triangular(
        "unit", columns, upper=False, left=True, unit=True, thorough=[*JAX_TOO, "real_second_order"]
    ),
    triangular(
        "right",
        rows,
        upper=False,
        left=False,
        unit=False,
        thorough=[*JAX_TOO, "complex_second_order"],
    ),
    triangular("right-unit", rows, upper=True, left=False, unit=True, thorough=JAX_TOO),
    triangular("vector", vector, upper=True, left=True, unit=False, **VECTOR),
    triangular("right-vector", vector, upper=True, left=False, unit=False, **VECTOR),
    LSTSQ,
    LSTSQ.variant("wide", sizes=WIDE, options=FULL_RANK, thorough=["compile"]),
    LSTSQ.variant(
        "deficient",
        draw=low_rank,
        sizes={"m": 3, "n": 4, "j": 2},
        reference=lambda u, v, b: shortest_fit(u @ v, b),
        call=lambda u, v, b: diffqr.lstsq(diffqr.matmul(u, v), b),
        runs=2,
        thorough=["compile"],
        unbatched=["b"],
    ),
    LSTSQ.variant("ridge", options={"damp": 0.7}, runs=None, thorough=["structured_operands"]),
    damped("damped", 0.1, 1, options=FULL_RANK, thorough=["compile"]),
    damped("damped-wide", 0.1, 2, sizes=WIDE, thorough=["compile"]),
    damped("heavily-damped-wide", 1, 12, sizes=WIDE),
]
