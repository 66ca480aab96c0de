"""What the contract does not say of the values of eigh and eigvalsh."""

import numpy as np
import pytest

import diffqr
from diffqr.cli.bench.works.eigh import _accuracy as gate
from tests.support.references import adjoint, assert_close, gaussian, lapack_eigh, widen

ALL_ROUTES = pytest.mark.routes("portable", "core", "auto")


def hermitian(shape, dtype="float64"):
    u = gaussian(shape, dtype)
    return u + adjoint(u)


def is_as_exact_as_its_framework(lib, a, w, v):
    """All that the portable route promises on a GPU, where the solver is not LAPACK's."""
    if not lib.on_gpu or lib.route != "portable":
        return False
    stack = widen(a.reshape(-1, *a.shape[-2:])[:2048])
    own = (np.concatenate([stack, stack]) / abs(stack).max()).astype(a.dtype)[-2048:]
    limit = 4 * max(gate.errors(own, *lib.call(lib.xp.linalg.eigh, own)))
    return max(gate.errors(a, w, v)) <= limit


@ALL_ROUTES
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("n", [10, 40])
def test_values_alone_beside_entries_whose_squares_are_subnormal(lib, dtype, n):
    """LAPACK's own solver for them is far off for some such matrices."""
    count, rng = 4 if lib.uses_core and not lib.on_gpu else 300, np.random.default_rng(0)
    grades = float(np.finfo(dtype).smallest_normal) ** rng.uniform(0.1, 0.55, (count, n, 1))
    a = gaussian((count, n, n), dtype) * grades * grades.mT
    a[np.arange(count), rng.integers(n, size=count)] += gaussian((count, n), seed=1)
    a = (a + adjoint(a)).astype(dtype)
    if n == 10:  # a spoilt neighbour sends the batch another way
        a[-1, 1, 0] = np.nan
    found, expected = lib.call(diffqr.eigvalsh, a)[:-1], np.linalg.eigh(widen(a[:-1]))[0]
    if lib.on_gpu and lib.route == "portable":  # cuSOLVER may fail, which must show in all values
        converged = ~np.isnan(found).all(axis=-1)
        found, expected = found[converged], expected[converged]
    assert len(found) > 0
    assert_close(found, expected, 64, axes=-1)


@ALL_ROUTES
def test_nan_on_the_diagonal_gives_nan_values(lib):
    assert np.isnan(lib.call(diffqr.eigvalsh, np.diag([np.nan, 1]))).all()


@ALL_ROUTES
def test_a_bad_matrix_spoils_itself_alone(lib):
    faults = [(0, 0, np.nan), (3, 3, np.inf), (2, 1, -np.inf), (3, 0, complex(0, np.nan))]
    a = hermitian((len(faults) + 1, 4, 4), "complex128")
    expected = lapack_eigh(a[-1])
    a[-1, 1, 1] = complex(a[-1, 1, 1].real, np.nan)  # which is not read
    for k, (i, j, value) in enumerate(faults):
        a[k, i, j] = value
    for found, right in zip(lib.call(diffqr.eigh, a), expected, strict=True):
        assert np.isnan(found[:-1]).all()
        assert_close(found[-1], right)


@ALL_ROUTES
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_every_family_passes_the_gate(lib, dtype):
    a = gate.mixed_batch(np.random.default_rng(0), 7, dtype)
    parts = a.view(a.real.dtype)
    parts[abs(parts) < np.finfo(dtype).smallest_normal] = 0  # as XLA reads them on a CPU
    for name, *problem in zip(gate.FAMILIES, a, *lib.call(diffqr.eigh, a), strict=True):
        assert gate.passes(*problem) or is_as_exact_as_its_framework(lib, *problem), name


@ALL_ROUTES
@pytest.mark.libraries("numpy", "torch", "cupy", "torch-cuda")
@pytest.mark.parametrize("upper", [False, True])
def test_finite_numbers_that_are_not_read_change_nothing(lib, upper):
    a = hermitian((2, 4, 4), "complex128")
    noise = np.tril(np.full((4, 4), 1e200 + 3j), -1)
    found = lib.call(diffqr.eigh, a + (noise if upper else noise.T) + 5j * np.eye(4), upper=upper)
    for y, right in zip(found, lapack_eigh(a), strict=True):
        assert_close(y, right)


@ALL_ROUTES
def test_symmetric_problems_have_the_same_vectors_everywhere(lib):
    """In each vector of a chain, two entries tie for the largest."""
    a = (2 * np.eye(4) - np.eye(4, k=1) - np.eye(4, k=-1)).astype("complex128")
    expected = np.sin(np.outer(range(1, 5), range(1, 5)) * np.pi / 5) * 0.4**0.5 * [1, 1, 1, -1]
    assert_close(lib.call(diffqr.eigh, a)[1], expected)


@pytest.mark.libraries("torch-cuda", "cupy", "jax-cuda")
@pytest.mark.parametrize(("batch", "n"), [(2**20, 3), (2**16, 8)])
def test_a_huge_batch_runs_on_a_gpu(lib, batch, n):
    a = hermitian((batch, n, n), "float32")
    w, v = lib.call(diffqr.eigh, a)
    assert max(gate.errors(a, w, v)) <= gate.FLOOR or is_as_exact_as_its_framework(lib, a, w, v)


@pytest.mark.libraries("numpy", "torch")
@pytest.mark.routes("portable")
def test_a_solver_that_fails_spoils_that_matrix_alone(lib, monkeypatch):
    linalg = (
        lib.torch.linalg
        if hasattr(lib, "torch")
        else diffqr.backends.find_backend(np.ones(1)).xp.linalg
    )
    own = linalg.eigh

    def failing(stack):
        if (stack[..., 0, 0] < 0).any():
            raise linalg.LinAlgError("did not converge")
        return own(stack)

    monkeypatch.setattr(linalg, "eigh", failing)
    a = hermitian((2, 3, 4, 4))
    a[..., 0, 0] = 1
    a[1, 1, 0, 0] = -1
    for found, right in zip(lib.call(diffqr.eigh, a), lapack_eigh(a), strict=True):
        assert np.isnan(found[1, 1]).all()
        found[1, 1] = right[1, 1]
        assert_close(found, right)


@pytest.mark.libraries("numpy", "strict", "torch", "jax", "cupy")
@pytest.mark.routes("portable")
def test_a_diagonal_is_sorted_and_fails_as_a_whole(lib):
    d = np.array([[3.0, -1, 2], [1, np.inf, 0]])
    w, v = lib.call(lambda d: diffqr.eigh(diffqr.Diagonal(d)), d)
    np.testing.assert_array_equal(w, [[-1, 2, 3], [np.nan] * 3])
    np.testing.assert_array_equal(v, [np.eye(3)[:, [1, 2, 0]], np.full((3, 3), np.nan)])
    signs = lib.call(
        lambda d: diffqr.hermitian_function(diffqr.Diagonal(d), lambda w: w > 0).data, d
    )
    np.testing.assert_array_equal(signs, [[1, 0, 1], [np.nan] * 3])
    lowest = diffqr.grad(lambda d: diffqr.eigvalsh(diffqr.Diagonal(d))[0])
    np.testing.assert_array_equal(lib.call(lowest, d[0]), [0, 1, 0])


def test_a_diagonal_is_never_made_dense():
    d = diffqr.Diagonal(np.arange(10**6, 0, -1.0))
    assert diffqr.eigvalsh(d)[0] == 1 and diffqr.hermitian_function(d, np.sqrt).data[0] == 1000


def test_a_triangular_operand_names_its_side():
    a = hermitian((3, 3), "complex128")
    t = diffqr.Triangular(np.triu(a), upper=True)
    assert_close(diffqr.eigvalsh(t), np.linalg.eigvalsh(a))
    assert_close(diffqr.hermitian_function(t, np.square), a @ a)
    with pytest.raises(ValueError, match=r"eigh: x is a Triangular .* contradicts"):
        diffqr.eigh(t, upper=False)
