"""A matrix is factored once: for a whole batch of right-hand sides, and for all derivatives."""

import numpy as np
import pytest

import diffqr
from diffqr.backends._eager import EagerBackend
from tests.support.lu import pivoted
from tests.support.processes import run_python
from tests.support.references import assert_close, gaussian

N, COUNT = 6, 11
W, B = pivoted((N, N), "float64"), gaussian((COUNT, N, 1))
B_BAR = np.linalg.solve(W.T, 2 * np.linalg.solve(W, B))
W_BAR = -(B_BAR @ np.linalg.solve(W, B).mT).sum(axis=0)


def loss(w, b):
    return (diffqr.solve(w, b) ** 2).sum()


def nests(vmap, grad):
    """Functions of W and B that give the gradient of W, and two ways to that of B."""

    def summed(w, b):
        return vmap(loss, (None, 0))(w, b).sum()

    def inside(w, b):
        return vmap(grad(loss, 1), (None, 0))(w, b)

    return [(grad(summed, 0), W_BAR), (grad(summed, 1), B_BAR), (inside, B_BAR)]


@pytest.fixture
def factored(monkeypatch):
    """The shapes of the matrices that the portable route factors, and of the factors it uses."""
    found, evaluate = {"lu_factor": [], "solve_again": []}, EagerBackend.evaluate

    def spy(self, op, inputs, options, route):
        found.get(op.name, []).append(tuple(inputs[0].shape))
        return evaluate(self, op, inputs, options, route)

    monkeypatch.setattr(EagerBackend, "evaluate", spy)
    return found


@pytest.mark.libraries("numpy", "torch")
@pytest.mark.routes("portable")
def test_second_derivatives_use_the_first_factors(lib, factored):
    lib.call(diffqr.grad(lambda w, b: diffqr.grad(loss)(w, b).sum()), W, B)
    assert factored["lu_factor"] == [(N, N)] and set(factored["solve_again"]) == {(N, N)}


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
def test_torch_maps_no_factors_that_the_batch_shares(lib, factored):
    for f, expected in nests(lib.torch.vmap, lib.torch.func.grad):
        assert_close(lib.call(f, W, B), expected, 256)
    assert factored["lu_factor"] == [(N, N)] * 3 and set(factored["solve_again"]) == {(N, N)}


@pytest.mark.libraries("jax")
@pytest.mark.routes("auto")
def test_jax_maps_no_factors_that_the_batch_shares(lib):
    for f, expected in nests(lib.jax.vmap, lib.jax.grad):
        lowered = lib.jax.jit(f).lower(W, B)
        assert f"{COUNT}x{N}x{N}" not in lowered.as_text()
        assert_close(np.asarray(lowered.compile()(W, B)), expected, 256)


def test_torch_factors_large_batches_after_set_num_threads():
    pytest.importorskip("torch")
    script = (
        "import signal, torch, diffqr; signal.alarm(60); torch.set_num_threads(2);"
        "a = torch.eye(200).flip(0).repeat(2, 1, 1); print(diffqr.det(a).tolist())"
    )
    assert run_python(script, DIFFQR_CORE="never").strip() == "[1.0, 1.0]"
