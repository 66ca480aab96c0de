"""Rules of the user's. Where a rule is not the true derivative, that shows it was the one used."""

import numpy as np
import pytest
from scipy import special

import diffqr
from tests.support.libraries import EAGER
from tests.support.references import (
    assert_close,
    assert_matches_differences,
    difference,
    gaussian,
    numeric_gradient,
)

pytestmark = pytest.mark.routes("portable")
X = np.array([0.3, -0.5, 0.9])


def total(x):
    return diffqr.array_namespace(x).sum(x)


def solve_forward(system, name):
    x = diffqr.stop_gradient(diffqr.solve(system["a"], system["b"]))
    return {"x": x, "name": name, "sign": diffqr.array_namespace(x).real(x) > 0}, (system["a"], x)


def solve_backward(saved, cotangent):
    (a, x), xp = saved, diffqr.array_namespace(saved)
    assert cotangent["name"] is None and cotangent["sign"] is None
    b_bar = diffqr.solve(xp.conj(a.mT), cotangent["x"])
    return {"b": b_bar, "a": -b_bar @ xp.conj(x.mT)}, None


solve = diffqr.custom_vjp(solve_forward, solve_backward)


def sine_forward(x):
    xp = diffqr.array_namespace(x)
    return xp.sin(x), xp.cos(x)


twice_as_steep = diffqr.custom_vjp(sine_forward, lambda cos, g: (2 * g * cos,))
clipped = diffqr.custom_vjp(
    lambda x, limit: (x, limit),
    lambda limit, g: (diffqr.array_namespace(g).minimum(g, limit), None),
)


def steep_loss(x):
    return total(twice_as_steep(x) ** 2)


STEEP_GRADIENT = 4 * np.sin(X) * np.cos(X)
STEEP_CURVATURE = 8 * np.cos(X) ** 2 - 4 * np.sin(X) ** 2


def test_one_complex_rule_is_right_to_second_order_without_the_derivative_of_forward(lib):
    a, b = gaussian((2, 2), "complex128") + 3 * np.eye(2), gaussian((2, 1), "complex128", 1)

    def loss(a, b, solve=lambda a, b: solve({"a": a, "b": b}, "mine")["x"]):
        xp = diffqr.array_namespace(a)
        return xp.sum(xp.real(solve(a, b) ** 3 * b))

    def slope(a, b, loss=loss):
        return total(abs(diffqr.grad(loss)(a, b)) ** 2)

    def plain(a, b):
        return loss(a, b, diffqr.solve)

    both = lib.jit(lambda a, b: (*diffqr.grad(loss, (0, 1))(a, b), diffqr.grad(slope)(a, b)))
    a_bar, b_bar, second = lib.call(both, a, b)
    assert_matches_differences(a_bar, numeric_gradient(lambda a: plain(a, b), a))
    assert_matches_differences(b_bar, numeric_gradient(lambda b: plain(a, b), b))
    assert_matches_differences(second, numeric_gradient(lambda a: slope(a, b, plain), a))


@pytest.mark.libraries("torch", "jax")
def test_the_frameworks_own_gradients_keep_their_own_convention(lib):
    square = diffqr.custom_vjp(lambda z: (z * z, z), lambda z, g: (2 * g * z.conj(),))
    z = gaussian((3,), "complex128")
    found, expected = (
        lib.call(lib.reverse(lambda z, f=f: ((1 + 2j) * f(z)).real.sum()), z)
        for f in (square, lambda z: z * z)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_second_derivative_takes_the_rule_for_the_output_and_the_code_for_the_rest(lib, compiled):
    first = lib.reverse(steep_loss)
    second = lib.reverse(lambda x: total(first(x)))
    assert_close(lib.call(lib.jit(second) if compiled else second, X), STEEP_CURVATURE)


def test_an_unused_output_gets_zeros_and_numbers_pass(lib):
    def backward(scale, cotangents):
        return scale * cotangents[0] + cotangents[1] + 1, None

    f = diffqr.custom_vjp(lambda x, scale: ([x * scale, x * x], scale), backward)
    assert_close(lib.call(diffqr.grad(lambda x: total(f(x, 3.0)[0])), X), np.full(3, 4.0))
    assert_close(lib.call(lambda x: f(x, 3.0)[0], X), 3 * X)


def test_forward_mode_is_an_error_and_the_jacobian_does_without(lib):
    x = lib.asarray(X)
    for f in twice_as_steep, lib.reverse(steep_loss):
        with pytest.raises(TypeError, match=r"forward-mode.*custom_vjp|custom_vjp.*forward-mode"):
            diffqr.jvp(f, (x,), (x,))
    t = np.linspace(0, 1, 200)
    jacobian = diffqr.jacobian(lambda s, t: twice_as_steep(s * t))
    found = lib.call(lib.jit(jacobian), np.array([0.5]), t)
    assert_close(found[:, 0], 2 * t * np.cos(t / 2))


@pytest.mark.parametrize("where", ["inner", "outer", "compiled", "alone"])
def test_a_closure_of_forward_over_a_differentiated_array_is_an_error(lib, where):
    def loss(x, w):
        return total(diffqr.custom_vjp(lambda x: (x * w, None), lambda _, g: (g,))(x) ** 2)

    f = {
        "inner": lambda x: loss(x, x),
        "outer": lambda w: total(diffqr.grad(loss)(lib.asarray(X), w)),
        "compiled": lambda x: lib.jax.jit(loss)(x, x) if hasattr(lib, "jax") else loss(x, x),
        "alone": lambda w: loss(lib.asarray(X), w),
    }[where]
    with pytest.raises(TypeError, match="forward closes over an array that is being diff"):
        diffqr.grad(f)(lib.asarray(X))


def test_closures_over_constants_work(lib):
    def loss(x, w):
        held = diffqr.stop_gradient(x)
        return total(diffqr.custom_vjp(lambda x: (x * w * held, None), lambda _, g: (w * g,))(x))

    assert_close(lib.call(lib.jit(diffqr.grad(loss)), X, 2 * X), 2 * X)


def test_a_saved_function_serves_the_first_derivative_and_refuses_the_second(lib):
    f = diffqr.custom_vjp(lambda x: (x**3, lambda g: (3 * x**2 * g,)), lambda pull, g: pull(g))
    first = diffqr.grad(lambda x: total(f(x)))
    assert_close(lib.call(first, X), 3 * X**2)
    with pytest.raises(TypeError, match=r"second derivative needs .* a function in saved"):
        diffqr.grad(lambda x: total(first(x)))(lib.asarray(X))


@pytest.mark.libraries(*EAGER)
def test_both_functions_may_write_to_what_they_get(lib):
    def forward(x):
        x *= 3
        return x * x / 6, x

    def backward(x, g):
        g *= x
        x *= 0
        return (g,)

    def loss(x):
        y = diffqr.custom_vjp(forward, backward)(x)
        return total(y + x)

    def orders(x):
        pullback, one = diffqr.vjp(loss, x)[1], lib.asarray(1.0)
        return *pullback(one), *pullback(one), diffqr.grad(lambda x: total(diffqr.grad(loss)(x)))(x)

    first, again, second = lib.call(orders, X)
    assert_close(first, 3 * X + 1)
    assert_close(again, 3 * X + 1)
    assert_close(second, np.full(3, 3.0))


@pytest.mark.libraries("numpy", "torch", "jax")
def test_both_functions_reach_scipy_through_a_bridge(lib):
    options = {"backend": "numpy", "shapes": lambda x: (x.shape, "float64")}
    value, slope = (diffqr.bridge(g, **options) for g in (special.gammaln, special.digamma))
    f = diffqr.custom_vjp(lambda x: (value(x), x), lambda x, g: (g * slope(x),))
    found = lib.call(diffqr.jit(diffqr.value_and_grad(lambda x: f(x).sum())), np.array([1.0, 3.0]))
    assert_close(found[0], np.log(2))
    assert_close(found[1], np.array([0, 1.5]) - np.euler_gamma)


def test_it_works_in_a_scan(lib):
    def loss(x):
        return diffqr.scan(lambda c, x: (twice_as_steep(c + x), None), 0.0, x)[0]

    def plain(h):
        return np.sin(np.sin(np.sin(X[0] + h) + X[1]) + X[2])

    assert_matches_differences(lib.call(lib.jit(diffqr.grad(loss)), X)[0], 8 * difference(plain))


@pytest.mark.libraries("torch", "jax")
def test_it_maps_in_either_order_even_where_only_the_rule_reads_the_mapped_array(lib):
    vmap = lib.jax.vmap if hasattr(lib, "jax") else lib.torch.vmap
    assert_close(lib.call(vmap(lib.reverse(steep_loss)), X), STEEP_GRADIENT)
    assert_close(lib.call(lib.reverse(lambda x: total(vmap(steep_loss)(x))), X), STEEP_GRADIENT)
    limited = lib.reverse(lambda x, limits: total(vmap(clipped, (None, 0))(x, limits)))
    assert_close(lib.call(limited, np.ones(2), np.array([0.5, 2.0])), np.full(2, 1.5))


@pytest.mark.libraries("torch")
def test_it_compiles_to_one_graph_and_an_export_refuses_to_lose_the_rule(lib):
    torch, x = lib.torch, lib.asarray(X).requires_grad_()

    def compiled(f):
        return torch.compile(f, fullgraph=True, backend="aot_eager")

    compiled(lambda x: steep_loss(x) + total(clipped(x, x.detach())))(x).backward()
    assert_close(lib.to_numpy(x.grad), STEEP_GRADIENT + X)
    first = torch.func.grad(steep_loss)
    orders = compiled(
        lambda x: (torch.vmap(first)(x), torch.func.grad(lambda x: first(x).sum())(x))
    )
    gradient, curvature = lib.call(orders, X)
    assert_close(gradient, STEEP_GRADIENT)
    assert_close(curvature, STEEP_CURVATURE)

    class Model(torch.nn.Module):
        def forward(self, x):
            return steep_loss(x) + total(x)

    loss = torch.export.export(Model(), (x,)).module()(x)
    assert_close(lib.to_numpy(loss), np.sum(np.sin(X) ** 2 + X))
    with pytest.raises(RuntimeError, match="exported program does not hold the rule"):
        loss.backward()


def test_bad_results_get_clear_errors(lib):
    def gradient(backward, forward=lambda x: (x, None)):
        return diffqr.grad(lambda x: total(diffqr.custom_vjp(forward, backward)(x)))(lib.asarray(X))

    with pytest.raises(TypeError, match=r"forward must return a pair \(output, saved\)"):
        gradient(print, lambda x: x)
    with pytest.raises(TypeError, match="one cotangent for each argument, so 1, got a float64"):
        gradient(lambda _, g: g)
    with pytest.raises(ValueError, match=r"backward\(...\)\[0\] must have shape \(3,\)"):
        gradient(lambda _, g: (g[:1],))
    with pytest.raises(TypeError, match="of a real array must be real"):
        gradient(lambda _, g: (lib.asarray(1j * X),))
    with pytest.raises(TypeError, match="backward must be a function"):
        diffqr.custom_vjp(print, None)


def test_a_keyword_is_refused_by_its_name():
    twice = diffqr.custom_vjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    with pytest.raises(TypeError, match="custom_vjp: pass x by position"):
        twice(x=np.ones(1))
