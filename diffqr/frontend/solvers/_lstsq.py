"""Linear systems, least squares and determinants."""

from numbers import Number
from typing import Generic, NamedTuple

from diffqr import ops
from diffqr.backends import current_route
from diffqr.frontend.checks._operands import Operands, rerun
from diffqr.frontend.checks._options import amount, flag, tolerance
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.solvers._triangular import substitute
from diffqr.frontend.structured._algebra import Pair
from diffqr.frontend.structured._classes import Diagonal, Triangular
from diffqr.frontend.structured._form import backend_of, is_complex
from diffqr.ops import Array, Arrays, Options, Scope


class LstsqResult(NamedTuple, Generic[A]):
    """The solution, the squared norm of each residual, and the rank.

    Examples
    --------
    >>> import diffqr
    >>> fit = diffqr.lstsq([[1], [1]], [1, 3])
    >>> fit.solution.round(12), float(fit.residuals.round(12)), int(fit.rank)
    (array([2.]), 2.0, 1)
    """

    solution: A
    residuals: A
    rank: Array


class SlogdetResult(NamedTuple, Generic[A]):
    """The determinant is ``sign * exp(logabsdet)``."""

    sign: A
    logabsdet: A


def _require_square(operands: Operands) -> None:
    operands.require_matrix(0)
    m, n = operands.arrays[0].shape[-2:]
    if m != n:
        remedy = "For other shapes, use lstsq." if operands.function == "solve" else ""
        raise operands.misfit(f"{operands.names[0]} must be square", remedy)


def _make_system(operands: Operands) -> bool:
    """Check a and b, and make matrices of b and of any damping. True if b was a vector."""
    operands.require_matrix(0)
    a, b = operands.arrays[:2]
    is_vector = b.ndim == 1
    if b.ndim == 0 or b.shape[-1 if is_vector else -2] != a.shape[-2]:
        raise operands.misfit(
            "for a of shape (..., m, n), b must be (..., m, l) or (m,)",
            "For a stack of vectors, pass b[..., None].",
        )
    damping = [x[..., None, None] for x in operands.arrays[2:]]
    operands.arrays = [a, b[:, None] if is_vector else b, *damping]
    operands.broadcast([2] * len(operands.arrays))
    return is_vector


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
    if outputs := rerun(ops.SOLVE, (a, b), (False,)):
        return outputs[0]
    operands = Operands("solve", ("a", "b"), (a, b))
    _require_square(operands)
    is_vector = _make_system(operands)
    (x,) = operands.apply(ops.SOLVE, (False,))
    return x[..., 0] if is_vector else x


def _damped(scope: Scope, a: Array, b: Array, damp: Array, options: Options) -> Arrays:
    """The outputs of the op for the damped system, with the residuals of the original."""
    xp, (*batch, m, n), k = scope.xp, a.shape, min(a.shape[-2:])
    ridge = xp.broadcast_to(ops.identity(scope, k, k, a) * damp, (*batch, k, k))
    if m < n:  # the shortest (x, y) with a x + damp y = b, which keeps the system small
        both, _, rank = scope.apply(ops.LSTSQ, (xp.concat([a, ridge], axis=-1), b), options)
        # Under heavy damping x is lost in the rounding of y, but it also equals (a / damp)^H y.
        weight = ops.identity(scope, 1, 1, a) * damp
        heavy = xp.all(xp.abs(a) < xp.abs(weight), axis=(-2, -1), keepdims=True)
        factors = a / xp.where(heavy, weight, 1.0), both[..., n:, :]
        x = xp.where(heavy, scope.apply(ops.MATMUL, factors, (True, False))[0], both[..., :n, :])
    else:  # Reflectors keep small rows accurate only if the large ones come first.
        zeros = ops.zeros(scope, (*batch, n, b.shape[-1]), b)
        system = xp.concat([ridge, a], axis=-2), xp.concat([zeros, b], axis=-2)
        x, _, rank = scope.apply(ops.LSTSQ, system, options)
    misses = scope.apply(ops.MATMUL, (a, x), (False, False))[0] - b
    # abs would lose the second derivative at a zero.
    parts = (xp.real(misses), xp.imag(misses)) if is_complex(misses) else (misses,)
    residuals = sum([xp.sum(part * part, axis=-2) for part in parts])
    return x, scope.library.cast(residuals, x.dtype), rank


def lstsq(
    a: Operand[A],
    b: Operand[A],
    /,
    *,
    damp: float | Array = 0.0,
    rtol: float | None = None,
    assume_full_rank: bool = False,
) -> LstsqResult[A]:
    """Find the shortest x that minimises ``|a @ x - b|^2 + damp^2 |x|^2``.

    Parameters
    ----------
    a : array, shape (..., m, n)
        Tall, square or wide, of any rank.
    b : array, shape (..., m, l) or (m,)
        It is a vector only if it has exactly one axis.
    damp : float, or array that broadcasts with the batch axes
        An array is an operand like the others, and has derivatives.
    rtol : float, optional
        With the columns scaled to equal norms, a pivot counts as zero unless it exceeds `rtol`
        times the first. The default is ``max(32, 8 sqrt(min(m, n))) * eps``.
    assume_full_rank : bool
        Skip the pivoting, and report a rank of ``min(m, n)``. If the rank is lower, the solution
        is huge or not finite.

    Returns
    -------
    solution : array, shape (..., n, l) or (..., n)
    residuals : real array, shape (..., l) or (...)
        ``|a @ x - b|^2`` for each right-hand side, at any shape and rank.
    rank : array of indices, shape (...)
        With damping, that of the damped system.

    Notes
    -----
    Derivatives hold the rank fixed. The solution jumps where the rank changes.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> x, _, rank = diffqr.lstsq([[1, 2], [2, 4], [3, 6]], [1, 2, 3])
    >>> x.round(12), int(rank)
    (array([0.2, 0.4]), 1)
    """
    options = tolerance("lstsq", "rtol", rtol), flag("lstsq", "assume_full_rank", assume_full_rank)
    if damp is None or isinstance(damp, (float, Number, str)):
        damp = amount("lstsq", "damp", damp)
        if not damp and (outputs := rerun(ops.LSTSQ, (a, b), options)):
            return _repeated_fit(a, assume_full_rank, *outputs)
        operands = Operands("lstsq", ("a", "b"), (a, b))
    else:
        operands = Operands("lstsq", ("a", "b", "damp"), (a, b, damp))
    is_vector = _make_system(operands)
    if not assume_full_rank:
        operands.require_countable_columns()
    a, b, *damping = operands.arrays
    operands.arrays[:2] = operands.backend.shorten(a, b, current_route())
    if damping or damp:
        shapes = ops.LSTSQ.shapes(a.shape[-2:], b.shape[-2:])
        arguments = (options,) if damping else (damp, options)
        x, residuals, rank = operands.locally(_damped, shapes, *arguments)
    else:
        x, residuals, rank = operands.run(ops.LSTSQ, options)
    scope = operands.scope()
    x, residuals = operands.result(x), operands.result(scope.xp.real(residuals))
    rank = ops.indices(scope, rank[..., 0])
    if is_vector:
        return LstsqResult(x[..., 0], residuals[..., 0], rank)
    return LstsqResult(x, residuals, rank)


def _repeated_fit(
    a: Array, full_rank: bool, x: Array, residuals: Array, rank: Array
) -> LstsqResult[Array]:
    """The result of a `rerun`, which is on one device and has no derivative."""
    backend, shape = backend_of(a), a.shape
    if full_rank:  # one step of the framework, in place of four
        dtype, device = backend.index_dtype(a), backend.device(a)
        rank = backend.xp.full(shape[:-2], min(shape[-2:]), dtype=dtype, device=device)
    else:
        rank = ops.indices(Scope(backend), rank[..., 0])
    return LstsqResult(x, residuals.real, rank)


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
    _require_square(operands)
    scope, (x,) = operands.scope(), operands.arrays
    packed = scope.apply(ops.GEQRF, (scope.library.stop_gradient(x),))
    sign, logarithm = scope.apply(ops.SLOGDET, (x, *packed))
    if by_entry:
        operands.arrays = [sign, logarithm]
        sign, logarithm = operands.locally(_multiply_entries, [(1,), (1,)])
    return SlogdetResult(
        operands.result(sign)[..., 0], operands.result(scope.xp.real(logarithm))[..., 0]
    )
