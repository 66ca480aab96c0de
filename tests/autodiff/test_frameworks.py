"""The transforms among those of torch and JAX."""

import dataclasses
import types

import numpy as np
import pytest

import diffqr
from tests.support.references import assert_close, gaussian

pytestmark = pytest.mark.routes("portable")
A = gaussian((2, 4, 3))


@dataclasses.dataclass
class Model:
    x: object
    scale: object


def loss(model):
    xp = diffqr.array_namespace(model)
    r = xp.linalg.qr(model.x).R
    model.x = xp.full((3,), model.scale) * diffqr.einsum("...ij,...ij->...j", r, r)
    return xp.sum(model.x)


def gradient(x):
    return diffqr.grad(loss)(Model(x, 0.5)).x


@pytest.mark.libraries("torch")
def test_they_compose_with_torch(lib):
    torch, x = lib.torch, lib.asarray(A)
    assert_close(lib.to_numpy(torch.func.vmap(gradient)(x)), A)
    assert_close(lib.to_numpy(torch.func.jvp(gradient, (x,), (x,))[1]), A, 256)
    with torch.no_grad():
        assert_close(lib.to_numpy(gradient(x)), A)
    gradient(x.requires_grad_()).sum().backward()
    assert_close(lib.to_numpy(x.grad), np.ones_like(A), 256)


@pytest.mark.libraries("torch")
def test_they_compile_to_one_graph(lib, request):
    reason = "torch 2.9 cannot trace a dataclass's __dict__; see docs/limits.md"
    request.applymarker(pytest.mark.xfail(lib.torch.__version__ < "2.10", reason=reason))

    def both(x):
        by_diagonal = diffqr.grad(lambda d: diffqr.matmul(x, d).sum())(diffqr.Diagonal(x[0, 0]))
        return gradient(x), by_diagonal.data

    first, second = lib.call(lib.torch.compile(both, fullgraph=True, backend="aot_eager"), A)
    assert_close(first, A)
    assert_close(second, A.sum(axis=(0, 1)))


@pytest.mark.libraries("torch")
def test_the_gradient_by_one_tensor_compiles_to_one_graph(lib):
    f = diffqr.value_and_grad(lambda x: diffqr.qr(x).R.square().sum() / 2)
    loss, found = lib.call(lib.torch.compile(f, fullgraph=True, backend="aot_eager"), A)
    assert_close(loss, np.sum(A**2) / 2)
    assert_close(found, A)


@pytest.mark.libraries("torch")
def test_other_arguments_and_aux_compile_to_one_graph(lib):
    def loss(x, fixed, scale):
        xp = diffqr.array_namespace(x, fixed)
        held = diffqr.stop_gradient({"x": (x,)})["x"][0]
        return xp.sum(x * held * fixed["w"][0]) * scale, {"twice": [2 * x], "name": "loss"}

    def both(x):
        g, aux = diffqr.grad(loss, has_aux=True)(x, {"w": [x]}, scale=2.0)
        return g, aux["twice"][0]

    g, twice = lib.call(lib.torch.compile(both, fullgraph=True, backend="aot_eager"), A)
    assert_close(g, 2 * A**2)
    assert_close(twice, 2 * A)


@pytest.mark.libraries("jax")
def test_they_compose_with_jax(lib):
    jax = lib.jax
    both = jax.jit(lambda x: (jax.vmap(gradient)(x), jax.grad(lambda x: gradient(x).sum())(x)))
    first, second = lib.call(both, A)
    assert_close(first, A)
    assert_close(second, np.ones_like(A), 256)


@pytest.mark.libraries("numpy", "torch", "jax")
def test_what_a_closed_over_object_holds_afterwards(lib):
    held, x = types.SimpleNamespace(), lib.asarray(A)

    def f(x):
        held.y = 2 * x
        return held.y.sum()

    diffqr.grad(f)(x)
    if hasattr(lib, "jax"):
        assert isinstance(held.y, lib.jax.core.Tracer)
    else:
        assert held.y.tolist() == (2 * A).tolist()
        assert_close(lib.to_numpy(diffqr.grad(lambda x: (held.y * x).sum())(x)), 2 * A)


@pytest.mark.libraries("torch", "jax")
def test_two_libraries_in_one_call_are_an_error(lib):
    x = lib.asarray(A)
    with pytest.raises(TypeError, match="got an array of numpy"):
        diffqr.vjp(lambda x, y: x, x, A)
    with pytest.raises(TypeError, match="like="):
        diffqr.vjp(lambda a: a * x, 2.0)
    with pytest.raises(TypeError, match="arrays of both"):
        diffqr.array_namespace(x, A)
