"""Functions of a matrix. They stand here because their derivatives need that of the user's `f`."""

from collections.abc import Callable
from typing import Any

from diffqr.autodiff._arrays import find_engine
from diffqr.autodiff._engine import Engine, Unary
from diffqr.autodiff._invocation import describe
from diffqr.autodiff._transforms import require_function
from diffqr.backends import find_backend
from diffqr.frontend._form import backend_of, is_complex
from diffqr.frontend.checks._operands import Operands
from diffqr.frontend.checks._triangles import side
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.eigh._eigh import as_read, unsorted_spectrum
from diffqr.frontend.structured._classes import Diagonal
from diffqr.frontend.structured._diagonals import diagonal_column
from diffqr.frontend.svd._factors import Factors
from diffqr.ops import Array
from diffqr.ops._threshold import EPS
from diffqr.ops.eigh._function import HERMITIAN_FUNCTION
from diffqr.ops.eigh._op import EIGH
from diffqr.ops.svd._function import SINGULAR_FUNCTION

_HERMITIAN = "hermitian_function"
_SINGULAR = "singular_function"
_VALUES = {_HERMITIAN: "eigenvalue", _SINGULAR: "singular value"}
_EPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, **EPS}


def _values(function: str, f: Unary, w: Array) -> Array:
    """``f(w)``, checked. It may have more batch axes than `w`."""
    y = f(w * 1)  # a copy, to which it may write
    if find_backend(y) is None:
        raise TypeError(f"{function}: f must return an array, got {describe(y)}.")
    Operands(function, ("x", "f(w)"), (w, y), promote=False)  # of one library, on one device
    pairs = [(y.shape[-i], w.shape[-i]) for i in range(1, min(y.ndim, w.ndim) + 1)]
    if y.ndim < w.ndim or y.shape[-1] != w.shape[-1] or any([j not in (1, i) for i, j in pairs]):
        raise ValueError(
            f"{function}: f must act on each {_VALUES[function]}, and keep their shape "
            f"{tuple(w.shape)}, got {describe(y)}."
        )
    return y


def _engine(w: Array) -> Engine | None:
    name = backend_of(w).name
    if name == "DTensor":
        from diffqr.autodiff import _torch

        return _torch.ENGINE
    return None if name == "dask" else find_engine(w)


def _slope_engine(w: Array, values: Array) -> Engine | None:
    """The engine that finds ``f'(w)``, or None if no derivative will read it."""
    engine = _engine(w)
    floating = "float" in (name := backend_of(w).dtype_name(values.dtype)) or "complex" in name
    return engine if engine is not None and floating and engine.may_vary(w) else None


def _like(w: Array, values: Array) -> Array:
    return w if w.shape == values.shape else backend_of(w).broadcast(w, values.shape)


def _slopes(engine: Engine | None, f: Unary, w: Array, values: Array) -> Array:
    """``f'(w)``, or zeros where no derivative will read it."""
    if engine is None:
        return backend_of(values).xp.zeros_like(values)
    return engine.slopes(lambda z: f(z * 1), _like(w, values))


def _from_the_right(f: Unary, s: Array, values: Array) -> tuple[Array, Array]:
    """`values`, which is ``f(s)``, and the slopes, both with the slope from the right at s = 0.

    No singular value is negative, so a kink there, as in ``clip(s, 0, c)``, is none of the matrix
    function. But autodiff gives it the mean of the two sides, or zero.
    """
    engine = _slope_engine(s, values)
    slopes = _slopes(engine, f, s, values)
    if engine is None or is_complex(values):
        return values, slopes
    backend, s = backend_of(s), _like(s, values)
    xp, limits, at_zero = backend.xp, backend.xp.finfo(s.dtype), s == 0
    tiny = 1024 * float(limits.smallest_normal)  # so that f may scale it
    with backend.quiet():
        beside = xp.where(at_zero, xp.full_like(s, tiny), s)
        right = backend.stop_gradient(_slopes(engine, f, beside, values))
        secant = backend.stop_gradient(f(beside * 1)) / tiny
        jump = right - backend.stop_gradient(slopes)
        # The slope at zero itself stands for an f that underflows, or is as steep as a root.
        straight = xp.abs(right - secant) <= float(limits.eps) ** 0.5 * xp.abs(right)
    jump = xp.where(at_zero & straight & xp.isfinite(jump), jump, xp.zeros_like(s))
    tangent_alone = jump * xp.where(at_zero, s, xp.zeros_like(s))
    return values + backend.cast(tangent_alone, values.dtype), slopes + jump


def _eps(*arrays: Array) -> float:
    """That of the least precise."""
    return max([_EPS.get(backend_of(a).dtype_name(a.dtype), EPS["float64"]) for a in arrays])


def _rounded(operands: Operands, y: Array) -> Array:
    """`y` in the half precision of the operand, if it has that. No complex dtype does."""
    backend = backend_of(y)
    is_half = operands.dtype is not None and backend.dtype_name(y.dtype) == "float32"
    return backend.cast(y, operands.dtype) if is_half else y


def _of_diagonal(x: Diagonal, f: Unary) -> Any:
    operands = diagonal_column(_HERMITIAN, x)
    w = unsorted_spectrum(operands)
    both = Operands(_HERMITIAN, ("x", "f(w)"), (operands.arrays[0], _values(_HERMITIAN, f, w)))
    xp, y = both.backend.xp, both.arrays[1]
    failed = xp.broadcast_to(xp.isnan(w), y.shape) if w.ndim < y.ndim else xp.isnan(w)
    return Diagonal(_rounded(operands, xp.where(failed, xp.nan, y)))


def hermitian_function(
    x: Operand[A], f: Callable[[Any], Any], /, *, upper: bool | None = None
) -> A:
    """Apply `f` to the eigenvalues of each Hermitian matrix: ``V @ diag(f(w)) @ V^H``.

    Parameters
    ----------
    x : array, shape (..., n, n)
        Only one triangle is read, and of the diagonal only the real part.
    f : function
        Elementwise, of a real array of shape (..., n). Its result may be complex. It may close over
        parameters that are differentiated, and that broadcast against the batch axes. It is called
        a second time where `x` may be differentiated. Nothing checks that it is elementwise.
    upper : bool, optional
        As for `eigh`.

    Returns
    -------
    y : array, shape (..., n, n)
        Complex if `x` or the result of `f` is. A `Diagonal` gives a `Diagonal`.

    Notes
    -----
    The first derivative, in `x` and in the parameters, is exact at equal eigenvalues too, wherever
    `f` has one. Higher derivatives in `x` are exact at distinct eigenvalues. A matrix with NaN or
    inf where it is read gives all NaN.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> xp = diffqr.array_namespace(np.ones(1))
    >>> diffqr.grad(lambda x: diffqr.hermitian_function(x, xp.log)[0, 1])(2 * np.eye(2))
    array([[0.  , 0.25],
           [0.25, 0.  ]])
    """
    require_function(_HERMITIAN, f)
    options = side(_HERMITIAN, "x", x, upper), None
    if isinstance(x, Diagonal):
        return _of_diagonal(x, f)
    operands = Operands(_HERMITIAN, ("x",), (as_read(x),))
    operands.fit(EIGH, options)
    v, w = operands.run(EIGH, operands.arrays, options)
    values = _values(_HERMITIAN, f, w)
    inputs = operands.arrays[0], v, w, values, _slopes(_slope_engine(w, values), f, w, values)
    parts = Operands(
        _HERMITIAN, ("x", "v", "w", "f(w)", "f'(w)"), inputs, HERMITIAN_FUNCTION.inputs
    )
    return _rounded(operands, parts.apply(HERMITIAN_FUNCTION, (_eps(w, values),))[0])


def singular_function(x: Operand[A], f: Callable[[Any], Any], /) -> A:
    """Apply `f` to the singular values of each matrix: ``U @ diag(f(S)) @ Vh``.

    Parameters
    ----------
    x : array, shape (..., m, n)
    f : function
        Elementwise and real, of an array of shape (..., min(m, n)), with ``f(0) = 0``. It may close
        over parameters that are differentiated, and that broadcast against the batch axes. It is
        called three more times where `x` may be differentiated.

    Returns
    -------
    y : array, shape (..., m, n)
        A `Diagonal` gives a `Diagonal`.

    Notes
    -----
    The first derivative, in `x` and in the parameters, is exact at equal and at zero values too,
    wherever `f` has one; at zero, that from the right counts. Higher derivatives in `x` are exact
    at distinct values that are not zero. A matrix with NaN or inf gives all NaN.

    Examples
    --------
    Shrinking the values is the proximal step of the nuclear norm:

    >>> import numpy as np, diffqr
    >>> diffqr.singular_function(np.array([[0.0, 3.0], [0.5, 0.0]]), lambda s: (s - 1).clip(0))
    array([[0., 2.],
           [0., 0.]])
    """
    require_function(_SINGULAR, f)
    factors = Factors(_SINGULAR, x)
    s = factors.values
    values, slopes = _from_the_right(f, s, _values(_SINGULAR, f, s))
    further = {"f(S)": values, "f'(S)": slopes}
    y = factors.combine(SINGULAR_FUNCTION, further, (_eps(s, values),))
    return factors.result(_rounded(factors.operands, y))
