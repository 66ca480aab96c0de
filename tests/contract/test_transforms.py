"""Derivatives to second order against finite differences, and each function under transforms."""

import numpy as np
import pytest

import diffqr
from tests.contract.test_derivatives import check_to_second_order
from tests.support.libraries import AUTODIFF, JAX, TORCH
from tests.support.references import (
    assert_close,
    assert_matches_differences,
    difference,
    gaussian,
    numeric_gradient,
    triangle,
)

pytestmark = [pytest.mark.libraries(*AUTODIFF), pytest.mark.costly]


def flat(results):
    return tuple(y for ys in results for y in ys)


def updates(q, r, u, v):
    q, r = diffqr.qr_update(q, r, u, v, positive=True)
    q, r = diffqr.qr_insert(q, r, v.mT, 1, positive=True)
    return diffqr.qr_delete(q, r, 0, which="col", positive=True)


def new_rows(x, u):
    return (diffqr.qr_insert(None, diffqr.qr(x, mode="r"), u, 0).R,)


# Functions of complex matrices with these shapes, giving tuples.
FUNCTIONS = {
    "lq": (lambda x: diffqr.lq(x, positive=True), [(2, 3)]),
    "rq": (lambda x: (diffqr.rq(x, mode="r"),), [(3, 2)]),
    "ql": (lambda x: diffqr.ql(x, mode="complete"), [(3, 2)]),
    "geqrf": (diffqr.geqrf, [(4, 2)]),
    "geqrf-wide": (diffqr.geqrf, [(2, 3)]),
    "householder_product": (lambda h, t: (diffqr.householder_product(h, t),), [(4, 3), (2,)]),
    "apply_q": (lambda *xs: (diffqr.apply_q(*xs, adjoint=True),), [(3, 2), (2,), (3, 2)]),
    "qr_pivoted": (lambda x: diffqr.qr_pivoted(x)[:2], [(2, 2, 4)]),
    "qr_pivoted-r": (lambda x: diffqr.qr_pivoted(x, mode="r")[:1], [(4, 3)]),
    "lstsq": (lambda a, b: diffqr.lstsq(a, b)[:2], [(4, 2), (4, 2)]),
    "lstsq-deficient": (lambda u, v, b: diffqr.lstsq(u @ v, b)[:2], [(3, 2), (2, 4), (3,)]),
    "lstsq-wide": (lambda a, b: diffqr.lstsq(a, b, assume_full_rank=True)[:2], [(2, 4), (2, 1)]),
    "lstsq-damped": (
        lambda a, b, d: diffqr.lstsq(a, b, damp=d, assume_full_rank=True)[:2],
        [(3, 2), (3,), (2,)],
    ),
    "lstsq-damped-wide": (  # lightly and heavily
        lambda a, b, d, e: flat([diffqr.lstsq(a, b, damp=w)[:2] for w in (d / 9, e + 9)]),
        [(2, 3), (2,), (1,), (1,)],
    ),
    "solve": (lambda a, b: (diffqr.solve(a, b),), [(3, 3), (2, 3, 2)]),
    "slogdet": (diffqr.slogdet, [(2, 3, 3)]),
    "updates": (updates, [(4, 3), (3, 3), (4, 1), (3, 1)]),
    "new_rows": (new_rows, [(3, 3), (2, 3)]),
    "qr_many": (lambda *xs: flat(diffqr.qr_many(xs)), [(4, 2), (2, 3)]),
}
# JAX spends seconds compiling each second derivative. The formulas are the same on every library.
SECOND_ORDER_IN_JAX = ["qr_pivoted"]


def draw(shapes, dtype="complex128", batch=(), first_seed=0):
    return [
        gaussian((*batch, *shape), dtype, seed) for seed, shape in enumerate(shapes, first_seed)
    ]


def on_numpy(function):
    """The values, which the other files hold to SciPy's."""

    def reference(*arrays):
        with diffqr.use_core("never"):
            return function(*arrays)

    return reference


def weighted(function, weights):
    return lambda *xs: sum((w * y).sum().real for w, y in zip(weights, function(*xs), strict=True))


@pytest.mark.libraries(*TORCH)
@pytest.mark.routes("core")  # which the higher derivatives leave for the portable one
@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_order(lib, name):
    function, shapes = FUNCTIONS[name]
    check_to_second_order(lib, function, on_numpy(function), draw(shapes))


@pytest.mark.libraries("jax")
@pytest.mark.routes("core")
@pytest.mark.parametrize("name", SECOND_ORDER_IN_JAX)
def test_second_order_in_jax(lib, name):
    test_second_order(lib, name)


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (diffqr.geqrf, [(3, 3)]),  # its last reflector is absent
        (diffqr.slogdet, [(3, 3)]),
        (lambda *xs: flat(diffqr.qr_many(xs, mode="complete")), [(4, 2), (3, 2), (2, 3), (4, 4)]),
    ],
)
def test_second_order_of_real_matrices(lib, function, shapes):
    check_to_second_order(lib, function, on_numpy(function), draw(shapes, "float64"))


@pytest.mark.libraries(*JAX)
@pytest.mark.routes("core")
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "-" not in name])
def test_both_modes_under_jit_and_vmap(lib, name):
    jax, (function, shapes) = lib.jax, FUNCTIONS[name]
    arrays, steps = draw(shapes, batch=(2,)), draw(shapes, first_seed=20)
    weights = [gaussian(y.shape, seed=9) for y in on_numpy(function)(*(a[0] for a in arrays))]

    def line(f, xs):
        return lambda s: weighted(f, weights)(*(x + s * v for x, v in zip(xs, steps, strict=True)))

    def slopes(*xs):
        return lib.forward(line(function, xs))(0.0), lib.reverse(line(function, xs))(0.0)

    forward, reverse = jax.jit(jax.vmap(slopes))(*map(lib.asarray, arrays))
    lines = [line(on_numpy(function), xs) for xs in zip(*arrays, strict=True)]
    expected = [difference(f) for f in lines]
    assert forward.tolist() == pytest.approx(expected, rel=1e-6)
    assert reverse.tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.libraries("numpy", "strict", "cupy")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_order_on_the_tape(lib, name):
    function, shapes = FUNCTIONS[name]
    arrays, steps = draw(shapes), draw(shapes, first_seed=20)
    weights = [gaussian(y.shape, "complex128", 9) for y in on_numpy(function)(*arrays)]
    native = [[lib.asarray(a) for a in group] for group in (arrays, steps, weights)]

    def loss(s, f=function, data=native):
        xp, (xs, vs, ws) = diffqr.array_namespace(s), data
        ys = f(*(s * v + x for x, v in zip(xs, vs, strict=True)))
        return sum(xp.real(xp.sum(y * w)) for w, y in zip(ws, ys, strict=True))

    def numeric(s):
        return loss(np.asarray(s), on_numpy(function), (arrays, steps, weights))

    slope, curvature = diffqr.jvp(diffqr.grad(loss), (lib.asarray(0.0),), (lib.asarray(1.0),))
    assert float(slope) == pytest.approx(difference(numeric), rel=1e-6)
    expected = difference(lambda s: difference(lambda t: numeric(s + t), 5e-5), 5e-5)
    assert float(curvature) == pytest.approx(expected, rel=1e-4)


@pytest.mark.libraries("numpy")
@pytest.mark.routes("portable")
def test_many_takes_traced_and_plain_arrays_together(lib):
    def loss(x):
        return (diffqr.qr_many([np.eye(3), x], mode="r")[1] ** 2).sum()

    assert_close(diffqr.grad(loss)(np.ones((4, 2))), np.full((4, 2), 2))


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_vmap_and_fullgraph_compile(lib, name):
    torch, (function, shapes) = lib.torch, FUNCTIONS[name]
    arrays = draw(shapes, "float64", batch=(2,))
    xs = [lib.asarray(a).requires_grad_() for a in arrays]

    def loss(*xs):
        return sum([y.sin().sum() for y in function(*xs)])

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")(*[x[1] for x in xs])
    gradients = torch.func.vmap(torch.func.grad(loss))(*xs)
    expected = numeric_gradient(
        lambda a: sum(np.sin(y).sum() for y in function(a, *(x[1] for x in arrays[1:]))),
        arrays[0][1],
    )
    assert_matches_differences(lib.to_numpy(gradients[1]), expected)
    assert_matches_differences(lib.to_numpy(torch.autograd.grad(compiled, xs[0])[0][1]), expected)


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_gradcheck_with_batched_derivatives(lib, name):
    function, shapes = FUNCTIONS[name]
    checks = {"check_forward_ad": True, "check_batched_forward_grad": True}
    xs = [lib.asarray(a).requires_grad_() for a in draw(shapes)]
    assert lib.torch.autograd.gradcheck(
        lambda *xs: tuple(function(*xs)), xs, check_batched_grad=True, fast_mode=True, **checks
    )


def test_lstsq_derivatives_hold_at_extreme_scales(lib):
    a = np.stack([np.eye(5, 4), gaussian((5, 4)), gaussian((5, 4))[:, [0, 1, 2, 2]]])
    b, da = gaussian((5, 1), seed=1), gaussian((3, 5, 5), seed=2) @ a  # which keeps the rank
    expected = numeric_gradient(
        lambda s: (np.linalg.pinv(a + s * da, rtol=1e-9) @ b).sum(), np.zeros(())
    )

    @lib.jit
    def slopes(a, da, b, zero):
        modes = lib.forward, lib.reverse
        return [mode(lambda s: diffqr.lstsq(a + s * da, b)[0].sum())(zero) for mode in modes]

    for a_scale, b_scale in (1e20, 1e20), (1e-20, 1e-20), (1e-20, 1):
        arrays = a * a_scale, da * a_scale, b * b_scale, 0
        found = slopes(*(lib.asarray(np.float32(x)) for x in arrays))
        # The last pair's gradient in `a` is itself out of range.
        for slope in found if a_scale == b_scale else found[:1]:
            assert float(slope) * a_scale / b_scale == pytest.approx(expected, rel=1e-4)


@pytest.mark.libraries(*TORCH)
def test_a_filter_that_starts_from_zero_has_exact_gradients(lib):
    def information(u):
        r = lib.asarray(np.zeros((3, 3), "complex128"))
        for row in u:
            r = diffqr.qr_insert(None, r, row, 0).R
        return (r.conj() * r).sum().real

    u = gaussian((4, 3), "complex128")
    assert_close(lib.to_numpy(lib.reverse(information)(lib.asarray(u))), 2 * u)


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
def test_gradients_are_finite_at_absent_reflectors_and_exact_at_tiny_pivots(lib):
    for a in np.eye(4, 3), np.zeros((4, 3)), np.zeros((4, 0)):
        gradient = lib.reverse(lambda x: sum(y.sum() for y in diffqr.geqrf(x)))(lib.asarray(a))
        assert gradient.isfinite().all()
    a = np.triu(triangle((3, 3)))
    a[1, 1] = 1e-20
    gradient = lib.reverse(lambda x: diffqr.slogdet(x).logabsdet)(lib.asarray(a))
    assert_close(lib.to_numpy(gradient), np.linalg.inv(a).T)
