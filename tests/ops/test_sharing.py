"""A matrix that a batch shares reaches its op once, however the batch is written."""

import numpy as np
import pytest

import diffqr
from diffqr import ops
from tests.support.references import assert_close, gaussian

N, BATCH = 6, 5
W = gaussian((N, N)) + 4 * np.eye(N)
SOLVERS = {
    "solve": (diffqr.solve, W),
    "lstsq": (lambda w, b: diffqr.lstsq(w, b).solution, W),
    "damped": (lambda w, b: diffqr.lstsq(w, b, damp=1e-9).solution, W),
    "solve_triangular": (lambda w, b: diffqr.solve_triangular(w, b, upper=True), np.triu(W)),
    "matmul": (diffqr.matmul, np.linalg.inv(W)),
}


@pytest.fixture
def widest(lib, monkeypatch):
    """The most N x N matrices that one operand of any op has held."""
    counts, backend = [0], type(diffqr.backends.find_backend(lib.asarray(W)))

    def watch(method):
        original = getattr(backend, method)

        def watched(self, op, inputs, *others):
            outputs = original(self, op, inputs, *others)
            # The batch axes of vmap are hidden, until its rule comes back here without them.
            for shape in ops.shapes_of((*inputs, *outputs)) if outputs else ():
                if shape and min(shape[-2:], default=0) >= N and len(shape) > 1:
                    counts.append(np.prod(shape[:-2], dtype=int))
            return outputs

        monkeypatch.setattr(backend, method, watched)

    watch("apply"), watch("launch")
    if hasattr(lib, "jax"):  # its rules of vmap may bind a primitive without the adapter
        from diffqr.backends.jax._primitives import Value

        results = Value.results

        def evaluated(self, avals):
            shapes = [x.shape for x in avals if x.ndim > 1 and min(x.shape[-2:]) >= N]
            counts.extend(np.prod(shape[:-2], dtype=int) for shape in shapes)
            return results(self, avals)

        monkeypatch.setattr(Value, "results", evaluated)
        lib.jax.clear_caches()
    return lambda: max(counts)


@pytest.mark.libraries("numpy", "torch", "jax")
@pytest.mark.routes("portable")
@pytest.mark.parametrize("name", SOLVERS)
def test_broadcasting_and_its_gradient(lib, widest, name):
    (f, matrix), b = SOLVERS[name], gaussian((BATCH, N, 1))
    w = lib.asarray(W)
    x, pullback = diffqr.vjp(f, w, lib.asarray(b))
    _, b_bar = pullback(lib.asarray(b))
    assert_close(lib.to_numpy(x), np.linalg.solve(matrix, b))
    assert_close(lib.to_numpy(b_bar), np.linalg.solve(matrix.T, b))
    assert widest() == 1


@pytest.mark.libraries("torch", "jax")
@pytest.mark.routes("portable")
@pytest.mark.parametrize("name", ["solve", "solve_triangular", "matmul"])
def test_vmap_of_a_value_a_tangent_and_a_gradient(lib, widest, name):
    (f, matrix), b, w = SOLVERS[name], gaussian((BATCH, N)), lib.asarray(W)
    module = lib.jax if hasattr(lib, "jax") else lib.torch.func
    point = lib.asarray(b[0])
    linear_maps = {
        "value": (lambda v: f(w, v), matrix),
        "tangent": (lambda v: module.jvp(lambda b: f(w, b), (point,), (v,))[1], matrix),
        "gradient": (lambda v: module.vjp(lambda b: f(w, b), point)[1](v)[0], matrix.T),
    }
    for kind, (g, system) in linear_maps.items():
        found = module.vmap(g)(lib.asarray(b))
        assert_close(lib.to_numpy(found), np.linalg.solve(system, b.T).T)
        assert widest() == 1, kind


@pytest.mark.libraries("numpy", "strict", "torch")
@pytest.mark.routes("portable")
def test_any_pattern_of_shared_axes_gives_the_broadcast_results(lib):
    rng = np.random.default_rng(0)
    for _ in range(25):
        batch = rng.integers(1, 4, rng.integers(1, 4))
        own = [tuple(np.where(rng.random(len(batch)) < 0.5, batch, 1).tolist()) for _ in "ab"]
        a, b = gaussian((*own[0], 5, 3), seed=1), gaussian((*own[1], 5, 2), seed=2)
        x, residuals, rank = lib.call(diffqr.lstsq, a, b)
        assert_close(x, np.linalg.pinv(a) @ b)
        assert_close(residuals, np.sum((a @ x - b) ** 2, axis=-2))
        np.testing.assert_array_equal(rank, np.full(x.shape[:-2], 3), strict=True)
        assert x.flags.c_contiguous or own[0] == own[1]
        t = a[..., :3, :] + 4 * np.eye(3)
        y = lib.call(diffqr.solve_triangular, t, b[..., :3, :].mT, upper=True, left=False)
        assert_close(y @ np.triu(t), np.broadcast_to(b[..., :3, :].mT, y.shape))
