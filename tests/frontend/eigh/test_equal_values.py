"""First derivatives at equal and nearly equal eigenvalues, by the table of docs/spectra.md."""

import numpy as np
import pytest
import scipy.linalg

import diffqr
from tests.support.references import adjoint, assert_close, gaussian, numeric_gradient, weighed

pytestmark = pytest.mark.routes("portable", "auto")
EVERY_ROUTE = pytest.mark.routes("portable", "core", "auto")
KINDS = pytest.mark.parametrize("dtype", ["float64", "complex128"])
ON_THE_TAPE = pytest.mark.libraries("numpy", "cupy")


def root(a):
    """SciPy 1.16.0's sqrtm is wrong near a complex identity."""
    return scipy.linalg.expm(scipy.linalg.logm(a) / 2)


# Each function of the values, and of the matrix without its eigenvalues.
FUNCTIONS = {
    "log": (lambda xp, w: xp.log(w), scipy.linalg.logm),
    "sqrt": (lambda xp, w: xp.sqrt(w), root),
    "inverse root": (lambda xp, w: w**-0.5, lambda a: np.linalg.inv(root(a))),
    "evolution": (lambda xp, w: xp.exp(-0.7j * w), lambda a: scipy.linalg.expm(-0.7j * a)),
}


def with_values(w, dtype):
    q = np.linalg.qr(gaussian((len(w), len(w)), dtype)).Q
    return (q * w) @ adjoint(q)


def applied(x, f):
    return diffqr.hermitian_function(x, lambda w: f(diffqr.array_namespace(w), w))


def along_hermitian(loss, a):
    return numeric_gradient(lambda a: loss((a + adjoint(a)) / 2), a)


def block_derivative(function, a, direction):
    """The derivative of an analytic function of a matrix, with no difference taken."""
    return function(np.block([[a, direction], [0 * a, a]]))[: len(a), len(a) :]


def projector(v):
    return v[:, :2] @ diffqr.array_namespace(v).conj(v[:, :2]).T


@EVERY_ROUTE
@KINDS
def test_symmetric_functions_and_projectors_are_exact(lib, dtype):
    a, weights = with_values([1, 1, 3, 3], dtype), gaussian((4, 4), dtype, 1)

    def loss(x, eigh, eigvalsh, weights):
        w, v = eigh(x)
        return weighed(projector(v), weights) + weighed(w**3, 1) + weighed(1 / eigvalsh(x), 1)

    ours = diffqr.grad(lambda x, c: loss(x, diffqr.eigh, diffqr.eigvalsh, c))
    expected = along_hermitian(lambda x: loss(x, np.linalg.eigh, np.linalg.eigvalsh, weights), a)
    assert_close(lib.call(lib.jit(ours), a, weights), expected, floor=1e-8)


@EVERY_ROUTE
def test_the_projector_on_a_pair(lib):
    gradient = diffqr.grad(lambda x: projector(diffqr.eigh(x).eigenvectors)[0, 2])
    found = lib.call(lib.jit(gradient), np.diag([1.0, 1, 3]))
    assert_close(found, [[0, 0, -0.25], [0, 0, 0], [-0.25, 0, 0]])


@EVERY_ROUTE
def test_a_gap_is_measured_against_the_values(lib):
    def product(x):
        v = diffqr.eigh(x).eigenvectors
        return v[0, 1] * v[1, 1]

    found = lib.call(lib.jit(diffqr.grad(product)), np.diag([2**25, 2**26]).astype("float32"))
    assert_close(found, 2.0**-26 * (1 - np.eye(2)))


@EVERY_ROUTE
@ON_THE_TAPE
@pytest.mark.parametrize(("rtol", "slope"), [(None, 2.0**9), (0.01, 0.0)])
def test_rtol_says_which_gaps_are_zero(lib, rtol, slope):
    def entry(x):
        return diffqr.eigh(x, rtol=rtol).eigenvectors[0, 1]

    a, ones = np.diag([1, 1 + 2.0**-10]), np.ones((2, 2))
    assert lib.call(diffqr.grad(entry), a)[0, 1] == slope
    assert lib.call(lambda x, dx: diffqr.jvp(entry, (x,), (dx,))[1], a, ones) == 2 * slope


@ON_THE_TAPE
@KINDS
def test_what_has_no_right_derivative_stays_finite(lib, dtype):
    a, weights = with_values([1, 1, 1, 3], dtype), gaussian((4, 4), dtype, 1)

    def by_hand(x, c):
        w, v = diffqr.eigh(x)
        return weighed((v * w) @ diffqr.array_namespace(v).conj(v).T, c)

    def cut(x, c):
        v = diffqr.eigh(x).eigenvectors
        return weighed(projector(v), c) + weighed(v[:, 0], c[0])

    found = [lib.call(diffqr.grad(loss), a, weights) for loss in (by_hand, cut)]
    assert abs(np.array(found)).max() < 10
    assert abs(found[0] - along_hermitian(lambda x: weighed(x, weights), a)).max() > 0.1


@ON_THE_TAPE
def test_the_librarys_own_eigh_still_fails_loudly(lib):
    def loss(x):
        return projector(diffqr.array_namespace(x).linalg.eigh(x).eigenvectors)[0, 2]

    assert not np.isfinite(lib.call(diffqr.grad(loss), np.diag([1.0, 1, 3]))).all()


@EVERY_ROUTE
def test_the_logarithm_at_a_multiple_of_the_identity(lib):
    a = 2 * np.eye(2) + np.array([0, 1e-15])[:, None, None] * (1 - np.eye(2))
    gradient = diffqr.grad(lambda x: weighed(applied(x, FUNCTIONS["log"][0])[:, 0, 1], 1))
    assert_close(lib.call(lib.jit(gradient), a), np.stack([(1 - np.eye(2)) / 4] * 2))


@pytest.mark.libraries("numpy", "torch", "cupy")
@pytest.mark.routes("auto")
@KINDS
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_finite_differences(lib, name, dtype):
    (f, reference), weights = FUNCTIONS[name], gaussian((3, 3), "complex128", 1)
    for a in np.eye(3, dtype=dtype), with_values([1, 1 + 1e-9, 2], dtype):
        found = lib.call(diffqr.grad(lambda x, c: weighed(applied(x, f), c)), a, weights)
        expected = along_hermitian(lambda x: weighed(reference(x), weights), a)
        assert_close(found, expected, floor=1e-7)


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    ("f", "reference", "centre"),
    [
        (*FUNCTIONS["inverse root"], 1),
        (*FUNCTIONS["log"], 1e-10),
        (*FUNCTIONS["evolution"], 0),
        (lambda xp, w: xp.exp(-30j * w), lambda a: scipy.linalg.expm(-30j * a), 1),
        (lambda xp, w: xp.cos(w), scipy.linalg.cosm, 0),
    ],
)
def test_no_gap_falls_between_the_two_formulas(lib, f, reference, centre, dtype):
    direction, eps = with_values([1, -2, 0.5], dtype), np.finfo(dtype).eps
    for gap in np.geomspace(eps / 4, 0.5, 40):
        a = np.diag(centre + (centre or 1) * np.array([-gap, gap, 0.7])).astype(dtype)
        found = diffqr.jvp(lambda x: applied(x, f), (a,), (direction.astype(dtype),))[1]
        unit = centre or 1
        expected = block_derivative(reference, a.astype("complex128"), unit * direction) / unit
        assert_close(found, expected, floor=8 * eps ** (2 / 3))


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize(
    ("f", "w", "difference"),
    [
        (lambda xp, w: xp.log(1 + w), [1e-17, 3e-17, 1e-3], 1),  # f cancels
        (lambda xp, w: 1 / w, [-1e-9, 1e-9, 1], 1e18),  # equal slopes across a pole
        (lambda xp, w: xp.tanh(1e20 * w), [-1e-20, 1e-20, 2e-20], 1e20 * np.tanh(1)),
        (lambda xp, w: w > 1, [1 - 1e-10, 1 + 1e-10, 2], 5e9),  # a step
        (lambda xp, w: xp.abs(w) ** 1.5, [0, 0, 1], 0),  # no second derivative
        (lambda xp, w: xp.ones_like(w), [1, 1, 2], 0),
        (lambda xp, w: w**3, [1e-20, 2e-20, 1], 7e-40),  # flat, and exact
        (lambda xp, w: 1e-19 * (w > 1), [1 - 1e-10, 1 + 1e-10, 2], 5e-10),
    ],
)
def test_awkward_functions(lib, f, w, difference):
    found = diffqr.grad(lambda x: applied(x, f)[0, 1])(np.diag(np.array(w, float)))
    assert_close(2 * found[0, 1], difference, floor=1e-6)


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("function", [diffqr.hermitian_function, diffqr.singular_function])
@pytest.mark.parametrize("w", [[0, 5e-17, 1], [0, 1e-18, 1e-3], [3e-16, 5e-16, 1]])
@pytest.mark.parametrize(
    "f", [lambda xp, w: xp.exp(w) - 1 - w, lambda xp, w: (w + 1) * xp.log(w + 1) - w]
)
def test_a_function_that_cancels_where_it_is_flat(lib, function, w, f):
    gradient = diffqr.grad(lambda x: function(x, lambda w: f(diffqr.array_namespace(w), w))[0, 1])
    assert abs(gradient(np.diag(w))).max() < 1e-15


@pytest.mark.libraries("numpy", "torch")
@pytest.mark.parametrize("function", [diffqr.hermitian_function, diffqr.singular_function])
@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1e3), ("float64", 1e8)])
@pytest.mark.parametrize(
    "f",
    [
        lambda xp, w: xp.tanh(50 * (w - 1.1)) + 1,
        lambda xp, w: xp.tanh(10 * (w - 1.1)) + 1,
        lambda xp, w: xp.where(w > 1.1, w + 1, w),
    ],
)
def test_equal_slopes_do_not_join_the_sides_of_a_step(lib, function, dtype, largest, f):
    w = np.array([1, 1.2, largest])

    def entries(x):
        y = function(x, lambda w: f(diffqr.array_namespace(w), w))
        return y[0, 1] + y[1, 0]

    found = lib.call(diffqr.grad(entries), np.diag(w).astype(dtype))
    assert_close(found[0, 1], np.diff(f(np, w))[0] / 0.2, floor=1e-5)


@pytest.mark.libraries("numpy", "torch", "jax", "cupy")
@pytest.mark.routes("auto")
@KINDS
def test_a_parameter_of_f_gets_its_gradient_beside_the_matrix(lib, dtype):
    a, weights = with_values([1, 1, 1 + 1e-12], dtype), gaussian((2, 3, 3), "complex128", 1)
    times = np.array([[0.3], [2.0]])

    def loss(x, t, c):
        return weighed(applied(x, lambda xp, w: xp.exp(-1j * t * w)), c)

    def reference(x, t):
        return weighed(scipy.linalg.expm(-1j * t[..., None] * x), weights)

    x_bar, t_bar = lib.call(lib.jit(diffqr.grad(loss, (0, 1))), a, times, weights)
    assert_close(x_bar, along_hermitian(lambda x: reference(x, times), a), floor=1e-7)
    assert_close(t_bar, numeric_gradient(lambda t: reference(a, t), times), floor=1e-7)
    assert_close(lib.call(lib.jit(diffqr.grad(loss, 1)), a, times, weights), t_bar)


@pytest.mark.libraries("numpy", "torch", "jax")
@pytest.mark.routes("auto")
def test_second_derivatives_hold_where_the_formulas_agree_by_chance(lib):
    """Opposite values under an even function, and a parameter that makes f constant."""
    a, u = np.diag([-1.0, 1.0, 2.0]), with_values([1, -2, 0.5], "float64")

    def loss(s, x, dx):
        return applied(x + s * dx, lambda xp, w: xp.cos(w) + s * xp.sin(w))[0, 1]

    def reference(s):
        return (scipy.linalg.cosm(a + s * u) + s * scipy.linalg.sinm(a + s * u))[0, 1]

    def curvature(s, x, dx):
        return lib.forward(lib.reverse(lambda s: loss(s, x, dx)))(s)

    expected = (reference(1e-4) - 2 * reference(0) + reference(-1e-4)) / 1e-8
    assert_close(lib.call(lib.jit(curvature), np.array(0.0), a, u), expected, floor=1e-6)
