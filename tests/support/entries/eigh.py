"""The Hermitian eigendecomposition, and functions of a Hermitian matrix."""

import numpy as np

import diffqr
from tests.support.contract import Entry, Misfit
from tests.support.references import adjoint, lapack_eigh


def spaced(random, n):
    """Its eigenvalues lie apart, and out of order along the diagonal."""
    u = random(n, n)
    return {"x": (u + adjoint(u)) / 8 + np.diag(np.roll(np.arange(n), 1) - 1.0)}


def has_real_anchors(w, v, **_):
    assert not np.take_along_axis(v, np.argmax(abs(v), axis=-2, keepdims=True), -2).imag.any()


def entry(function, reference, *others, **fields):
    return Entry(
        function,
        spaced,
        {"n": 4},
        reference,
        reads={"x": np.tril},
        hermitian=["x"],
        misfits=[Misfit([(4, 3), *others], message="must be square")],
        **fields,
    )


def applying(f):
    return lambda x, **options: diffqr.hermitian_function(x, f, **options)


def resolvent(x, upper=False):
    """Of the matrix's square, so that it is smooth everywhere."""
    part = np.triu(x, 1) if upper else np.tril(x, -1)
    x, one = part + adjoint(part) + np.diag(np.diag(x).real), np.eye(len(x))
    return np.linalg.solve(x @ x + 4 * one, x + one)


EIGH = entry(diffqr.eigh, lapack_eigh, verify=has_real_anchors, gradient_runs=2)
EIGVALSH = entry(diffqr.eigvalsh, lambda x, upper=False: lapack_eigh(x, upper)[0], gradient_runs=2)
FUNCTION = entry(
    diffqr.hermitian_function,
    resolvent,
    abs,
    call=applying(lambda w: (w + 1) / (w * w + 4)),
    runs=None,
    gaps={"export": "torch traces the slopes of f by forward mode alone, which fixes the shapes"},
    keeps=(diffqr.Diagonal,),
)

UPPER = {"options": {"upper": True}, "reads": {"x": np.triu}}
ENTRIES = [
    EIGH,
    EIGH.variant("upper", thorough=["structured_operands"], **UPPER),
    EIGVALSH,
    FUNCTION,
    FUNCTION.variant("upper", **UPPER),
]
