"""Structured operands against the dense matrices that they stand for."""

import copy
import functools
import operator
import pickle
import tracemalloc

import numpy as np
import pytest

import diffqr
from diffqr import Adjoint, Diagonal, Transpose, Triangular, core, matmul
from diffqr.core.runtime._calls import forget_calls
from diffqr.frontend.structured._classes import Structured, flatten, rebuild
from tests.support.libraries import AUTODIFF, TORCH
from tests.support.processes import run_python
from tests.support.references import (
    adjoint,
    assert_close,
    assert_matches_differences,
    dense_triangle,
    gaussian,
    lapack_qr,
    numeric_gradient,
    triangle,
)

SHAPE = (2, 3, 3)


def dense_diagonal(v):
    return v[..., None] * np.eye(v.shape[-1], dtype=v.dtype)


def triangular_step(upper, unit):
    return (
        lambda x: Triangular(x, upper=upper, unit_diagonal=unit),
        lambda a: dense_triangle(a, upper, unit),
    )


# Each step on a structured operand and on a dense one. The first six also take plain arrays.
STEPS = [
    (Adjoint, adjoint),
    (Transpose, lambda a: a.mT),
    *(triangular_step(upper, unit) for upper in (True, False) for unit in (True, False)),
    *[(lambda x: x.H, adjoint), (lambda x: x.mH, adjoint)],
    *[(lambda x: x.T, lambda a: a.mT), (lambda x: x.mT, lambda a: a.mT)],
    *2 * [(lambda x: x.conj(), np.conj)],
    (Diagonal, lambda a: a * np.eye(3)),
]
FIRST_STEPS = [
    *STEPS[:6],
    *STEPS[:2],
    *3 * [(lambda x: Diagonal(x[..., 0]), lambda a: dense_diagonal(a[..., 0]))],
]


def random_nest(rng):
    """Up to five steps, as a function of this library's arrays and one of NumPy's."""
    steps = [FIRST_STEPS[rng.integers(len(FIRST_STEPS))]]
    steps += [STEPS[i] for i in rng.integers(len(STEPS), size=rng.integers(5))]

    def run(side, x):
        for step in steps:
            x = step[side](x)
        return x

    return (lambda x: run(0, x)), (lambda a: run(1, a))


def random_expression(seed):
    """Two nests, or a nest and a plain array, under one operator; and its dense twin."""
    rng = np.random.default_rng(seed)
    sides = [random_nest(rng), random_nest(rng)]
    if seed % 4 < 2:
        sides[seed % 4] = (lambda x: x, lambda a: a)
    (f, dense_f), (g, dense_g) = sides
    op = (operator.matmul, operator.add, operator.matmul, operator.sub, matmul)[seed % 5]
    dense_op = operator.matmul if op is matmul else op
    return (lambda x, y: plain(op(f(x), g(y)))), (lambda a, b: dense_op(dense_f(a), dense_g(b)))


def plain(x):
    return x.to_dense() if isinstance(x, Structured) else x


def values(lib, x):
    return lib.to_numpy(plain(x))


@pytest.mark.routes("portable")
def test_a_random_nest_is_one_array_and_equals_the_dense_nest(lib):
    rng, a = np.random.default_rng(0), gaussian(SHAPE, "complex128")
    x = lib.asarray(a)
    for _ in range(200):
        nest, dense_nest = random_nest(rng)
        s = nest(x)
        base, form = flatten(s)
        assert type(base) is type(x)
        assert (s.shape, s.ndim, s.dtype, s.device) == (SHAPE, 3, x.dtype, x.device)
        np.testing.assert_array_equal(values(lib, rebuild(base, form)), dense_nest(a))
        if isinstance(s, Triangular):
            from_data = dense_triangle(lib.to_numpy(s.data), s.upper, s.unit_diagonal)
            np.testing.assert_array_equal(from_data, dense_nest(a))


@pytest.mark.costly
@pytest.mark.libraries("numpy", "cupy", *AUTODIFF)
def test_operators_on_random_nests_equal_the_dense_ones(lib):
    a, b = gaussian(SHAPE, "complex128"), gaussian(SHAPE, "complex128", 1)
    for seed in range(200):
        expression, reference = random_expression(seed)
        assert_close(lib.call(expression, a, b), reference(a, b))


@pytest.mark.costly
@pytest.mark.libraries(*AUTODIFF)
def test_gradients_through_random_nests_match_differences(lib):
    pair, weights = gaussian((2, *SHAPE), "complex128"), gaussian(SHAPE, "complex128", 1)
    w, is_torch = lib.asarray(weights), hasattr(lib, "torch")
    cases = [random_expression(seed) for seed in range(30 if is_torch else 12)]

    def gradients(x):
        return [lib.reverse(lambda x, f=f: (f(x[0], x[1]) * w).real.sum())(x) for f, _ in cases]

    for actual, (_, f) in zip(lib.jit(gradients)(lib.asarray(pair)), cases, strict=True):
        expected = numeric_gradient(lambda a, f=f: (f(*a) * weights).real.sum(), pair)
        actual = lib.to_numpy(actual)
        assert_matches_differences(actual if is_torch else actual.conj(), expected)


@pytest.mark.routes("portable")
def test_a_product_with_the_adjoint_of_a_diagonal_is_elementwise(lib):
    y, v = gaussian((4, 5), "complex64"), gaussian((5,), "complex64", 1)
    assert_close(lib.call(lambda y, v: matmul(y, Diagonal(v).H), y, v), y * v.conj())


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "torch")
def test_a_diagonal_of_a_million_entries_is_never_made_dense(lib):
    v, y = gaussian((10**6,), "float32"), gaussian((2, 10**6), "float32", 1)
    d = Diagonal(lib.asarray(v))
    assert_close(values(lib, lib.asarray(y) @ (2 * d - d).H), y * v)
    assert_close(lib.to_numpy((d @ Triangular(d, upper=True)).data), v * v)
    assert_close(values(lib, diffqr.solve_triangular(d, lib.asarray(y), left=False)), y / v)
    assert_close(lib.to_numpy(diffqr.qr(d, mode="r", positive=True).data), abs(v))


@pytest.mark.parametrize("dtype", ["complex128", "float64"])
def test_a_product_with_a_diagonal_allocates_its_result_alone(dtype):
    y, d = gaussian((512, 512), dtype), Diagonal(gaussian((512,), "complex128"))
    tracemalloc.start()
    try:
        result = y @ d.H
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * result.nbytes


def test_structure_is_kept_where_it_holds():
    a = gaussian((3, 3), "complex128")
    d, u, low = Diagonal(a[0]), Triangular(a, upper=True), Triangular(a, upper=False)
    for x in (d @ d.H, d + d, d - d.conj(), -d, 2 * d, d / 2, Triangular(u, upper=False)):
        assert isinstance(x, Diagonal)
    for x in (u @ low.H, u + low.T, u - u, -u, u * 2j, Triangular(Adjoint(a), upper=True)):
        assert isinstance(x, Triangular) and x.upper
    for x in (u @ low, u + low, d @ u, d + u, a @ d, Adjoint(a) @ Adjoint(a), -Adjoint(a)):
        assert type(x) is np.ndarray
    assert flatten(Adjoint(Transpose(u.conj()))) == flatten(u)
    assert Adjoint(a.real).form == Transpose(a.real).form
    assert d.T.form == d.form


@pytest.mark.parametrize("inner", [2, 3, 4])
def test_products_of_unit_trapezoids(inner):
    a, b = gaussian((3, inner)), gaussian((inner, 4), seed=1)
    s, t = (Triangular(x, upper=True, unit_diagonal=True) for x in (a, b))
    assert_close((s @ t).to_dense(), s.to_dense() @ t.to_dense())
    assert (s @ t).unit_diagonal == (inner >= 3)
    assert_close(Triangular(t.H, upper=True).to_dense(), np.eye(4, inner))


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "torch", "jax", "cupy")
def test_scalars_on_either_side(lib):
    a = gaussian((3, 3), "complex64")
    x, two = lib.asarray(a), lib.asarray(np.float32(2))
    for s in (Diagonal(x[0]).H, Triangular(x, upper=True, unit_diagonal=True).H, Adjoint(x)):
        expected = values(lib, s)
        assert_close(values(lib, -s), -expected)
        for c, value in ((2j, 2j), (np.float64(2), 2), (two, 2)):
            for result, factor in ((c * s, value), (s * c, value), (s / c, 1 / value)):
                assert result.dtype == x.dtype
                assert_close(values(lib, result), factor * expected)


def test_what_lies_outside_the_structure_is_never_read():
    a = np.array([[np.nan, 2.0], [np.inf, np.nan]])
    t = Triangular(a, upper=True, unit_diagonal=True)
    np.testing.assert_array_equal(t @ np.eye(2), [[1, 2], [0, 1]])
    np.testing.assert_array_equal(Diagonal([np.inf, 1]).to_dense(), [[np.inf, 0], [0, 1]])


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "strict", "torch")
@pytest.mark.parametrize(
    "shapes",
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((5, 1, 4, 3), (2, 3, 1)),
        ((2, 0), (0, 3)),
    ],
    ids=str,
)
def test_matmul_follows_numpy(lib, shapes):
    a, b = gaussian(shapes[0]), gaussian(shapes[1], "complex128", 1)
    assert_close(lib.call(matmul, a, b), a @ b)
    v = gaussian((2, a.shape[-1]), seed=2)
    assert_close(lib.call(lambda a, v: matmul(a, Diagonal(v)), a, v), a @ dense_diagonal(v))
    assert_close(lib.call(lambda v, b: matmul(Diagonal(v), b), v, b), dense_diagonal(v) @ b)


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "torch")
@pytest.mark.parametrize("dtypes", [("float16",) * 2, ("int32",) * 2, ("float64", "complex64")])
def test_a_diagonal_promotes_as_its_dense_matrix_does(lib, dtypes):
    for first, second in (dtypes, dtypes[::-1]):
        y, d = lib.asarray(np.ones((2, 2), first)), Diagonal(lib.asarray(np.ones(2, second)))
        assert (y @ d).dtype == (y + d).dtype == matmul(y, d.to_dense()).dtype


@pytest.mark.costly
@pytest.mark.parametrize("positive", [False, True])
def test_a_diagonal_factors_into_the_diagonals_of_the_dense_factors(lib, positive):
    v = np.array([[2, -3, 0, 1 + 2j], [-1 - 1j, 3j, 1e-200j, -1e200]])
    d = Diagonal(lib.asarray(v)).H
    factors = diffqr.qr(d, positive=positive)
    expected = lapack_qr(dense_diagonal(v.conj()), positive=positive)
    for y, dense in zip(factors, expected, strict=True):
        assert isinstance(y, Diagonal)
        np.testing.assert_allclose(values(lib, y), dense, rtol=1e-14)


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "strict", "torch")
def test_solve_triangular_reads_the_structure(lib):
    rng, a = np.random.default_rng(2), triangle(SHAPE, "complex128")
    for i in range(60):
        (f, dense_f), (g, dense_g) = random_nest(rng), random_nest(rng)
        t, b, dense_t, dense_b = f(lib.asarray(a)), g(lib.asarray(a)), dense_f(a), dense_g(a)
        options = {"left": i % 2 == 0}
        if not isinstance(t, Diagonal | Triangular):
            options["upper"], dense_t = True, np.triu(dense_t)
        if i % 3 == 0:
            b, dense_b = lib.asarray(a[0, 0]), a[0, 0]
        inverse = np.linalg.inv(dense_t)
        expected = inverse @ dense_b if options["left"] else dense_b @ inverse
        assert_close(values(lib, diffqr.solve_triangular(t, b, **options)), expected, 1024)


@pytest.mark.filterwarnings("error")
def test_a_diagonal_system_with_a_zero_pivot_or_a_unit_diagonal():
    d, b = Diagonal([0.0, 2.0]), np.ones(2)
    np.testing.assert_array_equal(diffqr.solve_triangular(d, b), [np.inf, 0.5])
    np.testing.assert_array_equal(diffqr.solve_triangular(d, b, unit_diagonal=True), b)


@pytest.mark.routes("core")
@pytest.mark.libraries("numpy", "cupy", *TORCH)
def test_the_core_reads_an_adjoint_where_it_lies(lib, monkeypatch):
    seen, get_plan = [], core.get_plan

    def watch(target, problem):
        seen.append((problem.operands[0], dict(problem.options)))
        return get_plan(target, problem)

    monkeypatch.setattr(core, "get_plan", watch)
    forget_calls()
    a = triangle((3, 3), "complex128")
    x = lib.asarray(a)
    t = Triangular(x, upper=True).H
    with lib.expect_runs(3):
        q, product, solution = (
            diffqr.qr(Adjoint(x)).Q,
            Adjoint(x) @ x,
            diffqr.solve_triangular(t, x),
        )
    assert seen[0][0] == core.Layout((3, 3), (1, 3), conj=True)
    assert seen[1][0] == seen[2][0] == core.Layout((3, 3), (3, 1))
    assert seen[1][1]["adjoint_a"] and seen[2][1]["adjoint"]
    assert_close(values(lib, q), lapack_qr(adjoint(a))[0])
    assert_close(values(lib, product), adjoint(a) @ a)
    assert_close(adjoint(np.triu(a)) @ values(lib, solution), a)


@pytest.mark.costly
@pytest.mark.libraries("jax", *TORCH)
@pytest.mark.parametrize("wrap", [Adjoint, lambda x: Diagonal(x[0]).H], ids=["adjoint", "diagonal"])
def test_derivatives_of_the_factors(lib, wrap):
    a, step = gaussian((3, 3), "complex128"), gaussian((3, 3), "complex128", 1)
    x, dx = lib.asarray(a), lib.asarray(step)

    def loss(x):
        q, r = diffqr.qr(wrap(x))
        return (plain(q) + plain(r)).imag.sum() + plain(diffqr.qr(wrap(x), mode="r")).real.sum()

    with diffqr.use_core("never"):
        expected = (loss(a + 1e-6 * step) - loss(a - 1e-6 * step)) / 2e-6
    for mode in (lib.forward, lib.reverse):
        slope = lib.jit(mode(lambda s: loss(x + s * dx)))(lib.asarray(0.0))
        assert_matches_differences(lib.to_numpy(slope), expected)


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch", "jax")
def test_a_gradient_comes_back_in_the_structure_of_its_argument(lib):
    a, weights = gaussian((3, 3)), gaussian((3, 3), seed=1)
    x, w = lib.asarray(a), lib.asarray(weights)
    for s, expected in (
        (Diagonal(x[0]), dense_diagonal(np.diag(weights))),
        (Adjoint(x), weights),
        (Triangular(x, upper=True).H, np.tril(weights)),
        (Triangular(x, upper=True, unit_diagonal=True), np.triu(weights, 1)),
    ):
        gradient = lib.reverse(lambda s: ((s + w) * w).sum())(s)
        assert type(gradient) is type(s) and gradient.form == s.form
        assert_close(values(lib, rebuild(gradient.base, s.form.tangent())), expected)


def mixed(y, d, t):
    return (
        matmul(d, d.H),
        t.H + Triangular(y, upper=False),
        (y - d) + (t - matmul(y, d.H)) + matmul(Adjoint(y), t),
        diffqr.qr(t.H).R,
    )


def check_transform(lib, transform, a, to_base):
    def arguments(x):
        return x, Diagonal(x[..., 0]), Triangular(x, upper=True, unit_diagonal=True)

    results = transform(mixed)(*arguments(to_base(a)))
    with diffqr.use_core("never"):
        references = mixed(*arguments(a))
    for actual, expected in zip(results, references, strict=True):
        assert getattr(actual, "form", None) == getattr(expected, "form", None)
        assert_close(values(lib, actual), plain(expected))


@pytest.mark.routes("portable")
@pytest.mark.libraries("jax")
@pytest.mark.parametrize("base", ["jax", "numpy"])
def test_they_pass_through_jit_and_vmap(lib, base):
    to_base = lib.asarray if base == "jax" else np.asarray
    a = triangle(SHAPE, "complex128")
    check_transform(lib, lambda f: lib.jit(lib.jax.vmap(f)), a, to_base)


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch")
def test_they_pass_through_torch_vmap(lib):
    check_transform(lib, lib.torch.func.vmap, triangle(SHAPE, "complex128"), lib.asarray)


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch")
def test_they_pass_through_torch_export(lib):
    class Model(lib.torch.nn.Module):
        def forward(self, y, d, t):
            return mixed(y, d, t)

    def exported(_):
        return lambda *xs: lib.torch.export.export(Model(), xs).module()(*xs)

    check_transform(lib, exported, triangle(SHAPE, "complex128"), lib.asarray)


@pytest.mark.costly
@pytest.mark.libraries(*TORCH)
def test_they_pass_through_torch_compile(lib):
    compiled = functools.partial(lib.torch.compile, fullgraph=True, backend="aot_eager")
    check_transform(lib, compiled, triangle(SHAPE, "complex128"), lib.asarray)


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch")
def test_a_compiled_function_follows_the_form_of_its_argument(lib):
    a = gaussian((3, 3), "complex128")
    x = lib.asarray(a)
    times = lib.torch.compile(matmul, fullgraph=True, backend="eager")
    for s in (Diagonal(x[0]), Diagonal(x[0]).H, Adjoint(x), Transpose(x)):
        assert_close(values(lib, times(x, s)), a @ values(lib, s))


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch")
def test_compiled_operators_keep_the_order_of_their_operands(lib):
    a = gaussian((3, 3))
    x = lib.asarray(a)
    s, t = Triangular(x, upper=True), np.triu(a)
    for f in (lambda s, y: s @ y, lambda s, y: y @ s, lambda s, y: s @ s.T):
        assert_close(values(lib, lib.torch.compile(f, backend="eager")(s, x)), f(t, a))
    for f in (lambda s, y: s - y, lambda s, y: y - s, lambda s, y: s / y[0, 0]):
        compiled = lib.torch.compile(f, backend="eager", fullgraph=True)
        assert_close(values(lib, compiled(s, x)), f(t, a))


def test_copies_and_text():
    t = Triangular(np.eye(1, dtype=complex), upper=False, unit_diagonal=True).H
    for clone in (copy.deepcopy(t), pickle.loads(pickle.dumps(t))):
        assert repr(clone) == "Triangular(array([[1.+0.j]]), upper=False, unit_diagonal=True).H"
    assert repr(Adjoint(t.base)) == "Transpose(array([[1.+0.j]])).conj()"


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "torch", "jax", "cupy")
def test_nothing_makes_one_dense_implicitly(lib):
    x = lib.asarray(np.ones((2, 2)))
    d = Diagonal(x[0])
    attempts = [np.asarray, np.sin, np.sum, list, bool, lambda d: d[0], lambda d: d + 1]
    attempts += [lambda d: x * d, lambda d: d * d, lambda d: d / x]
    if hasattr(lib, "torch"):
        attempts += [lib.torch.sin, lib.torch.linalg.qr, x.add_, x.matmul]
    for attempt in attempts:
        with pytest.raises(TypeError, match=r"to_dense\(\)"):
            attempt(d)


EYE = np.eye(2)
UPPER = Triangular(EYE, upper=True)
MISTAKES = [
    (lambda: Diagonal(1.0), ValueError, "Diagonal: v must have shape"),
    (lambda: Diagonal(["a"]), TypeError, "Diagonal: v must hold"),
    (lambda: Diagonal(Adjoint(np.ones((2, 3)))), ValueError, "Diagonal: .* must be square"),
    (lambda: Adjoint(EYE[0]), ValueError, "Adjoint: x must have shape"),
    (lambda: Triangular(EYE, upper=None), ValueError, "Triangular: upper must be"),
    (lambda: EYE @ Diagonal([1.0]), ValueError, r"matmul: .* got a \(2, 2\), b \(1, 1\)"),
    (lambda: matmul(EYE, 2.0), ValueError, r"matmul: .* got a \(2, 2\), b \(\)"),
    (lambda: Diagonal(EYE) @ np.ones((3, 2, 2)), ValueError, "matmul: the batch axes"),
    (lambda: EYE + Diagonal([1.0]), ValueError, "add: a and b must be matrices of one shape"),
    (lambda: diffqr.solve_triangular(UPPER.T, EYE, upper=True), ValueError, "contradict"),
    (lambda: diffqr.solve_triangular(UPPER, EYE, unit_diagonal=True), ValueError, "contradict"),
    (lambda: diffqr.solve_triangular(Adjoint(EYE), EYE), ValueError, "upper must be"),
]


@pytest.mark.parametrize(("attempt", "error", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_bad_input_gets_a_clear_error(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch", "jax")
def test_two_libraries_are_both_named(lib):
    d = Diagonal(lib.asarray(np.ones(2)))
    for attempt in (lambda: EYE @ d, lambda: EYE - d, lambda: lib.asarray(EYE) @ UPPER):
        with pytest.raises(TypeError, match=r"is from \w+ but b is from \w+"):
            attempt()


def test_a_first_operand_needs_no_earlier_call_to_pass_through_jit():
    pytest.importorskip("jax")
    script = """
import jax, numpy, diffqr
print(jax.jit(lambda d: d @ d)(diffqr.Diagonal(numpy.array([3.0]))).data)
"""
    assert run_python(script, JAX_PLATFORMS="cpu").strip() == "[9.]"
