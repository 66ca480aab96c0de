"""The transforms, with one body on every library."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pytest

import diffqr
from diffqr.autodiff._nests import flatten
from tests.support.references import (
    assert_close,
    assert_matches_differences,
    difference,
    gaussian,
    lapack_qr,
    numeric_gradient,
)

portable = pytest.mark.routes("portable")
on_cpu = pytest.mark.libraries("numpy", "strict", "torch", "jax")


def total(x):
    return diffqr.array_namespace(x).sum(x)


def compiled(lib, f):
    """One JAX compilation in place of one for each operation."""
    return lib.jit(f) if hasattr(lib, "jit") else f


@pytest.mark.costly
@pytest.mark.parametrize("shape", [(4, 4), (4, 6)], ids=str)
def test_sums_of_the_factors(lib, shape):
    a = gaussian(shape)
    used = [(0,), (1,), (0, 1)]

    def gradients(x):
        by_grad = [
            diffqr.grad(lambda x, u=u: sum(total(diffqr.qr(x)[i]) for i in u))(x) for u in used
        ]
        factors, pullback = diffqr.vjp(diffqr.qr, x)
        ones = [diffqr.array_namespace(x).ones_like(y) for y in factors]
        return by_grad, [pullback([ones[i] if i in u else None for i in (0, 1)])[0] for u in used]

    for results in compiled(lib, gradients)(lib.asarray(a)):
        for u, g in zip(used, results, strict=True):
            expected = numeric_gradient(lambda a, u=u: sum(lapack_qr(a)[i].sum() for i in u), a)
            assert_matches_differences(lib.to_numpy(g), expected)


@pytest.mark.libraries("numpy", "cupy")
def test_the_tape_runs_the_fused_pullback_on_the_route_of_the_call(lib):
    a = gaussian((4, 4))
    with lib.expect_runs(2):
        r, pullback = diffqr.vjp(lambda x: diffqr.qr(x, mode="r"), lib.asarray(a))
        with diffqr.use_core("never"):
            (g,) = pullback(r)
    assert_close(lib.to_numpy(g), a)


@dataclasses.dataclass
class State:
    h: Any
    c: Any = None


@pytest.mark.costly
def test_assigning_to_a_field(lib):
    a, h = gaussian((3, 2)), gaussian((4, 3, 2), seed=1)
    x, state = lib.asarray(a), State(lib.asarray(h))

    def loss(x, s):
        s.c = diffqr.einsum("tb,dtb->db", x, s.h)
        return total(s.c)

    assert_close(lib.to_numpy(diffqr.grad(loss)(x, state)), h.sum(axis=0))
    by_field = diffqr.grad(loss, 1)(x, state)
    assert_close(lib.to_numpy(by_field.h), np.broadcast_to(a, h.shape))
    assert by_field.c is None
    assert state.c is None
    for _ in range(2):  # closed over, it is really changed
        assert_close(lib.to_numpy(diffqr.grad(lambda x: loss(x, state))(x)), h.sum(axis=0))
        (g,) = diffqr.vjp(lambda x: loss(x, state), x)[1](1.0)
        assert_close(lib.to_numpy(g), h.sum(axis=0))
    assert tuple(state.c.shape) == (4, 2)


@portable
def test_the_pullback_of_a_filled_matrix(lib):
    w = gaussian((10, 10))
    like = lib.asarray(w)
    xp = diffqr.array_namespace(like)
    y, pullback = diffqr.vjp(lambda a: xp.full((10, 10), a), 2.1, like=like)
    assert type(y) is type(like)
    assert_close(lib.to_numpy(y), np.full((10, 10), 2.1))
    for scale in (1.0, 2.0):
        (g,) = pullback(like * scale)
        assert g.device == like.device
        assert_close(lib.to_numpy(g), scale * w.sum())
    with pytest.raises(TypeError, match=r"real scalar, got .*\(10, 10\).*use vjp"):
        diffqr.grad(lambda a: xp.full((10, 10), a), like=like)(2.1)


@portable
def test_creation_keeps_gradients(lib):
    like = lib.asarray(np.ones(2, np.float32))
    xp = diffqr.array_namespace(like)

    def loss(a, b):
        parts = xp.full_like(like, a), xp.linspace(a, b, 3), xp.asarray([[a, 2.0], [b, b]])
        return sum(xp.sum(y) for y in parts) + xp.asarray(b, copy=True)

    gradients = compiled(lib, lambda x: diffqr.grad(loss, (0, 1), like=x)(1.0, 2))(like)
    assert [(float(g), lib.dtype_name(g)) for g in gradients] == [(4.5, "float32")] * 2


@portable
def test_a_result_built_by_writing(lib):
    xpx = pytest.importorskip("array_api_extra")
    a = gaussian((3,))

    def f(x):
        xp = diffqr.array_namespace(x)
        out = xp.zeros((2, 3), dtype=x.dtype, device=getattr(x, "device", None))
        out = xpx.at(out, (0, ...)).set(x * x)
        return xp.sum(xpx.at(out, (..., 1)).add(x[2]))

    assert_close(lib.to_numpy(diffqr.grad(f)(lib.asarray(a))), 2 * a + [0, 0, 2])


@portable
@pytest.mark.libraries("numpy", "strict", "torch", "cupy")
def test_arguments_are_never_changed(lib):
    def f(x, fixed):
        xp = diffqr.array_namespace(x)
        out = xp.zeros_like(fixed["w"])
        x *= 2
        x[0] = 0
        fixed["w"] += x
        fixed["new"] = 1
        out[1:] = fixed["w"][1:] ** 2
        return xp.sum(out)

    x, fixed = lib.asarray([1.0, 2.0]), {"w": lib.asarray([3.0, 4.0])}
    assert lib.to_numpy(diffqr.grad(f)(x, fixed=fixed)).tolist() == [0, 32]
    assert lib.to_numpy(x).tolist() == [1, 2]
    assert {key: lib.to_numpy(w).tolist() for key, w in fixed.items()} == {"w": [3, 4]}


@portable
@on_cpu
def test_complex_derivatives_follow_one_convention(lib):
    a, v, w = (gaussian((3, 2), "complex128", seed) for seed in range(3))

    def f(x):
        return diffqr.qr(x * x).Q

    def both(x, v, w):
        xp = diffqr.array_namespace(x)
        gradient = diffqr.grad(lambda x: xp.sum(xp.real(xp.conj(w) * f(x))))(x)
        return gradient, diffqr.vjp(f, x)[1](w)[0], diffqr.jvp(f, (x,), (v,))[1]

    gradient, pulled, pushed = lib.call(compiled(lib, both), a, v, w)
    expected = numeric_gradient(lambda a: np.vdot(w, lapack_qr(a * a)[0]).real, a)
    assert_matches_differences(gradient, expected)
    assert_matches_differences(pulled, expected)
    assert_matches_differences(pushed, difference(lambda s: lapack_qr((a + s * v) ** 2)[0]))


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    scale: Any
    steps: int = 2

    def __post_init__(self):
        assert self.steps > 0


@portable
@on_cpu
def test_a_gradient_has_the_nest_of_its_argument(lib):
    x, index = lib.asarray([1.0, 2.0]), lib.asarray([1])
    nest = {"pair": Pair([x, "name"], Frozen(3.0)), "more": defaultdict(list, index=index)}

    def loss(p):
        (x, name), frozen = p["pair"]
        picked = diffqr.array_namespace(p).take(x, p["more"]["index"])
        return total(picked) * frozen.scale**frozen.steps, {"name": name, "x": x * 2}

    (value, aux), g = diffqr.value_and_grad(loss, has_aux=True)(nest)
    assert (float(value), aux["name"], lib.to_numpy(aux["x"]).tolist()) == (18, "name", [2, 4])
    assert type(aux["x"]) is type(x)
    assert (type(g["pair"]), type(g["pair"].second)) == (Pair, Frozen)
    assert (g["more"], g["more"].default_factory) == ({"index": None}, list)
    leaves = [None if y is None else lib.to_numpy(y).tolist() for y in flatten(g)[0]]
    assert leaves == [[0, 9], None, 12, None, None]


@portable
def test_a_pullback_adds_into_buffers(lib):
    x = lib.asarray([1.0, 2.0])
    out, pullback = diffqr.vjp(lambda p, y: {"a": p["x"] * y, "b": (y, 7)}, {"x": x}, x)
    assert out["b"][1] == 7
    into = ({"x": lib.asarray([10.0, 10.0])}, lib.asarray([0.0, 0.0]))
    result = pullback({"b": None, "a": x}, into=into)
    result = pullback({"a": None, "b": (x, None)}, into=result)
    assert [lib.to_numpy(y).tolist() for y in flatten(result)[0]] == [[11, 14], [2, 6]]
    in_place = "jax" not in type(x).__module__
    assert [new is old for new, old in zip(result, into, strict=True)] == [in_place] * 2
    with pytest.raises(ValueError, match=r"into must have shape \(2,\)"):
        pullback({"a": x, "b": None}, into=(result[0], x[:1]))
    assert lib.to_numpy(result[0]["x"]).tolist() == [11, 14]


@portable
@on_cpu
def test_derivatives_nest_without_confusing_levels(lib):
    one = lib.asarray(1.0)
    assert float(diffqr.grad(lambda x: x * diffqr.grad(lambda y: x + y)(x))(one)) == 1
    assert float(diffqr.grad(lambda x: x * diffqr.grad(lambda y: x * y)(x))(one)) == 2
    assert float(diffqr.grad(lambda x: diffqr.jvp(lambda y: x * y**2, (x,), (x,))[1])(one)) == 6
    assert float(diffqr.grad(diffqr.grad(diffqr.grad(lambda x: x**4)))(one)) == 24
    assert float(diffqr.grad(lambda x: diffqr.stop_gradient({"x": x})["x"] * x)(one)) == 1
    assert float(diffqr.grad(lambda x: 2.0)(one)) == 0


@portable
@on_cpu
def test_jacobians(lib):
    a, b = gaussian((2, 3)), gaussian((3,), seed=1)

    def f(x, y):
        return {"product": x @ y, "turned": y * (1 + 2j), "none": y[:0]}

    blocks = diffqr.jacobian(f, (0, 1))(lib.asarray(a), lib.asarray(b))
    assert_close(lib.to_numpy(blocks["product"][0]), np.eye(2)[:, :, None] * b)
    assert_close(lib.to_numpy(blocks["product"][1]), a)
    assert_close(lib.to_numpy(blocks["turned"][1]), np.eye(3) * (1 + 2j))
    assert tuple(blocks["none"][0].shape) == (0, 2, 3)
    gram = diffqr.grad(lambda x: total(diffqr.qr(x, mode="r") ** 2))
    hessian = lib.call(compiled(lib, diffqr.jacobian(gram)), a.T)
    assert_close(hessian, 2 * np.eye(6).reshape(3, 2, 3, 2))


@portable
@on_cpu
def test_structured_operands_get_gradients_in_their_structure(lib):
    a, v, w = gaussian((3, 3), "complex128"), gaussian((3,), "complex128"), gaussian((3, 3), seed=1)
    x, weight = lib.asarray(a), lib.asarray(w + 1j * w.T)
    xp = diffqr.array_namespace(x)
    unit = diffqr.Triangular(x, upper=True, unit_diagonal=True)
    operands = [diffqr.Diagonal(lib.asarray(v)).H, unit.H, diffqr.Adjoint(x)]
    masks = [np.eye(3), np.tri(3, k=-1), np.ones((3, 3))]

    def loss(operands):
        return sum(xp.sum(xp.real(diffqr.matmul(xp.conj(weight).mT, s)) * eye) for s in operands)

    eye = lib.asarray(np.eye(3))
    for g, s, mask in zip(diffqr.grad(loss)(operands), operands, masks, strict=True):
        assert g.form == s.form.tangent()
        assert_close(lib.to_numpy(g.to_dense()), (w + 1j * w.T) * mask)

    # The flags of a cotangent need not be those of its output.
    _, pullback = diffqr.vjp(lambda x: diffqr.Triangular(x, upper=True, unit_diagonal=True).H, x)
    (g,) = pullback(diffqr.Triangular(weight, upper=False))
    assert_close(lib.to_numpy(g), np.triu((w + 1j * w.T).conj().T, 1))
    with pytest.raises(TypeError, match="must be a structured operand"):
        pullback(diffqr.Triangular(weight, upper=True))


@portable
@on_cpu
def test_bad_input_gets_the_same_error_everywhere(lib):
    x = lib.asarray([1.0, 2.0])
    pullback = diffqr.vjp(lambda x: (x, x), x)[1]
    for error, message, call in [
        (TypeError, "f must be a function", lambda: diffqr.grad(x)),
        (ValueError, "argnums must name", lambda: diffqr.grad(total, 1)(x)),
        (ValueError, "each once", lambda: diffqr.grad(total, (0, -1))(x)),
        (TypeError, "argument 0 must hold floating", lambda: diffqr.grad(total)(x > 1)),
        (TypeError, "argument 1 .* got object", lambda: diffqr.vjp(total, x, object())),
        (TypeError, "at least one", lambda: diffqr.vjp(total)),
        (TypeError, "like must be an array", lambda: diffqr.grad(total, like="torch")(1.0)),
        (TypeError, "real scalar, got a complex", lambda: diffqr.grad(lambda x: x[0] * 1j)(x)),
        (TypeError, "real scalar, got tuple", lambda: diffqr.grad(lambda x: (x[0], 1))(x)),
        (TypeError, "must return a pair", lambda: diffqr.grad(total, has_aux=True)(x)),
        (TypeError, "must return floating", lambda: diffqr.grad(lambda x: None)(x)),
        (TypeError, "cotangent must be a tuple", lambda: pullback(x)),
        (ValueError, r"must have shape \(2,\)", lambda: pullback((x, 1.0))),
        (TypeError, "must be real", lambda: pullback((x * 1j, x))),
        (TypeError, "into must be a tuple", lambda: pullback((x, x), into=x)),
        (TypeError, "primals must be a tuple", lambda: diffqr.jvp(total, x, x)),
        (TypeError, "tangents must be a tuple", lambda: diffqr.jvp(total, (x,), (x, x))),
        (TypeError, "real and imaginary", lambda: diffqr.jacobian(lambda z: z)(x * 1j)),
    ]:
        with pytest.raises(error, match=message):
            call()
