"""The accuracy gate: hard inputs, the errors of a factorisation, and their limits.

A factorisation passes when its column error, ``max_j |(QR - A) e_j| / |A e_j|``, and its loss of
orthogonality, ``max |Q^H Q - I|``, are each at most ``max(16 eps, 4 x LAPACK's)``.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.linalg
from array_api_compat import array_namespace, device

FLOOR = 16.0
"""The error, in eps, that passes whatever LAPACK achieves."""

Family = Callable[[np.random.Generator, int, int, Any], np.ndarray]


def _dense(rng: np.random.Generator, m: int, n: int, dtype: Any) -> np.ndarray:
    a = rng.standard_normal((m, n))
    if np.dtype(dtype).kind == "c":
        return (a + 1j * rng.standard_normal((m, n))).astype(dtype)
    return a.astype(dtype)


def _from_dense(change: Callable[[np.ndarray], np.ndarray]) -> Family:
    return lambda rng, m, n, dtype: np.array(change(_dense(rng, m, n, dtype)), dtype, order="C")


def _conditioned(power: float) -> Family:
    """Singular values that fall geometrically from 1 to ``eps ** power``."""

    def family(rng: np.random.Generator, m: int, n: int, dtype: Any) -> np.ndarray:
        k, wide = min(m, n), np.result_type(dtype, np.float64)
        u, v = (np.linalg.qr(_dense(rng, rows, k, wide)).Q for rows in (m, n))
        values = np.geomspace(1, float(np.finfo(dtype).eps) ** power, k)
        return ((u * values) @ v.conj().T).astype(dtype)

    return family


def _grades(a: np.ndarray, axis: int) -> np.ndarray:
    return np.geomspace(1, float(np.finfo(a.dtype).eps) ** 2, a.shape[axis])


def _extreme(a: np.ndarray) -> float:
    return 1e30 if np.finfo(a.dtype).bits == 32 else 1e300


def _columns(a: np.ndarray) -> np.ndarray:
    return np.arange(a.shape[1])


FAMILIES: dict[str, Family] = {
    "dense": _dense,
    "graded rows": _from_dense(lambda a: a * _grades(a, 0)[:, None]),
    "rising rows": _from_dense(lambda a: a * _grades(a, 0)[::-1, None]),
    "graded columns": _from_dense(lambda a: a * _grades(a, 1)),
    "rising columns": _from_dense(lambda a: a * _grades(a, 1)[::-1]),
    "banded": _from_dense(lambda a: np.triu(np.tril(a, 2), -2)),
    "upper triangular": _from_dense(np.triu),
    "lower triangular": _from_dense(np.tril),
    "diagonal": _from_dense(lambda a: np.triu(np.tril(a))),
    "zero": _from_dense(np.zeros_like),
    "zero columns": _from_dense(lambda a: np.where(_columns(a) % 3 == 0, 0, a)),
    "duplicate columns": _from_dense(lambda a: a[:, _columns(a) // 2]),
    "nearly collinear columns": _from_dense(lambda a: a[:, :1] + 64 * np.finfo(a.dtype).eps * a),
    "identical rows": _from_dense(lambda a: np.broadcast_to(a[:1], a.shape)),
    "condition eps^-0.5": _conditioned(0.5),
    "condition eps^-1": _conditioned(1.0),
    "tiny": _from_dense(lambda a: a / _extreme(a)),
    "small": _from_dense(lambda a: a / _extreme(a) ** (2 / 3)),
    "large": _from_dense(lambda a: a * _extreme(a) ** (2 / 3)),
    "huge": _from_dense(lambda a: a * _extreme(a)),
    "tiny and huge columns": _from_dense(lambda a: a * _extreme(a) ** (_columns(a) % 3 - 1)),
}
"""Name -> ``family(rng, m, n, dtype)``, which draws one m x n matrix."""


def mixed_batch(rng: np.random.Generator, m: int, n: int, dtype: Any) -> np.ndarray:
    """One matrix of each family, stacked in the order of `FAMILIES`."""
    return np.stack([family(rng, m, n, dtype) for family in FAMILIES.values()])


def widen(x: Any) -> Any:
    """`x` in double precision."""
    xp = array_namespace(x)
    return xp.astype(x, xp.result_type(x.dtype, xp.float64), copy=False)


def split_residual(x: Any, y: Any, z: Any) -> Any:
    """``x @ y - z`` to far below the eps of double precision, from three ordinary products."""
    # The high parts are multiples of 2^-20, so their products are multiples of 2^-40. The rows of x
    # have norm 1 or less and the columns of y less than 2^13, so every partial sum fits in 53 bits
    # and the first product is exact. The other two are 2^-20 times smaller, as is their rounding.
    xp = array_namespace(x)
    shift = 1.5 * 2.0**32 * (1 + 1j if xp.isdtype(x.dtype, "complex floating") else 1)
    x_high, y_high = (x + shift) - shift, (y + shift) - shift
    return (x_high @ y_high - z) + (x_high @ (y - y_high) + (x - x_high) @ y)


def errors(a: Any, q: Any, r: Any) -> tuple[float, float]:
    """The column error and the loss of orthogonality, in eps, each the worst over the stack.

    The arrays belong to NumPy, torch or CuPy, and are measured on their own device. Both errors are
    inf if anything is not finite. The first is inf if R is not upper triangular, or if a zero
    column of `a` is not zero in R.
    """
    xp = array_namespace(a, q, r)
    if not all(xp.all(xp.isfinite(x)) for x in (a, q, r)):
        return math.inf, math.inf
    precision = xp.finfo(a.dtype)
    residual = split_residual if precision.bits == 64 else lambda x, y, z: x @ y - z
    a, q, r = widen(a), widen(q), widen(r)

    def worst(x: Any) -> float:
        value = float(xp.max(x)) / float(precision.eps) if math.prod(x.shape) else 0.0
        return math.inf if math.isnan(value) else value

    with np.errstate(all="ignore"):
        identity = xp.eye(q.shape[-1], dtype=q.dtype, device=device(q))
        orthogonality = worst(xp.abs(residual(xp.conj(q).mT, q, identity)))
        if math.prod(a.shape) == 0:
            return 0.0, orthogonality
        largest = xp.max(xp.abs(a), axis=-2, keepdims=True)
        if xp.any(xp.tril(r, k=-1) != 0) or xp.any((largest == 0) & (r != 0)):
            return math.inf, orthogonality
        # A power of two brings each column near 1 exactly, where its squares stay in range.
        largest = largest + 2.0**-1022
        scale = xp.frexp(largest)[0] / largest
        a, r = a * scale, r * scale
        size, miss = (xp.sum(xp.abs(x) ** 2, axis=-2) for x in (a, residual(q, r, a)))
        return worst(xp.sqrt(miss / (size + (size == 0)))), orthogonality


def _lapack_factors(a: np.ndarray, mode: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # SciPy, because numpy.linalg.qr computes single precision in double.
    yield scipy.linalg.qr(a, mode="full" if mode == "complete" else "economic")
    if importlib.util.find_spec("torch"):
        import torch

        q, r = torch.linalg.qr(torch.from_numpy(a.copy()), mode=mode)
        yield q.numpy(), r.numpy()


def limits(a: np.ndarray, *, mode: str = "reduced") -> tuple[float, float]:
    """The largest `errors` that pass the gate for the stack `a`, by the worst LAPACK at hand."""
    found = [errors(a, q, r) for q, r in _lapack_factors(a, mode)] if a.size else []
    # A reference that fails outright must not let every result through.
    found = [pair for pair in found if math.isfinite(sum(pair))]
    column, orthogonality = (max([FLOOR, *(4 * pair[i] for pair in found)]) for i in range(2))
    return column, orthogonality
