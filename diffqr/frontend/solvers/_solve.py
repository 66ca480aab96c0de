"""Square linear systems and determinants."""

from typing import Any, Generic, NamedTuple

from diffqr.frontend.checks._call import call
from diffqr.frontend.checks._operands import Operands
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.solvers._triangular import substitute
from diffqr.frontend.structured._algebra import Pair
from diffqr.frontend.structured._classes import Diagonal, Triangular
from diffqr.ops import Array, Arrays, Scope
from diffqr.ops.qr._reflectors import GEQRF
from diffqr.ops.qr._solve import SLOGDET, SOLVE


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


def solve(a: Operand[A], b: Operand[A], /) -> A:
    """Solve ``a @ x = b`` by QR.

    Parameters
    ----------
    a : array, shape (..., n, n)
        A `Diagonal` or a `Triangular` goes to `solve_triangular`.
    b : array, shape (..., n, l) or (n,)
        It is a vector only if it has exactly one axis.

    Returns
    -------
    x : array shaped like `b`, with the batch axes of both

    Notes
    -----
    An exactly zero pivot gives inf or NaN in that system's solution, and another singular system
    may give huge values. Neither raises. Elsewhere derivatives of every order exist.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.solve(np.array([[0.0, 2.0], [4.0, 0.0]]), np.array([2.0, 8.0]))
    array([2., 1.])
    """
    if isinstance(a, (Diagonal, Triangular)):  # torch 2.9 cannot compile isinstance of a union
        return substitute(Pair("solve", ("a", "b"), a, b), None, True, None)
    return call("solve", SOLVE, (a, b), (False,), remedy="For other shapes, use lstsq.")[0]


def _multiply_entries(scope: Scope, signs: Array, logarithms: Array) -> Arrays:
    return scope.xp.prod(signs, axis=-2), scope.xp.sum(logarithms, axis=-2)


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
    by_entry = isinstance(x, (Diagonal, Triangular)) and x.shape[-2] == x.shape[-1]
    operands = Operands("slogdet", ("x",), (Diagonal(x).data[..., None, None] if by_entry else x,))
    operands.require_matrix(0)
    scope, (x,) = operands.scope(), operands.arrays
    if x.shape[-2] != x.shape[-1]:
        raise operands.misfit("x must be square")
    packed = operands.run(GEQRF, (scope.library.stop_gradient(x),))
    sign, logarithm = operands.run(SLOGDET, (x, *packed))
    if by_entry:
        results: Any = [((1,), "working")] * 2
        sign, logarithm = operands.locally(_multiply_entries, (sign, logarithm), results)
    return SlogdetResult(
        operands.result(sign)[..., 0], operands.result(scope.xp.real(logarithm))[..., 0]
    )
