"""QR in LAPACK's packed form, and what can be done with its reflectors."""

from typing import Generic, NamedTuple

from diffqr.frontend._form import Stored
from diffqr.frontend.checks._call import call
from diffqr.frontend.checks._options import flag
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.qr._qr import apply_in_place
from diffqr.ops.qr._reflectors import APPLY_Q, GEQRF, HOUSEHOLDER_PRODUCT


class GeqrfResult(NamedTuple, Generic[A]):
    """R and the reflectors in one matrix, and the reflectors' coefficients.

    Examples
    --------
    >>> import diffqr
    >>> diffqr.geqrf([[3], [4]]).tau
    array([1.6])
    """

    H: A
    tau: A


def geqrf(x: Operand[A], /) -> GeqrfResult[A]:
    """Factor each matrix of `x`, leaving Q as a product of Householder reflectors.

    Parameters
    ----------
    x : array, shape (..., m, n)

    Returns
    -------
    H : array, shape (..., m, n)
        R on and above the diagonal. Column j below it continues the vector ``v_j``, which has a
        one at j and zeros before.
    tau : array, shape (..., min(m, n))
        Q is the product of the ``I - tau_j v_j v_j^H``, first to last. A column that needs no
        reflection has ``tau_j = 0``.

    Notes
    -----
    Derivatives of every order are exact where the first ``min(m, n)`` columns are independent.
    The packed form jumps where a column is already zero below its diagonal; there they are finite.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.geqrf(np.array([[3.0], [4.0]]))
    GeqrfResult(H=array([[-5. ],
           [ 0.5]]), tau=array([1.6]))
    """
    if isinstance(x, Stored):
        return GeqrfResult(*apply_in_place("geqrf", GEQRF, x))
    return GeqrfResult(*call("geqrf", GEQRF, (x,)))


def householder_product(h: Operand[A], tau: Operand[A], /) -> A:
    """Multiply reflectors out, to the first n columns of Q.

    Parameters
    ----------
    h : array, shape (..., m, n)
        As from `geqrf`, with ``m >= n``. Only its first j columns are read, below the diagonal.
    tau : array, shape (..., j)
        With ``j <= n``.

    Returns
    -------
    q : array, shape (..., m, n)

    Notes
    -----
    Derivatives of every order exist for any `h` and `tau`, zeros included.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.householder_product(*diffqr.geqrf(np.array([[3.0], [4.0]])))
    array([[-0.6],
           [-0.8]])
    """
    remedy = "If h is wide, pass h[..., :m]."
    return call("householder_product", HOUSEHOLDER_PRODUCT, (h, tau), remedy=remedy)[0]


def apply_q(
    h: Operand[A], tau: Operand[A], c: Operand[A], /, *, left: bool = True, adjoint: bool = False
) -> A:
    """Multiply `c` by the complete, m x m Q of some reflectors, without forming it.

    Parameters
    ----------
    h, tau : arrays, shapes (..., m, n) and (..., j)
        As from `geqrf`, with ``j <= min(m, n)``.
    c : array, shape (..., m, l), or (..., l, m) if not `left`
    left : bool
        Whether the product is ``Q @ c`` or ``c @ Q``.
    adjoint : bool
        Use ``Q^H`` for Q.

    Returns
    -------
    array shaped like `c`

    Notes
    -----
    Derivatives of every order exist for any `h` and `tau`, zeros included.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> x = np.array([[3.0], [4.0]])
    >>> np.allclose(diffqr.apply_q(*diffqr.geqrf(x), x, adjoint=True), [[-5], [0]])
    True
    """
    options = (flag("apply_q", "left", left), flag("apply_q", "adjoint", adjoint))
    return call("apply_q", APPLY_Q, (h, tau, c), options)[0]
