"""solve_triangular on singular systems."""

import numpy as np
import pytest

import diffqr
from tests.support.references import assert_close, gaussian, triangle


@pytest.mark.parametrize("batch", [2, 12])
def test_a_zero_pivot_spoils_only_its_own_system(lib, batch):
    t, b = np.triu(triangle((batch, 3, 3))), gaussian((batch, 3, 2))
    t[0, 1, 1] = 0
    x = lib.call(diffqr.solve_triangular, t, b, upper=True)
    assert not np.isfinite(x[0]).all()
    assert_close(x[1:], np.linalg.solve(t[1:], b[1:]))
