"""Cholesky's accuracy gate: hard inputs, the error of a factor, and its limit.

A factor passes when ``max |C C^H - A|_ij / sqrt(A_ii A_jj)`` is at most
``max(16 eps, 4 x LAPACK's)``.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from array_api_compat import array_namespace

from diffqr.cli.bench.works.qr._accuracy import FAMILIES as QR_FAMILIES
from diffqr.cli.bench.works.qr._accuracy import FLOOR, split_residual, widen

Family = Callable[[np.random.Generator, int, np.dtype], np.ndarray]
"""Draws one n x n matrix in double precision, which stays definite when rounded to the dtype."""


def _gaussian(rng: np.random.Generator, m: int, n: int, dtype: np.dtype) -> np.ndarray:
    return QR_FAMILIES["dense"](rng, m, n, np.result_type(dtype, np.float64))


def _damped(rank: Callable[[int], int], damping: Callable[[int, float], float]) -> Family:
    def family(rng: np.random.Generator, n: int, dtype: np.dtype) -> np.ndarray:
        u = _gaussian(rng, n, rank(n), dtype)
        return u @ u.conj().T / rank(n) + damping(n, float(np.finfo(dtype).eps)) * np.eye(n)

    return family


_dense = _damped(lambda n: 2 * n, lambda n, eps: 0.01)


def _conditioned(power: float) -> Family:
    def family(rng: np.random.Generator, n: int, dtype: np.dtype) -> np.ndarray:
        q = np.linalg.qr(_gaussian(rng, n, n, dtype)).Q
        return (q * np.geomspace(1, float(np.finfo(dtype).eps) ** power, n)) @ q.conj().T

    return family


def _scaled(scales: Callable[[int, float], Any]) -> Family:
    """D A D. `scales` is given n, and a number whose square is near the top of the range."""

    def family(rng: np.random.Generator, n: int, dtype: np.dtype) -> np.ndarray:
        d = np.broadcast_to(scales(n, float(np.finfo(dtype).max) ** 0.5 / 64), n)
        return _dense(rng, n, dtype) * d * d[:, None]

    return family


def _equal_entries(size: Callable[[float], float]) -> Family:
    return lambda rng, n, dtype: np.eye(n) + size(float(np.finfo(dtype).eps))


FAMILIES: dict[str, Family] = {
    "dense": _dense,
    "graded": _scaled(lambda n, top: np.geomspace(1e8, 1e-8, n)),
    "rising": _scaled(lambda n, top: np.geomspace(1e-8, 1e8, n)),
    "tiny": _scaled(lambda n, top: 1 / top),
    "subnormal products": _scaled(lambda n, top: 1 / top / 16),
    "huge": _scaled(lambda n, top: top),
    "tiny and huge rows": _scaled(lambda n, top: top ** (np.arange(n) % 3 - 1.0)),
    "rank 1, barely damped": _damped(lambda n: 1, lambda n, eps: 256 * n**0.5 * eps),
    "low rank, barely damped": _damped(lambda n: n // 8 + 1, lambda n, eps: 256 * n**0.5 * eps),
    "low rank, heavily damped": _damped(lambda n: n // 8 + 1, lambda n, eps: eps**-0.5),
    "condition eps^-0.5": _conditioned(0.5),
    "condition eps^-0.8": _conditioned(0.8),
    "diagonal": lambda rng, n, dtype: np.diag(rng.uniform(0.5, 2, n)),
    "second difference": lambda rng, n, dtype: 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1),
    "equal entries": _equal_entries(lambda eps: 1.0),
    "updates under half an ulp": _equal_entries(lambda eps: 0.49 * eps**0.5),
}


def mixed_batch(rng: np.random.Generator, n: int, dtype: Any) -> np.ndarray:
    """One matrix of each family, stacked in the order of `FAMILIES`."""
    return np.stack([f(rng, n, np.dtype(dtype)).astype(dtype) for f in FAMILIES.values()])


def error(a: Any, c: Any) -> float:
    """The worst over a stack of lower factors, in eps, measured on the arrays' own device.

    It is inf unless `c` is finite and triangular, with a positive diagonal.
    """
    xp = array_namespace(a, c)
    pivots, precision = xp.linalg.diagonal(c), xp.finfo(a.dtype)
    is_positive = (xp.real(pivots) > 0) & (pivots == xp.real(pivots))
    if not xp.all(xp.isfinite(c)) or xp.any(xp.triu(c, k=1) != 0) or not xp.all(is_positive):
        return math.inf
    a, c = widen(a), widen(c)
    # A power of two brings each row of C to a norm under 1 exactly.
    norms = xp.sqrt(xp.real(xp.linalg.diagonal(a)))[..., None]
    scale = xp.frexp(norms)[0] / norms
    a, c, norms = a * scale * scale.mT, c * scale, norms * scale
    adjoint = xp.conj(c).mT
    miss = split_residual(c, adjoint, a) if precision.bits == 64 else c @ adjoint - a
    return float(xp.max(xp.tril(xp.abs(miss)) / (norms * norms.mT))) / float(precision.eps)


def limit(a: np.ndarray) -> float:
    """The largest `error` that passes the gate for the stack `a`, by both of LAPACK's drivers."""
    potrf, found = scipy.linalg.get_lapack_funcs("potrf", (a,)), [FLOOR]
    for x in a.reshape(-1, *a.shape[-2:]):
        found += [4 * error(x, c) for c in (potrf(x, lower=True)[0], potrf(x.T)[0].T)]
    # A reference that fails outright must not let every result through.
    return max(filter(math.isfinite, found))
