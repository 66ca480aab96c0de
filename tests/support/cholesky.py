"""Checks of the Cholesky recipes on any `Machine`, against LAPACK in double precision."""

import numpy as np

from diffqr.cli.bench.works.cholesky import _accuracy as gate
from tests.support.references import adjoint, assert_matrices_close, gaussian, widen


def definite(batch, n, dtype, seed=0):
    """Well-conditioned Hermitian matrices."""
    u = gaussian((*batch, n, n), np.result_type(dtype, "float64"), seed)
    return (u @ adjoint(u) / max(n, 1) + np.eye(n)).astype(dtype)


def only_lower(a):
    """NaN wherever a reader of the lower triangle must not look."""
    return np.where(np.tri(a.shape[-1], dtype=bool), a, np.nan)


def _oriented(upper, by_columns=False):
    """From lower triangles to the operands of that side, lying by rows or by columns."""

    def orient(a):
        a = adjoint(a) if upper else a
        return np.ascontiguousarray(a.mT).mT if by_columns else np.ascontiguousarray(a)

    return orient


def factor_on(machine, a, upper=False, by_columns=False, conj=False):
    """The lower factors of `a`, found in the given way."""
    x = _oriented(upper, by_columns)(only_lower(a.conj() if conj else a))
    (c,) = machine.run("cholesky", [x], [a.shape], conj, upper=upper)
    return adjoint(c) if upper else c


def assert_factors_pass(a, c):
    found = gate.error(a, c)
    assert found <= gate.FLOOR or found <= gate.limit(a), (found, gate.limit(a))


def check_families(machine, n, dtype, families=tuple(gate.FAMILIES)):
    """Each family passes by itself."""
    rng = np.random.default_rng(n)
    a = np.stack([gate.FAMILIES[name](rng, n, np.dtype(dtype)) for name in families]).astype(dtype)
    for name, x, c in zip(families, a, factor_on(machine, a), strict=True):
        found = gate.error(x, c)
        assert found <= gate.FLOOR or found <= gate.limit(x), (name, found, gate.limit(x))


def check_layouts(machine, batch, n, dtype):
    a = definite((batch,), n, dtype)
    for way in {}, {"upper": True}, {"by_columns": True, "conj": True}:
        assert_factors_pass(a, factor_on(machine, a, **way))


def check_bad_matrices(machine, n, dtype):
    """Each is NaN throughout, and its neighbours keep their bits."""
    last, middle = n - 1, n // 2
    faults = [(0, 0, 0), (last, last, -1), (middle, middle, np.inf), (last, last, np.inf)]
    faults += [(last, 0, np.nan), (last, max(last - 1, 0), -np.inf)]
    a = definite((len(faults) + 2,), n, dtype)
    good = factor_on(machine, a)
    for x, (i, j, value) in zip(a[1:], faults, strict=False):
        x[i, j] = value
    c = factor_on(machine, a)
    assert np.isnan(c[1:-1]).all()
    assert c[[0, -1]].tobytes() == good[[0, -1]].tobytes()


def check_pullback(machine, batch, n, dtype):
    c = np.linalg.cholesky(definite((batch,), n, dtype))
    c_bar = gaussian(c.shape, dtype, 1)
    inner, inverse = adjoint(widen(c)) @ np.tril(c_bar), np.linalg.inv(widen(c))
    half = adjoint(inverse) @ (np.tril(inner) + np.tril(inner, -1)) @ inverse / 4
    for upper in False, True:
        inputs = [_oriented(upper, i)(only_lower(x)) for i, x in enumerate((c, c_bar))]
        (g,) = machine.run("cholesky_pullback", inputs, [c.shape], upper=upper)
        assert_matrices_close(g, half + adjoint(half), 32)
        np.testing.assert_array_equal(g, adjoint(g))


def check_solve_and_pullback(machine, batch, n, count, dtype):
    """The solution and its pullback, for a triangle whose diagonal need not be real."""
    c = np.linalg.cholesky(definite((batch,), n, dtype))
    c = c * np.sign(gaussian((batch, 1, n), dtype, 3))
    b, x_bar = (gaussian((batch, n, count), dtype, seed) for seed in (1, 2))
    a = widen(c) @ adjoint(widen(c))
    x, b_bar = np.linalg.solve(a, b), np.linalg.solve(a, x_bar)
    c_bar = -np.tril((b_bar @ adjoint(x) + x @ adjoint(b_bar)) @ c)
    for upper in False, True:
        t = _oriented(upper)(only_lower(c))
        found = machine.run("cholesky_solve", [t, b], [b.shape], upper=upper)
        shapes = [c.shape, b.shape]
        found += machine.run("cholesky_solve_pullback", [t, b, x_bar], shapes, upper=upper)
        for actual, expected in zip(found, (x, _oriented(upper)(c_bar), b_bar), strict=True):
            assert_matrices_close(actual, expected, 64)
