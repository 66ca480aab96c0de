"""Triangles that are solved in strips, against SciPy in double precision."""

import copy

import numpy as np
import pytest
import scipy.linalg

from diffqr.core.cuda.blas.triangular import solve_right
from tests.support.machines import DTYPES, Machine, cases, machine
from tests.support.references import assert_close, gaussian, widen


def solve(program, t, s, inverse, x, *, conjugate, upper):
    t, s, inverse = (
        v.conj() if flag else v for v, flag in zip((t, s, inverse), conjugate, strict=True)
    )
    solve_right(program, x, t, s, upper=upper, inverse=inverse)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "shape"),
    cases(
        emulator=[(1, 5, 33), (1, 40, 100), (8, 70, 66)],
        gpu=[(1, 5, 33), (1, 40, 100), (8, 70, 66), (3, 1000, 128), (2, 300, 300)],
        sm_86=[(3, 1000, 128)],
    ),
)
def test_given_reciprocals_stand_for_the_diagonal(name, shape, dtype):
    """With one multiprocessor, a block of the larger batches solves several tiles of rows."""
    usual = machine(name, dtype)
    target = copy.copy(usual.target)
    target.limits = target.limits._replace(multiprocessors=1)
    batch, _, n = shape
    t, s = gaussian((batch, n, n), dtype) / n, gaussian(shape, dtype, 1)
    inverse = 1 + gaussian((batch, 1, n), dtype, 2) / 8
    inverse[:, :, 20] = 0
    for upper, conjugate in (True, (True, False, False)), (False, (False, True, True)):
        part = np.tri(n, k=-1, dtype=bool).T if upper else np.tri(n, k=-1, dtype=bool)
        inputs = [np.where(part, t, np.nan), s if upper else s.mT.copy().mT, inverse]
        options = {"conjugate": conjugate, "upper": upper}
        (x,) = Machine(target, usual.xp).run(solve, inputs, [shape], **options)
        off, b, d = (
            widen(y.conj() if c else y)
            for y, c in zip((t * part, s, inverse), conjugate, strict=True)
        )
        # X = (S - X T) D, where T is without its diagonal.
        expected = [
            scipy.linalg.solve((np.eye(n) + off[i] * d[i]).T, (b[i] * d[i]).T).T
            for i in range(batch)
        ]
        assert_close(x, np.stack(expected), 16)
        assert not x[:, :, 20].any()
