"""The CPU's kernels of eigh, in each instruction set."""

import numpy as np
import pytest

from diffqr.cli.bench.works.eigh import _accuracy as gate
from tests.support.machines import DTYPES, INSTRUCTION_SETS, machine
from tests.support.references import (
    adjoint,
    assert_matrices_close,
    difference,
    gaussian,
    lapack_eigh,
    widen,
)

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("name", INSTRUCTION_SETS),
]


def decompose(name, a, upper=False, op="eigh"):
    outputs = [a.shape, (a.shape[:-1], a.real.dtype.name)][op != "eigh" :]
    return machine(name, a.dtype.name).run(op, [a], outputs, upper=upper)[::-1]


@pytest.mark.parametrize("n", [1, 2, 3, 8, 13, 32])
def test_every_family_passes_the_gate(name, dtype, n):
    a = gate.mixed_batch(np.random.default_rng(n), n, dtype)
    w, v = decompose(name, np.tril(a))
    for family, *problem in zip(gate.FAMILIES, a, w, v, strict=True):
        assert gate.passes(*problem), family
    np.testing.assert_array_equal(decompose(name, np.triu(a), True, "eigvalsh")[0], w)


def test_the_bits_of_a_matrix_do_not_depend_on_its_neighbours(name, dtype):
    a = gate.mixed_batch(np.random.default_rng(0), 6, dtype)
    a[1, 2, 1] = np.nan
    together = decompose(name, a)
    assert all(np.isnan(y[1]).all() for y in together)
    for k in {*range(len(a))} - {1}:
        for y, alone in zip(together, decompose(name, a[[k, k]]), strict=True):
            assert y[k].tobytes() == alone[0].tobytes()


def test_the_small_values_of_a_graded_definite_matrix_keep_their_digits(name, dtype):
    a = np.zeros((2, 3, 3), dtype)
    a[:, 0, 0], a[:, 1:, 1:] = 1, 1e-20 * (1 + np.eye(2))
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(decompose(name, a)[0], [[1e-20, 3e-20, 1]] * 2, rtol=8 * eps)


@pytest.mark.parametrize(("batch", "n"), [(1, 5), (37, 3), (18, 11)])
@pytest.mark.parametrize("used", ["v", "w", "vw"])
def test_the_pullback_matches_finite_differences(name, dtype, batch, n, used):
    u, dx, v_bar = gaussian((3, batch, n, n), dtype)
    a, dx = widen((u + adjoint(u)) / 4) + np.diag(np.arange(n)), widen(dx + adjoint(dx))
    (w, v), w_bar = lapack_eigh(a), v_bar.real[:, 0].copy()
    given = [v_bar if "v" in used else None, w_bar if "w" in used else None]

    def loss(s):
        pairs = zip(given, lapack_eigh(a + s * dx)[::-1], strict=True)
        return sum((c.conj() * y).real.reshape(batch, -1).sum(1) for c, y in pairs if c is not None)

    factors = v.astype(dtype), w.astype(w_bar.dtype)
    (g,) = machine(name, dtype).run("eigh_pullback", [*factors, *given], [a.shape], rtol=0.0)
    assert_matrices_close(g, adjoint(g), 0)
    miss = (g.conj() * dx).real.sum((1, 2)) - difference(loss)
    assert (abs(miss) <= max(64 * np.finfo(dtype).eps, 1e-7) * abs(g * dx).sum((1, 2))).all()
