"""The checks that a result must pass before it is timed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

import diffqr
from diffqr.cli._frameworks import to_numpy
from diffqr.cli.bench.works.qr._accuracy import FLOOR, errors, limits, widen

# In eps. Rounding leaves less than ten on Gaussian input, and one TF32 product leaves thousands.
_PULLBACK_LIMIT = 64.0


class WrongResult(Exception):
    """A result is less accurate than it must be."""


def sample(arrays: Sequence[Any]) -> list[Any]:
    """The same 2 to 64 matrices of each stack, spread from its first to its last."""
    batch, m, n = arrays[0].shape
    count = min(batch, 64, max(2, 2**23 // (m * n)))
    chosen = np.linspace(0, batch - 1, count).round().astype(int).tolist()
    return [x[chosen] for x in arrays]


def _check_factors(x: Any, q: Any, r: Any) -> float:
    found = errors(x, q, r)
    if max(found) > FLOOR:
        allowed = limits(to_numpy(x)) if np.isfinite(found).all() else (FLOOR, FLOOR)
        if found[0] > allowed[0] or found[1] > allowed[1]:
            raise WrongResult(
                f"column error {found[0]:.3g} eps (limit {allowed[0]:.3g}), "
                f"orthogonality {found[1]:.3g} eps (limit {allowed[1]:.3g})"
            )
    return max(found)


def check_qr(x: Any) -> float:
    """The larger of the gate's two errors for `diffqr.qr`, in eps. Raises `WrongResult`."""
    return _check_factors(*sample([x, *diffqr.qr(x)]))


def check_geqrf(x: Any) -> float:
    """The same for `diffqr.geqrf`, with Q formed from its reflectors."""
    x, h, tau = sample([x, *diffqr.geqrf(x)])
    k = tau.shape[-1]
    q = diffqr.householder_product(h[..., :k], tau)
    return _check_factors(x, q, array_namespace(h).triu(h[..., :k, :]))


def check_pullback(*args: Any) -> float:
    """The distance of `diffqr.qr_pullback` from the portable route in double precision, in eps."""
    x_bar, *inputs = sample([diffqr.qr_pullback(*args), *args])
    with diffqr.use_core("never"):
        expected = diffqr.qr_pullback(*map(widen, inputs))
    # The rule ends in a solve with R^H, which magnifies rounding without bound as R nears singular.
    # Multiplying the difference by R^H undoes that, so one limit serves every matrix.
    xp, r = array_namespace(x_bar), widen(inputs[1])
    miss, size, r_size = (
        xp.sum(xp.abs(x) ** 2, axis=(1, 2))
        for x in ((x_bar - expected) @ xp.conj(r).mT, expected, r)
    )
    relative = float(xp.max(miss / (size * r_size / r.shape[-1]))) ** 0.5
    error = relative / float(xp.finfo(x_bar.dtype).eps)
    if not error <= _PULLBACK_LIMIT:
        raise WrongResult(f"{error:.3g} eps from the portable route (limit {_PULLBACK_LIMIT:.0f})")
    return error


CHECKS: dict[str, Any] = {"qr": check_qr, "pullback": check_pullback, "geqrf": check_geqrf}
