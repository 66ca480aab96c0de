"""Solving triangular systems."""

from diffqr import ops
from diffqr.frontend._operands import Operands
from diffqr.frontend._options import flag
from diffqr.ops import Array


def solve_triangular(
    t: Array,
    b: Array,
    /,
    *,
    upper: bool | None = None,
    left: bool = True,
    unit_diagonal: bool | None = None,
) -> Array:
    """Solve ``t @ x = b``, or ``x @ t = b``, for triangular `t`.

    Parameters
    ----------
    t : array, shape (..., n, n)
        Only one triangle is read.
    b : array, shape (..., n, l), or (..., l, n) if not `left`, or (n,)
        It is a vector only if it has exactly one axis.
    upper : bool
        Which triangle to read. Required.
    left : bool
        Whether `t` stands to the left of the unknown.
    unit_diagonal : bool, optional
        Take the diagonal for ones, without reading it.

    Returns
    -------
    x : array shaped like `b`, with the batch axes of both

    Notes
    -----
    A zero on the diagonal gives inf or NaN in that system's solution, and never raises.
    Elsewhere derivatives of every order exist; those in the part of `t` not read are zero.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> t = np.array([[2.0, 1.0], [0.0, 4.0]])
    >>> diffqr.solve_triangular(t, np.array([4.0, 8.0]), upper=True)
    array([1., 2.])
    """
    function = "solve_triangular"
    options = (
        flag(function, "upper", upper),
        flag(function, "left", left),
        unit_diagonal is not None and flag(function, "unit_diagonal", unit_diagonal),
        False,
    )
    operands = Operands(function, ("t", "b"), (t, b))
    operands.require_matrix(0)
    t, b = operands.arrays
    n, is_vector = t.shape[-1], b.ndim == 1
    if t.shape[-2] != n:
        raise operands.misfit("t must be square")
    if b.ndim == 0 or b.shape[-2 if left and not is_vector else -1] != n:
        shape = "(..., n, l)" if left else "(..., l, n)"
        raise operands.misfit(f"for t of shape (..., n, n), b must be {shape} or (n,)")
    if is_vector:
        operands.broadcast((2, 1))
        b = operands.arrays[1]
        operands.arrays[1] = b[..., None] if left else b[..., None, :]
    else:
        operands.broadcast((2, 2))
    (x,) = operands.apply(ops.SOLVE_TRIANGULAR, options)
    if is_vector:
        return x[..., 0] if left else x[..., 0, :]
    return x
