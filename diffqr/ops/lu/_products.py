"""Products of many numbers, with no overflow or underflow along the way.

A number is held as a mantissa and an exponent of two. Exponents are constant, whole floats.
"""

import math
from typing import Any

from diffqr.ops._matrices import column_scales, is_complex
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays


def times_power(xp: Any, x: Array, exponents: Array) -> Array:
    """``x * 2**exponents``, exactly. The exponents have at least one axis."""
    info = xp.finfo(exponents.dtype)
    most = -math.log2(float(info.smallest_normal) / float(info.eps)) - 1
    for _ in range(3):  # which span all the floats
        # On CuPy, the namespace's clip would wait for the device.
        step = xp.where(exponents > most, most, xp.where(exponents < -most, -most, exponents))
        scaled = x * column_scales(xp, 1.5 * 2.0 ** step[..., None, :])[..., 0, :]
        # A complex product would make NaN of an infinity.
        x = xp.where(xp.isinf(x), x, scaled) if is_complex(xp, x) else scaled
        exponents = exponents - step
    return x


def split(scope: Scope, x: Array) -> Arrays:
    """Mantissas and exponents, such that each run of mantissas has a product near 1, or 0."""
    xp = scope.xp
    size = xp.abs(scope.library.stop_gradient(x))
    logarithms = xp.log2(xp.where((size > 0) & (size < xp.inf), size, 1.0))
    whole = xp.round(logarithms)
    drift = xp.round(xp.cumulative_sum(logarithms - whole, axis=-1, include_initial=True))
    exponents = whole + (drift[..., 1:] - drift[..., :-1])
    return times_power(xp, x, -exponents), exponents


def multiply_runs(xp: Any, x: Array) -> Array:
    """The product along the last axis, which stays, by a tree of neighbours.

    A library's own product may take any order, and its derivative may wait for the device.
    """
    if x.shape[-1] == 0:
        return xp.sum(x, axis=-1, keepdims=True) + 1
    while x.shape[-1] > 1:
        if x.shape[-1] % 2:
            x = xp.concat([x, xp.ones_like(x[..., :1])], axis=-1)
        x = x[..., ::2] * x[..., 1::2]
    return x


def scaled_product(scope: Scope, x: Array) -> Arrays:
    """The mantissa and the exponent of the product along the last axis, which stays."""
    mantissas, exponents = split(scope, x)
    return multiply_runs(scope.xp, mantissas), scope.xp.sum(exponents, axis=-1, keepdims=True)


def product(scope: Scope, x: Array) -> Array:
    """The product along the last axis. A zero has no sign."""
    return (times_power(scope.xp, *scaled_product(scope, x)) + 0.0)[..., 0]


def _others(xp: Any, x: Array) -> Array:
    """For each entry the product of the rest, down the tree of `multiply_runs`."""
    if (n := x.shape[-1]) < 2:
        return xp.ones_like(x)
    if n % 2:
        x = xp.concat([x, xp.ones_like(x[..., :1])], axis=-1)
    outside = _others(xp, x[..., ::2] * x[..., 1::2])
    both = xp.stack([outside * x[..., 1::2], outside * x[..., ::2]], axis=-1)
    return xp.reshape(both, x.shape)[..., :n]


def products_but_one(scope: Scope, x: Array) -> Array:
    """The product of all entries but the i-th. Its derivatives hold at zeros too."""
    xp, (mantissas, exponents) = scope.xp, split(scope, x)
    rest = xp.sum(exponents, axis=-1, keepdims=True) - exponents
    return times_power(xp, _others(xp, mantissas), rest)


def products_but_two(scope: Scope, x: Array) -> Array:
    """The product of all entries but the i-th and the j-th."""
    xp, zero = scope.xp, x == 0
    mantissas, exponents = split(scope, xp.where(zero, 1.0, x))
    zeros = xp.astype(zero, exponents.dtype)

    def without(terms: Array) -> Array:
        return (xp.sum(terms, axis=-1, keepdims=True) - terms)[..., None] - terms[..., None, :]

    rest = (multiply_runs(xp, mantissas) / mantissas)[..., None] / mantissas[..., None, :]
    return xp.where(without(zeros) > 0, 0.0, times_power(xp, rest, without(exponents)))
