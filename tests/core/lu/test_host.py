"""LU's kernels for the CPU, in each instruction set."""

import numpy as np
import pytest

from tests.support import lu
from tests.support.machines import DTYPES, INSTRUCTION_SETS, machine


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(params=INSTRUCTION_SETS)
def run(request, dtype):
    index = "int32" if request.param == "AVX2" else "int64"
    return lu.on_machine(machine(request.param, dtype), index)


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (9, 5), (6, 14), (30, 30)], ids=str)
def test_the_factors_pass_the_gate(run, dtype, shape):
    lu.check_gate(run, *shape, dtype)


@pytest.mark.parametrize(("batch", "n", "count"), [(1, 7, 1), (37, 3, 2), (18, 17, 5), (2, 1, 3)])
def test_systems_inverses_and_determinants(run, dtype, batch, n, count):
    lu.check_solve(run, batch, n, count, dtype)
    lu.check_lu_solve(run, batch, n, count, dtype)
    lu.check_inverse_and_determinants(run, batch, n, dtype)
    lu.check_inverse_pullback(run, batch, n, dtype)


@pytest.mark.parametrize("n", [2, 5, 50])
def test_hard_matrices(run, dtype, n):
    lu.check_scales(run, n, dtype)
    lu.check_singular(run, n, dtype)
    lu.check_not_finite(run, n, dtype)


@pytest.mark.parametrize("n", [9, 40])
def test_growth_costs_no_accuracy(run, dtype, n):
    lu.check_growth(run, n, dtype)


def test_one_matrix_alone_is_guarded_too(dtype):
    run = lu.on_machine(machine("baseline", dtype))
    for a in lu.growing(150, dtype):
        lu.assert_backward_stable(a, run("inv", a)[0], np.eye(150), 16)
    assert run("det_cofactors", np.eye(50, k=1, dtype=dtype))[0][-1, 0] == -1


def test_empty_axes(run, dtype):
    lu.check_empty(run, dtype)
