"""Determinants."""

from typing import Generic, NamedTuple

from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.lu._conjugated import call_unconjugated
from diffqr.frontend.structured._diagonals import diagonal_column, is_triangular
from diffqr.ops import Array, Arrays, Scope
from diffqr.ops.lu._determinants import DET, DIAGONAL_DET, SLOGDET


class SlogdetResult(NamedTuple, Generic[A]):
    """The determinant is ``sign * exp(logabsdet)``.

    Examples
    --------
    >>> import diffqr
    >>> float(diffqr.slogdet([[-2]]).sign)
    -1.0
    """

    sign: A
    logabsdet: A


def _multiply(scope: Scope, column: Array) -> Arrays:
    return scope.apply(DIAGONAL_DET, (column[..., 0],))


def det(x: Operand[A], /) -> A:
    """Find each determinant by LU, guarded against the growth of its entries.

    Parameters
    ----------
    x : array, shape (..., n, n)
        Of a `Diagonal` or a `Triangular`, only the diagonal is read.

    Returns
    -------
    det : array, shape (...)
        It is 0 at an exactly zero pivot. It leaves the range of floats only if the true value
        does, which `slogdet` avoids.

    Notes
    -----
    The gradient is the matrix of cofactors. It and the second derivative are right at any rank.
    Higher ones are inf or NaN at an exactly zero pivot.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.grad(diffqr.det)(np.array([[1.0, 2.0], [2.0, 4.0]]))
    array([[ 4., -2.],
           [-2.,  1.]])
    """
    if is_triangular(x):
        return diagonal_column("det", x).apply_locally(_multiply, [((), "working")])[0]
    return call_unconjugated("det", DET, (x,))[0]


def _combine(scope: Scope, signs: Array, logarithms: Array) -> Arrays:
    xp = scope.xp
    return xp.prod(signs, axis=-2)[..., 0], xp.sum(logarithms, axis=-2)[..., 0]


def slogdet(x: Operand[A], /) -> SlogdetResult[A]:
    """Find the sign of each determinant, and the logarithm of its magnitude.

    Parameters
    ----------
    x : array, shape (..., n, n)
        Of a `Diagonal` or a `Triangular`, only the diagonal is read.

    Returns
    -------
    sign : array, shape (...)
        Of magnitude 1, or 0 at an exactly zero pivot.
    logabsdet : real array, shape (...)
        It is -inf where the sign is 0.

    Notes
    -----
    Derivatives of every order exist wherever the sign is not 0. No small pivot is masked.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> sign, logabsdet = diffqr.slogdet(np.array([[0.0, 2.0], [4.0, 0.0]]))
    >>> float(sign * np.exp(logabsdet).round(12))
    -8.0
    """
    if not is_triangular(x):
        return SlogdetResult(*call_unconjugated("slogdet", SLOGDET, (x,)))
    operands = diagonal_column("slogdet", x)
    by_entry = operands.run(SLOGDET, (operands.arrays[0][..., None],))
    operands.arrays = [y[..., None] for y in by_entry]
    return SlogdetResult(*operands.apply_locally(_combine, [((), "working"), ((), "real")]))
