"""Matrices that break plain LU or plain QR, on every library and route."""

import numpy as np
import pytest

import diffqr
from diffqr.backends import find_backend
from diffqr.cli.bench.works.lu import _accuracy as gate
from diffqr.ops import OPS, Scope
from tests.support import lu
from tests.support.libraries import EAGER
from tests.support.machines import DTYPES
from tests.support.references import adjoint, assert_close, gaussian, widen

pytestmark = pytest.mark.routes("portable", "auto", "core")


def test_one_huge_row(lib):
    s = 1e8
    a, b = np.float32([[1, 1, 0], [1, 0, 1], [s, 2 * s, 3 * s]]), np.float32([3, 4, 14 * s])
    assert_close(lib.call(diffqr.solve, a, b), [1, 2, 3], 8)
    sign, logarithm = lib.call(diffqr.slogdet, a)
    assert sign == -1 and logarithm == pytest.approx(np.log(4 * s), rel=1e-6)


def test_boundary_values_by_penalty(lib):
    a, b = 2 * np.eye(10) - np.eye(10, k=1) - np.eye(10, k=-1), np.zeros(10)
    a[0, 0] = a[-1, -1] = b[-1] = 1e20
    assert_close(lib.call(diffqr.solve, a, b), np.linspace(0, 1, 10), 16)


@pytest.mark.libraries(*EAGER)
@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_units_cost_no_accuracy(lib, axis):
    rng = np.random.default_rng(axis)
    a, x = lu.pivoted((20, 6, 6), "float32"), gaussian((20, 6, 1), "float32")
    units = 2.0 ** rng.integers(-40, 40, (20, 6, 1))
    scaled = a * (units.mT if axis else units)
    b = a @ x * (1 if axis else units)
    found = lib.call(diffqr.solve, scaled.astype("float32"), b.astype("float32"))
    # Units of the rows choose the pivots, so the limit is that of LAPACK on the same system.
    lapack = [
        diffqr.lu_solve(*next(gate.lapack_factors(m)), v)
        for m, v in zip(scaled.astype("float32"), b.astype("float32"), strict=True)
    ]
    errors = [abs(y * (units if axis else 1) - x).max() for y in (found, np.stack(lapack))]
    assert errors[0] <= max(1e-5, 4 * errors[1]) < 1e-2


@pytest.mark.libraries("numpy", "torch")
@pytest.mark.routes("portable", "auto")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_subnormal_column_is_eliminated(lib, dtype):
    a, units = gaussian((5, 5), dtype), np.array([1, 2.0**-1030, 1, 1, 1])
    packed, p = lib.call(diffqr.lu_factor, a * units)
    expected, order = next(gate.lapack_factors(a))
    assert np.array_equal(p, order)
    assert_close(np.tril(packed, -1), np.tril(expected, -1), floor=1e-10)
    logarithm = lib.call(diffqr.slogdet, a * units)[1]
    assert logarithm == pytest.approx(np.linalg.slogdet(a).logabsdet - 1030 * np.log(2))


@pytest.mark.libraries("numpy", "torch", "strict", "torch-cuda")
@pytest.mark.parametrize("unit", [1, 1 + 1j])
def test_factors_that_overflow_give_no_finite_wrong_solution(lib, unit):
    a, x = unit * np.array([[1.0, 1], [-1, 1]]), np.array([0.5, 0.25])
    a = np.stack([1.2e308 / abs(unit) * a, a])
    huge, plain = lib.call(diffqr.solve, a, a @ x[:, None])[..., 0]
    assert np.isnan(huge).all() or np.allclose(huge, x)
    assert_close(plain, x)


@pytest.mark.libraries("jax")
@pytest.mark.routes("portable")
def test_a_pivot_whose_reciprocal_is_subnormal_still_eliminates(lib):
    logarithm = lib.call(diffqr.slogdet, np.float32([[1e38, 1], [1e38, 3]]))[1]
    assert logarithm == pytest.approx(np.log(2e38), rel=1e-6)


@pytest.mark.parametrize("triangular", [False, True])
@pytest.mark.parametrize(("unit", "dtype"), [(1e38, "float32"), (3e37 + 3e35j, "complex64")])
def test_a_pivot_whose_reciprocal_is_subnormal_still_divides(lib, triangular, unit, dtype):
    a, x = unit * np.array([[1, 0.2], [0 if triangular else 0.5, 0.9]]), np.array([[0.5], [0.25]])

    def f(a, b):
        return diffqr.solve_triangular(a, b, upper=True) if triangular else diffqr.solve(a, b)

    assert_close(lib.call(f, a.astype(dtype), (a @ x).astype(dtype)), x.astype(dtype))


def test_wilkinsons_matrix(lib):
    n = 40 if lib.uses_core and not lib.on_gpu else 150  # the emulator is slow
    a, x = gate.wilkinson(n, n, "float32"), gaussian((n,), "float32")
    assert_close(lib.call(diffqr.solve, a, (widen(a) @ x).astype("float32")), x, floor=1e-5)
    sign, logarithm = lib.call(diffqr.slogdet, a)
    assert sign == 1 and logarithm == pytest.approx((n - 1) * np.log(2), rel=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.libraries(*EAGER)
def test_growth_shows_in_any_units_and_spares_the_neighbours(lib, dtype):
    lu.check_growth(lu.on_library(lib), 24, dtype)


@pytest.mark.libraries("numpy", "cupy", "torch", "torch-cuda", "jax", "jax-cuda")
def test_gradients_are_guarded_too(lib):
    a, b = lu.growing(32, "float32")[1], gaussian((32, 1), "float32")
    xp = diffqr.array_namespace(lib.asarray(a))

    def loss(a, b):
        return xp.sum(diffqr.solve(a, b)) + diffqr.slogdet(a).logabsdet

    a_bar, b_bar = lib.call(lib.jit(diffqr.grad(loss, argnums=(0, 1))), a, b)
    inverse = np.linalg.pinv(widen(a))
    assert_close(b_bar, inverse.sum(axis=0)[:, None], 256)
    assert_close(a_bar, adjoint(inverse) - widen(b_bar) @ (inverse @ b).T, 256)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.libraries(*EAGER)
def test_singular_matrices_and_extreme_scales(lib, dtype):
    run = lu.on_library(lib)
    lu.check_singular(run, 6, dtype)
    lu.check_scales(run, 6, dtype)
    lu.check_not_finite(run, 6, dtype)
    lu.check_lu_solve(run, 3, 6, 2, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((7, 7), "float32"), ((40, 35), "complex64")], ids=str
)
@pytest.mark.routes("portable")
@pytest.mark.libraries("strict", "torch-cuda", "jax-cuda")
def test_elimination_in_array_operations_passes_the_gate(lib, shape, dtype):
    lu.check_gate(lu.on_library(lib), *shape, dtype)
    lu.check_gate(lu.on_library(lib), *shape[::-1], dtype)


@pytest.mark.routes("portable", "auto")
@pytest.mark.libraries("numpy", "strict")
@pytest.mark.parametrize("seed", range(12))
def test_any_family_and_size_gives_a_backward_stable_solution(lib, seed):
    rng = np.random.default_rng(seed)
    n, dtype = int(rng.integers(1, 20)), DTYPES[seed % 4]
    a = gate.mixed_batch(rng, n, n, dtype)
    units = np.abs(widen(a)).max(axis=-2, keepdims=True)
    a, units = (y[(units > 0).all(axis=(1, 2))] for y in (a, units))
    regular = np.linalg.cond(a / units) < 0.01 / np.finfo(dtype).eps
    a, units = a[regular], units[regular]
    b = (a / units @ gaussian((len(a), n, 2), dtype, seed)).astype(dtype)
    assert len(a) > 8
    lu.assert_backward_stable(a, lib.call(diffqr.solve, a, b), b, 16)
    sign, logarithm = lib.call(diffqr.slogdet, a)
    expected = np.linalg.slogdet(a / units)
    np.testing.assert_allclose(sign, expected.sign, atol=0.1)
    scaled = logarithm - np.log(units).sum(axis=(1, 2))
    np.testing.assert_allclose(scaled, expected.logabsdet, atol=0.1)


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch", "jax")
def test_the_forms_of_a_gpu_run_on_the_cpu_too(lib):
    def run(name, *inputs):
        def portable(*arrays):
            return OPS[name].portable(Scope(find_backend(arrays[0])), *arrays)

        return lib.call(lib.jit(portable), *inputs)

    lu.check_gate(run, 6, 6, "complex64")
    a = lu.growing(24, "complex64")
    lu.assert_backward_stable(a, run("inv", a)[0], np.eye(24), 16)


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy")
def test_numpy_solves_single_precision_in_double(lib):
    a = gate.FAMILIES["condition eps^-1"](np.random.default_rng(0), 12, 12, "complex64")
    b = a @ gaussian((12,), "complex64")
    x, (sign, logarithm) = lib.call(diffqr.solve, a, b), lib.call(diffqr.slogdet, a)
    assert (x.dtype, sign.dtype, logarithm.dtype) == (a.dtype, a.dtype, np.float32)
    assert_close(x, np.linalg.solve(widen(a), b), 2)
    assert_close(logarithm, np.linalg.slogdet(widen(a)).logabsdet, 2)
