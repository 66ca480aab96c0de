"""LQ, RQ, QL, pivoting, updates and mixed shapes, against SciPy."""

import numpy as np
import pytest
import scipy.linalg

import diffqr
from tests.support.libraries import EAGER
from tests.support.references import adjoint, assert_close, gaussian, lapack_qr, widen

pytestmark = pytest.mark.costly
PROBLEMS = [((2, 5, 3), "float32"), ((3, 6), "complex128")]


def scipy_factors(name, a, mode):
    if name == "lq":
        return tuple(map(adjoint, lapack_qr(adjoint(a), mode)[::-1]))
    if name == "ql":
        return tuple(map(adjoint, scipy_factors("rq", adjoint(a), mode)[::-1]))
    return scipy.linalg.rq(widen(a), mode="full" if mode == "complete" else "economic")


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=str)
@pytest.mark.parametrize("name", ["lq", "rq", "ql"])
def test_relatives_have_lapacks_factors(lib, name, shape, dtype):
    a, function = gaussian(shape, dtype), getattr(diffqr, name)
    with lib.expect_runs(1):
        factors = lib.call(function, a, mode="complete")
    for factor, expected in zip(factors, scipy_factors(name, a, "complete"), strict=True):
        assert_close(factor, expected)
        assert min(factor.strides) > 0
    triangle = lib.call(function, a, mode=name.strip("q"), positive=True)
    assert_close(np.abs(triangle), np.abs(scipy_factors(name, a, "reduced")[name == "ql"]))
    corner = triangle if name == "lq" else triangle[..., ::-1, ::-1]
    assert (np.linalg.diagonal(corner).real > 0).all()


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=str)
def test_pivoting_has_lapacks_order_and_factors(lib, shape, dtype):
    a = gaussian(shape, dtype)
    with lib.expect_runs(1):
        q, r, p = lib.call(diffqr.qr_pivoted, a)
    expected = scipy.linalg.qr(widen(a), mode="economic", pivoting=True)
    assert p.dtype == np.int64 and p.tolist() == expected[2].tolist()
    assert_close(q, expected[0])
    assert_close(r, expected[1])
    r, p = lib.call(diffqr.qr_pivoted, a * 2.0**-90, mode="r", positive=True)
    assert_close(r * 2.0**90, lapack_qr(np.take_along_axis(a, p[..., None, :], -1), "r", True)[0])
    assert p.tolist() == expected[2].tolist()


def test_pivoting_breaks_ties_as_lapack_does_and_confines_nan(lib):
    a = np.stack([np.diag([1, 1, 2, 1]), np.zeros((4, 4)), np.full((4, 4), np.nan)])
    _, r, p = lib.call(diffqr.qr_pivoted, a.astype("float32"))
    assert p[:2].tolist() == [[2, 1, 0, 3], [0, 1, 2, 3]] and sorted(p[2]) == [0, 1, 2, 3]
    assert np.isfinite(r[:2]).all() and np.isnan(r[2]).any()


def assert_factors_like(result, expected):
    (q, r), (expected_q, expected_r) = result, expected
    assert (q.shape, r.shape) == (expected_q.shape, expected_r.shape)
    assert_close(q @ r, expected_q @ expected_r)
    assert_close(adjoint(q) @ q, np.eye(q.shape[-1]))
    assert_close(np.abs(r), np.abs(expected_r))
    assert (np.linalg.diagonal(r).real >= 0).all()


@pytest.mark.parametrize("mode", ["reduced", "complete"])
@pytest.mark.libraries(*EAGER)
def test_updates_agree_with_scipys(lib, mode):
    q, r = lapack_qr(gaussian((5, 3), "complex128"), mode)
    u, v = gaussian((5, 2), "complex128", 1), gaussian((3, 2), "complex128", 2)
    for u_, v_ in (u, v), (u[:, 0], v[:, 0]):
        result = lib.call(diffqr.qr_update, q, r, u_, v_, positive=True)
        assert_factors_like(result, scipy.linalg.qr_update(q, r, u_, v_))
    for new, index, which in (v.T, 5, "row"), (u[:, 0], -1, "col"):
        result = lib.call(
            lambda *xs, i=index, w=which: diffqr.qr_insert(*xs, i, which=w, positive=True),
            q,
            r,
            new,
        )
        assert_factors_like(result, scipy.linalg.qr_insert(q, r, new, index, which))
    for index, count, which in (1, 3, "row"), (-1, 1, "col"):
        options = {"count": count, "which": which, "positive": True}
        result = lib.call(lambda *xs, i=index, o=options: diffqr.qr_delete(*xs, i, **o), q, r)
        assert_factors_like(result, scipy.linalg.qr_delete(q, r, index, count, which))


@pytest.mark.parametrize("shape", [(4, 4), (2, 4), (6, 4), (70, 70)], ids=str)
@pytest.mark.libraries(*EAGER)
def test_rows_join_r_alone(lib, shape):
    r = (np.triu(gaussian(shape)) + 9 * np.eye(*shape)).astype("float32")
    u = gaussian((2, 3, shape[1]), "float32", seed=1)
    with lib.expect_runs(1):
        q, result = diffqr.qr_insert(None, lib.asarray(r), lib.asarray(u), 0, positive=True)
        result = lib.to_numpy(result)
    assert q is None
    assert_close(result, lapack_qr(np.concatenate([[r, r], u], axis=1), "r", True)[0])


@pytest.mark.parametrize(("mode", "calls"), [("reduced", 3), ("complete", 5), ("r", 3)])
@pytest.mark.libraries(*EAGER)
def test_many_equal_separate_calls(lib, mode, calls):
    shapes = [(5, 3), (2, 4, 4), (2, 7), (6, 3), (8, 8), (2, 4, 4), (4, 1)]
    arrays = [gaussian(shape, "complex128", seed) for seed, shape in enumerate(shapes)]
    arrays.append(gaussian((3, 3), "float32"))
    xs = [lib.asarray(a) for a in arrays]
    with lib.expect_runs(calls):
        results = diffqr.qr_many(iter(xs), mode=mode, positive=True)
        results = [[lib.to_numpy(y) for y in ([ys] if mode == "r" else ys)] for ys in results]
    for a, factors in zip(arrays, results, strict=True):
        for factor, expected in zip(factors, lapack_qr(a, mode, True), strict=True):
            assert factor.dtype == a.dtype
            assert_close(factor, expected)
    assert diffqr.qr_many([]) == []


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 3), (2, 3, 0)], ids=str)
@pytest.mark.libraries(*EAGER)
def test_empty_input(lib, shape):
    a, (batch, m, n), k = np.zeros(shape, "float32"), shape, min(shape[1:])
    for function in diffqr.rq, diffqr.qr_pivoted:
        results = lib.call(function, a)
        assert [y.shape for y in results[:2]] == [(batch, m, k), (batch, k, n)]
    assert results[2].tolist() == [list(range(n))] * batch
    _, (q, r) = diffqr.qr_many(
        [lib.asarray(np.float32([[1]])), lib.asarray(np.ones((m, n), "float32"))]
    )
    assert (q.shape, r.shape) == ((m, k), (k, n))


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
def test_half_precision_leaves_indices_exact(lib):
    x = lib.astype(lib.asarray(np.arange(1.0, 301)[None] == 300), "bfloat16")
    q, r, p = diffqr.qr_pivoted(x)
    assert q.dtype == r.dtype == x.dtype and p[0] == 299
    solution, residuals, rank = diffqr.lstsq(x, x[:, -1])
    assert solution.dtype == residuals.dtype == x.dtype and rank.dtype == p.dtype


@pytest.mark.libraries("numpy", "torch")
def test_structured_operands_stand_for_their_matrices(lib):
    a, b = (lib.asarray(gaussian((4, 4), "complex128", seed)) for seed in (0, 1))
    diagonal, upper = diffqr.Diagonal(a[0]), diffqr.Triangular(a, upper=True)
    calls = [diffqr.lq, diffqr.rq, diffqr.ql, diffqr.qr_pivoted, diffqr.slogdet]
    calls += [
        lambda x: diffqr.lstsq(x, b, damp=1),
        lambda x: [diffqr.solve(x, b)],
        lambda x: diffqr.qr_many([x, b])[0],
        lambda x: diffqr.qr_update(b, x, x, b),
        lambda x: diffqr.qr_delete(x, b, 1),
        lambda x: diffqr.qr_insert(None, upper, x, 0)[1:],
    ]
    for x in diagonal, upper.H, diffqr.Adjoint(a):
        for call in calls:
            for y, expected in zip(call(x), call(x.to_dense()), strict=True):
                y = y.to_dense() if isinstance(y, diffqr.Diagonal) else y
                np.testing.assert_allclose(lib.to_numpy(y), lib.to_numpy(expected), atol=1e-12)
    for call in *calls[:3], calls[7]:
        assert all(isinstance(y, diffqr.Diagonal) for y in call(diagonal))


Q, R = np.eye(4, 3), np.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diffqr.lq(R, mode="r"), "lq: mode must be 'reduced', 'complete' or 'l'"),
        (lambda: diffqr.rq(R[0]), r"rq: x must have shape \(..., m, n\)"),
        (lambda: diffqr.qr_pivoted(np.broadcast_to(np.float32(0), (1, 2**25))), "2.24 columns"),
        (lambda: diffqr.qr_many([R, R[0]]), r"qr_many: xs\[1\] must have shape"),
        (lambda: diffqr.qr_update(Q, R, R, R), "qr_update: u and v must be"),
        (lambda: diffqr.qr_insert(Q, R, R, 5), "from 0 to 4 on an axis of 4, got 5"),
        (lambda: diffqr.qr_insert(Q, R, R, 1.0), "index must be an integer"),
        (lambda: diffqr.qr_insert(Q, R, R, 0, which="col"), r"u must be \(..., m, j\)"),
        (lambda: diffqr.qr_insert(None, R, R, 0, which="col"), "columns needs q"),
        (lambda: diffqr.qr_insert(None, R, Q.T, 0), r"u must be \(..., j, n\)"),
        (lambda: diffqr.qr_delete(Q, R, 3, count=2), "from 0 to 2 on an axis of 4"),
        (lambda: diffqr.qr_delete(Q, R, 0, count=-1), "count must be from 0 to 4"),
        (lambda: diffqr.qr_delete(R, Q, 0), "qr_delete: q and r must be"),
        (lambda: diffqr.solve(Q, Q), "a must be square.*use lstsq"),
        (lambda: diffqr.solve(diffqr.Diagonal(R[0]), Q), "^solve: for a of shape"),
        (lambda: diffqr.slogdet(diffqr.Triangular(Q, upper=True)), "slogdet: x must be square"),
        (lambda: diffqr.lstsq(Q, R), r"lstsq: .* b must be \(..., m, l\)"),
        (lambda: diffqr.lstsq(R, R, damp=-1), "damp must be an array or a finite number"),
        (lambda: diffqr.slogdet(Q), "slogdet: x must be square"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("xs", [{"a": R}, 3])
def test_many_takes_only_a_series_of_arrays(xs):
    with pytest.raises(ValueError, match=r"got one matrix. Pass \[xs\]"):
        diffqr.qr_many(np.eye(3))
    with pytest.raises(TypeError, match="qr_many: xs must be a list of arrays"):
        diffqr.qr_many(xs)
