"""The Cholesky recipes on the emulator, the CPU's kernels and the GPU."""

import numpy as np
import pytest

from diffqr import core
from diffqr.core.cuda.cholesky import factor
from tests.support import cholesky as checks
from tests.support.emulator import HOPPER, Emulator
from tests.support.machines import (
    DTYPES,
    Machine,
    cases,
    cuda_program,
    every_kernel,
    machine,
    toy_limits,
)

ON_GPU = [(301, 3), (131, 8), (9, 12), (5, 31), (3, 64), (3, 100), (2, 129), (40, 300), (1, 700)]
# The emulator builds each kernel that it runs, so the larger teams take one dtype each.
SIZES = cases(
    toy=[(131, 3), (3, 7), (5, 13), (1, 41), (3, 35)],
    host=[(1, 1), (37, 4), (35, 9), (17, 70)],
    gpu=ON_GPU,
    sm_86=[(3, 100), (2, 300)],
)
LARGER_TEAMS = [(30, "float32"), (50, "complex64"), (70, "complex128"), (140, "float64")]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "shape"), SIZES)
class TestEverySize:
    def test_every_family_passes_the_gate(self, name, shape, dtype):
        checks.check_families(machine(name, dtype), shape[1], dtype)

    def test_one_triangle_is_read_in_any_layout(self, name, shape, dtype):
        checks.check_layouts(machine(name, dtype), *shape, dtype)

    def test_a_bad_matrix_spoils_itself_alone(self, name, shape, dtype):
        checks.check_bad_matrices(machine(name, dtype), shape[1], dtype)

    def test_the_pullback_is_the_formulas(self, name, shape, dtype):
        checks.check_pullback(machine(name, dtype), *shape, dtype)

    @pytest.mark.parametrize("count", [1, 4, 11])
    def test_the_solve_and_its_pullback_are_lapacks(self, name, shape, count, dtype):
        checks.check_solve_and_pullback(machine(name, dtype), *shape, count, dtype)


@pytest.mark.parametrize(("n", "dtype"), LARGER_TEAMS)
def test_the_larger_teams(n, dtype):
    emulator = machine("emulator", dtype)
    checks.check_families(emulator, n, dtype, ["graded", "updates under half an ulp"])
    checks.check_pullback(emulator, 1, n, dtype)
    checks.check_solve_and_pullback(emulator, 2, n, 2, dtype)


@pytest.mark.parametrize("multiprocessors", [1, 64], ids=["many", "few"])
def test_several_stretches_and_products_in_pieces(monkeypatch, multiprocessors):
    monkeypatch.setattr(factor, "_STRETCH", 3)
    monkeypatch.setattr(factor, "_DEPTH", 2)
    toy = Machine(Emulator(toy_limits("float32")._replace(multiprocessors=multiprocessors)), np)
    checks.check_layouts(toy, 1, 70, "float32")
    checks.check_bad_matrices(toy, 53, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_overlapped_panels_repeat_their_bits(dtype):
    a = checks.definite((1,), 1500, dtype)
    first, *others = (checks.factor_on(machine("gpu", dtype), a) for _ in range(3))
    checks.assert_factors_pass(a, first)
    assert all(c.tobytes() == first.tobytes() for c in others)


@pytest.mark.parametrize("limits", [HOPPER, HOPPER._replace(shared_bytes=99 * 1024, cluster=1)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_problems_use_precompiled_kernels_and_a_bounded_workspace(dtype, limits):
    known, rng = set(every_kernel(limits, dtype)), np.random.default_rng(0)
    for sizes in np.exp(rng.uniform(0, np.log([1000, 2000, 50]), (25, 3))):
        batch, n, count = map(int, sizes)
        c, b = core.Layout.dense((batch, n, n)), core.Layout.dense((batch, n, count))
        for op, layouts in {
            "cholesky": [c, c],
            "cholesky_pullback": [c, c, c],
            "cholesky_solve": [c, b, b],
            "cholesky_solve_pullback": [c, b, b, c, b],
        }.items():
            plan = cuda_program(limits, op, dtype, layouts, upper=False)
            assert {step.kernel for step in plan.steps} - {None} <= known
            assert plan.workspace <= batch * n * max(n, count) * np.dtype(dtype).itemsize + 2**26
