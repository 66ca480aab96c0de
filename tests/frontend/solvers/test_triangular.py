"""The values of solve_triangular."""

import numpy as np
import pytest

import diffqr
from tests.support.references import assert_close, gaussian, triangle, widen


@pytest.mark.parametrize(
    ("upper", "left", "unit", "dtype"),
    [
        (True, True, False, "float32"),
        (False, True, True, "float64"),
        (True, False, True, "complex64"),
        (False, False, False, "complex128"),
    ],
)
def test_only_the_named_triangle_is_read(lib, upper, left, unit, dtype):
    t = triangle((2, 5, 5), dtype)
    b = gaussian((2, 5, 3) if left else (2, 3, 5), dtype, seed=1)
    read = np.tri(5, k=-unit, dtype=bool)
    read = read.T if upper else read
    options = {"upper": upper, "left": left, "unit_diagonal": unit}
    with lib.expect_runs(1):
        x = lib.call(diffqr.solve_triangular, np.where(read, t, np.nan), b, **options)
    inverse = np.linalg.inv(np.where(read, widen(t), 0) + unit * np.eye(5))
    assert x.dtype == dtype
    assert_close(x, inverse @ b if left else b @ inverse)


@pytest.mark.parametrize("left", [True, False])
def test_one_axis_makes_a_vector(lib, left):
    t, b = np.triu(triangle((3, 3, 3))), gaussian((3,))
    x = lib.call(diffqr.solve_triangular, t, b, upper=True, left=left)
    assert_close(x, np.linalg.inv(t) @ b if left else b @ np.linalg.inv(t))


def test_batch_axes_broadcast(lib):
    t, b = np.triu(triangle((3, 1, 3, 3))), gaussian((4, 3, 2))
    assert_close(lib.call(diffqr.solve_triangular, t, b, upper=True), np.linalg.inv(t) @ b)


@pytest.mark.parametrize("batch", [2, 12])
def test_a_zero_pivot_spoils_only_its_own_system(lib, batch):
    t, b = np.triu(triangle((batch, 3, 3))), gaussian((batch, 3, 2))
    t[0, 1, 1] = 0
    x = lib.call(diffqr.solve_triangular, t, b, upper=True)
    assert not np.isfinite(x[0]).all()
    assert_close(x[1:], np.linalg.solve(t[1:], b[1:]))


@pytest.mark.parametrize(("t", "b"), [((0, 0), (0, 2)), ((3, 3), (3, 0)), ((3, 3), (0, 3, 2))])
def test_empty_systems(lib, t, b):
    assert lib.call(diffqr.solve_triangular, np.ones(t), np.ones(b), upper=False).shape == b
