"""hermitian_function under each framework's own transforms, and what it asks of f."""

import numpy as np
import pytest
import scipy.special

import diffqr
from tests.support.references import assert_close

pytestmark = [pytest.mark.eigh, pytest.mark.routes("auto")]

# The entry [0, 1] of (2 I + E)^p is p 2^(p - 1) E[0, 1], to first order.
A, P = 2 * np.eye(2) + 1e-13 * (1 - np.eye(2)), np.array(3.0)
X_BAR, P_BAR = 6 * (1 - np.eye(2)) + np.diag([12, 0]), 8 * np.log(2)


def loss(x, p):
    y = diffqr.hermitian_function(x, lambda w: w**p)
    return y[0, 0] + y[0, 1]


def assert_right(lib, gradients):
    for found, expected in zip(gradients, (X_BAR, P_BAR), strict=True):
        found = lib.to_numpy(found)
        assert_close(found, np.broadcast_to(expected, found.shape), floor=1e-10)


@pytest.mark.libraries("torch", "torch-cuda")
@pytest.mark.parametrize("way", ["plain", "checkpoint", "compile", "export", "vmap"])
def test_torchs_backward(lib, way, request):
    torch, f = lib.torch, loss
    inputs = lib.asarray(A), lib.asarray(P)
    if way == "checkpoint":
        from torch.utils.checkpoint import checkpoint

        def f(*xs):
            return checkpoint(loss, *xs, use_reentrant=False)
    elif way == "compile":
        f = torch.compile(loss, fullgraph=True, backend="aot_eager")
    elif way == "export":
        old, reason = torch.__version__ < "2.12", "torch cannot export its own torch.func.jvp"
        request.applymarker(pytest.mark.xfail(old, reason=reason, strict=True))
        module = type("Loss", (torch.nn.Module,), {"forward": lambda self, x, p: loss(x, p)})
        f = torch.export.export(module(), inputs).module()
    elif way == "vmap":
        f, inputs = torch.vmap(loss), [torch.stack([x, x]) for x in inputs]
    inputs = [x.requires_grad_() for x in inputs]
    assert_right(lib, torch.autograd.grad(f(*inputs).sum(), inputs))


@pytest.mark.libraries("torch", "jax")
@pytest.mark.parametrize("mode", ["jacrev", "jacfwd"])
def test_both_modes_with_a_mapped_parameter(lib, mode):
    module = lib.jax if hasattr(lib, "jax") else lib.torch.func
    mapped = module.vmap(getattr(module, mode)(loss, (0, 1)), (None, 0))
    assert_right(lib, lib.jit(mapped)(lib.asarray(A), lib.asarray([P, P])))


@pytest.mark.libraries("torch")
def test_torchs_inference_mode(lib):
    with lib.torch.inference_mode():
        assert_close(lib.call(loss, A, P), 8, floor=1e-10)


@pytest.mark.libraries("torch")
def test_f_must_stay_in_its_library(lib):
    with pytest.raises(TypeError, match=r"x is from torch but f\(w\) is from numpy"):
        diffqr.hermitian_function(lib.asarray(A).requires_grad_(), lambda w: w.detach().numpy())


def test_a_plain_call_takes_any_function_once():
    calls = []
    y = diffqr.hermitian_function(A, lambda w: calls.append(w) or scipy.special.erf(w))
    assert len(calls) == 1
    assert_close(y, scipy.special.erf(2) * np.eye(2), floor=1e-12)


def test_f_may_write_to_its_argument():
    def doubled(w):
        w *= 2
        return w

    a = np.diag([1.0, 3.0])
    assert diffqr.grad(lambda x: diffqr.hermitian_function(x, doubled)[0, 1])(a)[0, 1] == 1


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        ("log", TypeError, "f must be a function, got str"),
        (lambda w: 1.0, TypeError, "f must return an array, got float"),
        (np.sum, ValueError, r"f must act on each eigenvalue.*\(2,\)"),
        (lambda w: w[:1], ValueError, r"f must act on each eigenvalue.*\(1,\)"),
    ],
)
def test_a_bad_f_is_named(f, error, message):
    for x in A, diffqr.Diagonal(np.ones(2)):
        with pytest.raises(error, match=f"^hermitian_function: {message}"):
            diffqr.hermitian_function(x, f)
