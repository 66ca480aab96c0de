"""The derivatives of det at every rank, and its range."""

import itertools

import numpy as np
import pytest

import diffqr
from tests.support.libraries import AUTODIFF, EAGER
from tests.support.references import assert_close, gaussian

pytestmark = pytest.mark.routes("portable", "auto", "core")
DIFFERENTIATED = "numpy", "cupy", *AUTODIFF


def exact_derivatives(a, order):
    """det is linear in each row, so a derivative replaces rows by those of the identity."""
    n = len(a)
    result = np.zeros((n, n) * order, a.dtype)
    for rows in itertools.permutations(range(n), order):
        for columns in itertools.product(range(n), repeat=order):
            changed = a.copy()
            changed[list(rows)] = np.eye(n)[list(columns)]
            result[sum(zip(rows, columns, strict=True), ())] = np.linalg.det(changed)
    return result


def of_each_rank(n, dtype):
    left, right = gaussian((n, n), dtype).round(), gaussian((n, n), dtype, seed=1).round()
    return np.stack([*(left[:, :k] @ right[:k] for k in range(n + 1)), np.eye(n, k=1), np.eye(n)])


@pytest.mark.libraries(*DIFFERENTIATED)
def test_the_smallest_cases_are_exact(lib):
    gradient = diffqr.grad(diffqr.det)
    assert lib.call(gradient, np.array([[1.0, 2], [2, 4]])).tolist() == [[4, -2], [-2, 1]]
    hessian = lib.call(lib.jit(diffqr.jacobian(gradient)), np.eye(2))
    assert hessian.tolist() == exact_derivatives(np.eye(2), 2).tolist()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.libraries("numpy", "cupy", "torch", "torch-cuda")
def test_first_and_second_derivatives_at_each_rank(lib, dtype):
    a = of_each_rank(4, dtype).astype(dtype)
    change, xp = gaussian(a.shape, dtype, 2), diffqr.array_namespace(lib.asarray(a))
    gradient = diffqr.grad(lambda x: xp.sum(xp.real(diffqr.det(x))))
    first, second = lib.call(lambda x, dx: diffqr.jvp(gradient, (x,), (dx,)), a, change)
    assert_close(first.conj(), [exact_derivatives(x, 1) for x in a])
    expected = np.einsum("bijkl,bkl->bij", [exact_derivatives(x, 2) for x in a], change)
    assert_close(second.conj(), expected)


@pytest.mark.routes("auto")
@pytest.mark.libraries("numpy", "torch")
def test_a_third_derivative_is_right_or_else_not_finite(lib):
    a = np.stack([gaussian((3, 3)), np.eye(3), np.ones((3, 3)), np.diag([1.0, 1, 0])])
    second = diffqr.grad(lambda x: diffqr.grad(lambda x: diffqr.det(x).sum())(x)[:, 0, 0].sum())
    third = lib.call(diffqr.grad(lambda x: second(x)[:, 1, 1].sum()), a)
    assert_close(third[:2], [np.diag([0, 0, 1])] * 2)
    assert not np.isfinite(third[2:]).all(axis=(1, 2)).any()


@pytest.mark.libraries("numpy", "cupy", "torch", "torch-cuda")
def test_cofactors_outlive_a_determinant_that_leaves_the_range(lib):
    a = np.float32([np.diag([1e-30, 1e-30]), np.diag([1e30, 1e30]), [[1e-30, 1], [0, 1e-30]]])
    found = lib.call(diffqr.grad(lambda x: diffqr.det(x).sum()), a)
    np.testing.assert_allclose(found, a[:, ::-1, ::-1] * [[1, -1], [-1, 1]], rtol=1e-6)


@pytest.mark.routes("portable")
@pytest.mark.libraries(*EAGER)
def test_a_long_product_never_overflows_on_the_way(lib):
    v = np.float32([2**0.5] * 3000 + [2**-20] * 75)
    found = lib.call(lambda v: diffqr.det(diffqr.Diagonal(v)), v)
    assert found == pytest.approx(np.exp(np.log(v.astype(float)).sum()), rel=1e-3)


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "torch")
def test_the_gradient_of_a_diagonal_with_a_zero(lib):
    gradient = diffqr.grad(lambda v: diffqr.det(diffqr.Diagonal(v)))
    assert lib.call(gradient, np.array([2.0, 0, 3])).tolist() == [0, 6, 0]
    hessian = lib.call(diffqr.jacobian(gradient), np.array([2.0, 0, 0]))
    assert hessian.tolist() == [[0, 0, 0], [0, 0, 2], [0, 2, 0]]


@pytest.mark.routes("portable")
@pytest.mark.parametrize("v", [[1e-19, 1e-18, 1e-16], [100] * 20, [1e30j, -1e30]])
def test_those_of_a_diagonal_outlive_it_too(lib, v):
    v = np.array(v, "complex64" if np.iscomplexobj(v) else "float32")
    one, wide = np.ones((), v.dtype), v.astype("complex128")

    def both_modes(v, dv, one):
        def f(v):
            return diffqr.det(diffqr.Diagonal(v))

        return diffqr.jvp(f, (v,), (dv,))[1], *diffqr.vjp(f, v)[1](one)

    tangent, gradient = lib.call(lib.jit(both_modes), v, np.eye(len(v), dtype=v.dtype)[0], one)
    expected = wide.prod() / wide
    np.testing.assert_allclose(tangent, expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, expected.conj(), rtol=1e-5)


@pytest.mark.libraries("numpy", "torch")
@pytest.mark.routes("portable")
def test_the_determinant_of_a_diagonal_needs_no_matrix(lib):
    v = gaussian((200_001,))  # the matrix would take 320 GB

    def logarithm(v):
        return diffqr.slogdet(diffqr.Diagonal(v))[::-1]

    (value, sign), gradient = diffqr.value_and_grad(logarithm, has_aux=True)(lib.asarray(v))
    assert sign == np.sign(v).prod() and float(value) == pytest.approx(np.log(abs(v)).sum())
    assert_close(lib.to_numpy(gradient), 1 / v)


@pytest.mark.libraries("numpy")
@pytest.mark.routes("auto")
def test_the_numbers_of_one_structured_matrix_are_arrays(lib):
    a = gaussian((3, 3), "complex128")
    for x in diffqr.Adjoint(a), diffqr.Diagonal(a[0]), diffqr.Triangular(a, upper=True):
        assert {type(y) for y in (diffqr.det(x), *diffqr.slogdet(x))} == {np.ndarray}
