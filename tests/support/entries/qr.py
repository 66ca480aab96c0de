"""QR, its relatives, its reflectors, its rules and its updates."""

import functools

import numpy as np
import scipy.linalg

import diffqr
from diffqr import Diagonal, Triangular
from tests.support.contract import CHECKS, Entry, Misfit
from tests.support.references import adjoint, lapack_geqrf, lapack_qr

TALL, SQUARE, WIDE = {"m": 5, "n": 3}, {"m": 4, "n": 4}, {"m": 3, "n": 6}
SECOND_ORDER = ["complex_second_order", "real_second_order", "gradcheck", "gradgradcheck"]


def matrix(random, m, n):
    """Its leading and its trailing square are well conditioned, with pivots of both signs."""
    diagonal = 3 * np.eye(m, n) * (-1) ** np.arange(n)
    return {"x": random(m, n) + diagonal + (m != n) * diagonal[::-1, ::-1]}


def is_r(r, positive=False):
    diagonal = np.linalg.diagonal(r)
    assert not np.tril(r, -1).any() and not diagonal.imag.any()
    assert not positive or (diagonal.real > 0).all()


def verify_qr(*factors, mode="reduced", positive=False):
    is_r(factors[-1], positive)


QR = Entry(
    diffqr.qr,
    matrix,
    TALL,
    lapack_qr,
    verify=verify_qr,
    gradient_runs=2,
    keeps=(Diagonal,),
    misfits=[
        Misfit([(5,)], message=r"got \(5,\)\. .*x\[:, None\]"),
        Misfit([(2, 2)], {"mode": "raw"}, "mode must be 'reduced', 'complete' or 'r', got 'raw'"),
    ],
    thorough=list(CHECKS),
)


def lapack_lq(x, mode="reduced", positive=False):
    factors = lapack_qr(adjoint(x), "r" if mode == "l" else mode, positive)
    return [adjoint(y) for y in factors[::-1]]


def lapack_rq(x, mode="reduced", positive=False):
    r, q = scipy.linalg.rq(x, mode="full" if mode == "complete" else "economic")
    if positive:
        signs, k = np.ones(len(q)), min(x.shape)
        signs[len(q) - k :] = np.sign(np.diagonal(r[::-1, ::-1]).real[::-1])
        r, q = r * signs, signs[:, None] * q
    return (r,) if mode == "r" else (r, q)


def lapack_ql(x, mode="reduced", positive=False):
    factors = lapack_rq(adjoint(x), "r" if mode == "l" else mode, positive)
    return [adjoint(y) for y in factors[::-1]]


def relative(function, reference, sizes, as_r):
    """`as_r` turns the triangle among the factors into one like QR's."""
    alone = function.__name__.strip("q")

    def verify(*factors, mode="reduced", positive=False):
        is_r(as_r(*factors), positive)
        assert all(min(y.strides) > 0 for y in factors)

    misfits = [Misfit([(3,)]), Misfit([(2, 2)], {"mode": "q"}, f"'complete' or '{alone}', got 'q'")]
    main = Entry(
        function, matrix, sizes, reference, verify=verify, keeps=(Diagonal,), misfits=misfits
    )
    other = TALL if sizes is WIDE else WIDE
    return [
        main,
        main.variant("complete", options={"mode": "complete", "positive": True}),
        main.variant(
            "turned", sizes=other, options={"mode": "complete"}, thorough=["values", "compile"]
        ),
        main.variant(
            alone,
            sizes=other,
            options={"mode": alone, "positive": True},
            thorough=["values", "compile"],
        ),
    ]


def lapack_pivoted(x, mode="reduced", positive=False):
    order = scipy.linalg.qr(x, mode="r", pivoting=True)[1]
    return *lapack_qr(x[:, order], mode, positive), order


PIVOTED = Entry(
    diffqr.qr_pivoted,
    matrix,
    TALL,
    lapack_pivoted,
    verify=lambda *results, **options: verify_qr(*results[:-1], **options),
    misfits=[Misfit([(5,)])],
    thorough=["complex_second_order"],
)

MANY = Entry(
    diffqr.qr_many,
    lambda random, m, n: {"xs[0]": matrix(random, m, n)["x"], "xs[1]": matrix(random, n, m)["x"]},
    TALL,
    lambda *xs, **options: [lapack_qr(x, **options) for x in xs],
    call=lambda *xs, **options: diffqr.qr_many(xs, **options),
    runs=None,
    keeps=(Diagonal,),
    independent=True,
)


def four_shapes(random, m, n):
    shapes = [(m, n), (m + 1, n), (n, m), (m, m)]
    return {f"xs[{i}]": matrix(random, *shape)["x"] for i, shape in enumerate(shapes)}


GEQRF = Entry(diffqr.geqrf, matrix, TALL, lapack_geqrf, misfits=[Misfit([(5,)])])


def reflectors(random, m, n, j):
    """Any numbers will do: the products of reflectors are polynomials."""
    return {"h": random(m, n) / 2, "tau": random(j)}


def complete_q(h, tau):
    identity = np.eye(len(h), dtype=np.result_type(h, tau))
    vectors = (np.tril(h, -1) + np.eye(*h.shape)).T
    factors = [identity - t * np.outer(v, v.conj()) for t, v in zip(tau, vectors, strict=False)]
    return functools.reduce(np.matmul, factors, identity)


PRODUCT = Entry(
    diffqr.householder_product,
    reflectors,
    TALL | {"j": 3},
    lambda h, tau: complete_q(h, tau)[:, : h.shape[1]],
    empty=["j", "nj", "mnj"],
    reads={"h": lambda h: np.tril(h, -1)},
    misfits=[Misfit([(2, 3), (2,)]), Misfit([(3, 2), (3,)])],
)


def times_q(h, tau, c, left=True, adjoint=False):
    q = complete_q(h, tau)
    q = q.conj().T if adjoint else q
    return q @ c if left else c @ q


APPLY = Entry(
    diffqr.apply_q,
    lambda random, m, n, j, k: reflectors(random, m, n, j) | {"c": random(m, k)},
    TALL | {"j": 3, "k": 2},
    times_q,
    empty=["j", "nj", "mj", "k"],
    reads=PRODUCT.reads,
    free="k",
    misfits=[
        Misfit([(3, 2), (2,), (2, 3)]),
        Misfit([(3, 2), (2,), (3, 2)], {"left": False}),
        Misfit([(3, 2), (2,), (3,)]),
    ],
)


def from_the_right(random, m, n, j, k):
    return reflectors(random, m, n, j) | {"c": random(k, m)}


def factors(random, m, n):
    return dict(zip("qr", lapack_qr(matrix(random, m, n)["x"]), strict=True))


def textbook_pullback(q, r, q_bar, r_bar):
    """For a tall matrix of full rank."""
    m = r @ adjoint(r_bar) - adjoint(q_bar) @ q
    mirrored = np.tril(m, -1) + adjoint(np.tril(m, -1)) + np.diag(np.diag(m).real)
    return (q_bar + q @ mirrored) @ adjoint(np.linalg.inv(r))


def textbook_pushforward(q, r, dx):
    """For a tall matrix of full rank."""
    y = dx @ np.linalg.inv(r)
    s = adjoint(q) @ y + adjoint(y) @ q
    u = (np.triu(s) + np.triu(s, 1)) / 2
    return y - q @ u, u @ r


PULLBACK = Entry(
    diffqr.qr_pullback,
    lambda random, m, n: factors(random, m, n) | {"q_bar": random(m, n), "r_bar": random(n, n)},
    TALL,
    textbook_pullback,
    empty=["n", "mn"],
    optional=["q_bar", "r_bar"],
    constrained=True,
    misfits=[Misfit([(5, 2), (3, 3)]), Misfit([(5, 2), (2, 3)]), Misfit([(5, 2), (2, 2), (2, 2)])],
    thorough=["complex_second_order"],
)
PUSHFORWARD = Entry(
    diffqr.qr_pushforward,
    lambda random, m, n: factors(random, m, n) | {"dx": random(m, n)},
    TALL,
    textbook_pushforward,
    runs=None,
    empty=["n", "mn"],
    constrained=True,
    misfits=[Misfit([(5, 2), (2, 2), (2, 5)])],
    thorough=["complex_second_order"],
)

POSITIVE = {"positive": True}


def refactored(q, x, positive):
    return lapack_qr(x, "complete" if q.shape[0] == q.shape[1] else "reduced", positive)


def updated(q, r, u, v, positive):
    change = np.outer(u, v.conj()) if u.ndim == 1 else u @ adjoint(v)
    return refactored(q, q @ r + change, positive)


UPDATE = Entry(
    diffqr.qr_update,
    lambda random, m, n, j: factors(random, m, n) | {"u": random(m, j) / 2, "v": random(n, j) / 2},
    TALL | {"j": 2},
    updated,
    POSITIVE,
    verify=verify_qr,
    runs=None,
    misfits=[Misfit([(4, 3), (3, 3), (3, 3), (3, 3)])],
)


def inserted(q, r, u, positive, which="row"):
    axis = ("row", "col").index(which)
    before, after = np.split(q @ r, [1], axis)
    return refactored(q, np.concatenate([before, u, after], axis), positive)


INSERT = Entry(
    diffqr.qr_insert,
    lambda random, m, n, j: factors(random, m, n) | {"u": random(j, n)},
    TALL | {"j": 2},
    inserted,
    POSITIVE,
    call=lambda q, r, u, **options: diffqr.qr_insert(q, r, u, 1, **options),
    verify=lambda *results, positive, which="row": is_r(results[-1], positive),
    runs=None,
    empty=["n", "j"],
    optional=["q"],
    misfits=[
        Misfit([(4, 3), (3, 3), (3, 3), 5], message="from 0 to 4 on an axis of 4, got 5"),
        Misfit([(4, 3), (3, 3), (3, 3), 1.0], message="index must be an integer"),
        Misfit([(4, 3), (3, 3), (3, 3), 0], {"which": "col"}),
        Misfit([None, (3, 3), (3, 3), 0], {"which": "col"}, "columns needs q"),
        Misfit([None, (3, 3), (3, 4), 0]),
    ],
)


def deleted(q, r, positive, which="row", count=1):
    return refactored(
        q, np.delete(q @ r, range(1, 1 + count), ("row", "col").index(which)), positive
    )


DELETE = Entry(
    diffqr.qr_delete,
    factors,
    TALL,
    deleted,
    POSITIVE,
    call=lambda q, r, **options: diffqr.qr_delete(q, r, 1, **options),
    verify=lambda q, r, positive, **options: is_r(r, positive),
    runs=None,
    empty=["n"],
    misfits=[
        Misfit([(4, 3), (3, 3), 3], {"count": 2}, "from 0 to 2 on an axis of 4"),
        Misfit([(4, 3), (3, 3), 0], {"count": -1}, "count must be from 0 to 4"),
        Misfit([(3, 3), (4, 3), 0]),
    ],
)

ENTRIES = [
    QR,
    QR.variant("square", sizes=SQUARE, thorough=["values"]),
    QR.variant("wide", sizes=WIDE, options=POSITIVE, thorough=["values", *SECOND_ORDER]),
    QR.variant(
        "complete",
        options={"mode": "complete"} | POSITIVE,
        thorough=["values", "empty_axes", "compile", *SECOND_ORDER],
    ),
    QR.variant("complete-signed", options={"mode": "complete"}),
    QR.variant("complete-wide", sizes=WIDE, options={"mode": "complete"}),
    QR.variant(
        "r", options={"mode": "r"}, thorough=["values", "structured_operands", *SECOND_ORDER]
    ),
    QR.variant("r-wide", sizes=WIDE, options={"mode": "r"} | POSITIVE, thorough=["values"]),
    *relative(diffqr.lq, lapack_lq, WIDE, lambda *ys: ys[0].mT),
    *relative(diffqr.rq, lapack_rq, WIDE, lambda *ys: ys[0].mT[..., ::-1, ::-1]),
    *relative(diffqr.ql, lapack_ql, TALL, lambda *ys: ys[-1][..., ::-1, ::-1]),
    PIVOTED,
    PIVOTED.variant("wide", sizes=WIDE, thorough=["values"]),
    PIVOTED.variant("r", options={"mode": "r"} | POSITIVE, thorough=["values", "compile"]),
    MANY,
    MANY.variant("complete", draw=four_shapes, options={"mode": "complete"}),
    GEQRF,
    GEQRF.variant("square", sizes=SQUARE),  # its last real reflector is absent
    GEQRF.variant("wide", sizes=WIDE, thorough=["values", "compile"]),
    PRODUCT,
    PRODUCT.variant("fewer", sizes=TALL | {"j": 2}, thorough=["values"]),
    APPLY,
    APPLY.variant(
        "adjoint", sizes=APPLY.sizes | WIDE, options={"adjoint": True}, thorough=["compile"]
    ),
    APPLY.variant("right", draw=from_the_right, sizes=APPLY.sizes | WIDE, options={"left": False}),
    APPLY.variant(
        "right-adjoint",
        draw=from_the_right,
        options={"left": False, "adjoint": True},
        thorough=["values"],
    ),
    PULLBACK,
    PUSHFORWARD,
    UPDATE,
    UPDATE.variant(
        "vectors",
        draw=lambda random, m, n: factors(random, m, n) | {"u": random(m), "v": random(n) / 2},
        sizes=SQUARE,
        unbatched=["u", "v"],
    ),
    INSERT,
    INSERT.variant(
        "columns",
        draw=lambda random, m, n, j: factors(random, m, n) | {"u": random(m, j)},
        sizes={"m": 7, "n": 2, "j": 2},
        options={"which": "col"} | POSITIVE,
        empty=["j"],
    ),
    INSERT.variant(
        "r",
        draw=lambda random, n, j: {"r": factors(random, n, n)["r"], "u": random(j, n)},
        sizes={"n": 3, "j": 2},
        reference=lambda r, u, positive: lapack_qr(np.vstack([np.triu(r), u]), "r", positive),
        call=lambda r, u, **options: diffqr.qr_insert(
            None, Triangular(r, upper=True), u, 0, **options
        ),
        runs=1,
        reads={"r": np.triu},
        thorough=["structured_operands", "complex_derivatives", "compile"],
    ),
    DELETE,
    DELETE.variant(
        "columns", options={"which": "col", "count": 2} | POSITIVE, empty=[], thorough=["compile"]
    ),
]
