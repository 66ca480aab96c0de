"""What is particular to the tape: its arrays, its memory, and its refusal to drop a gradient."""

import copy
import math
import pickle
import threading
import tracemalloc

import array_api_compat
import numpy as np
import pytest
import scipy.special

import diffqr
from tests.support.references import assert_close, gaussian

xp = diffqr.array_namespace(np.ones(1))
X = gaussian((3,))


def store(x):
    np.zeros(3)[:] = x


def add_in_place(x):
    total = np.zeros(3)
    total += x


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("numpy.sin", np.sin),
        ("numpy.multiply", lambda x: np.multiply(x, x)),
        ("numpy.sum", np.sum),
        ("numpy.linalg.norm", np.linalg.norm),
        ("numpy.concatenate", lambda x: np.concatenate([X, x])),
        ("numpy.add into a plain array", add_in_place),
        ("erf", scipy.special.erf),
        ("Conversion to a plain array", np.asarray),
        ("Conversion to a plain array", lambda x: np.array([x, x])),
        ("Conversion to a plain array", store),
        ("DLPack export", np.from_dlpack),
        (r"float\(\)", lambda x: math.sin(x[0])),
        ("pickle", pickle.dumps),
        ("'item'", lambda x: x[0].item()),
        ("fft.fft", lambda x: xp.fft.fft(x)),
        ("interp", lambda x: xp.interp(X, X, fp=x)),
        ("arange", lambda x: xp.arange(x[0], 9)),
    ],
)
def test_a_gradient_is_never_dropped_silently(name, f):
    with pytest.raises((TypeError, AttributeError), match=f"{name} has no derivative rule.*stop_g"):
        diffqr.vjp(f, X)
    diffqr.vjp(lambda x: (f(diffqr.stop_gradient(x)), x)[1], X)


def test_writes_that_would_lose_something_are_errors():
    def write(dtype):
        return lambda x: xp.zeros(3, dtype=dtype).__setitem__(..., x)

    for error, message, f in [
        (TypeError, "cannot write float64 values into an array of int", write(xp.int64)),
        (TypeError, "cannot write complex128 values", lambda x: x.__imul__(1j)),
        (ValueError, "cannot write shape", lambda x: x.__iadd__(np.ones((2, 3)))),
        (ValueError, "read-only view", lambda x: xp.broadcast_to(x, (2, 3)).__iadd__(1)),
        (ValueError, "read-only", lambda x: np.copyto(diffqr.stop_gradient(x), 0)),
        (TypeError, "sum: .* does not take where", lambda x: xp.sum(x, where=X > 0)),
    ]:
        with pytest.raises(error, match=message):
            diffqr.vjp(f, X)
    with pytest.raises(NotImplementedError, match="full_matrices=False"):
        diffqr.grad(lambda x: xp.linalg.svd(x[:, None]).U.sum())(X)


@pytest.mark.routes("portable")
@pytest.mark.libraries("numpy", "cupy")
def test_plain_arrays_mix_with_traced_ones(lib):
    w = lib.asarray(X)

    def loss(x, fixed):
        xp = array_api_compat.array_namespace(x, fixed, x > 0)
        assert xp is diffqr.array_namespace(x, w)
        plain = lib.xp.exp(fixed) * lib.xp.asarray(diffqr.stop_gradient(x))
        return w @ x + xp.sum(w * x + (w - x) + np.float64(2) * x + (w < x) + plain) + w @ fixed

    assert_close(lib.to_numpy(diffqr.grad(loss)(w, w)), 2 * X + 1)
    with pytest.raises(TypeError, match=r"sin has no derivative rule.*stop_gradient"):
        diffqr.vjp(lib.xp.sin, w)
    with pytest.raises(TypeError, match=r"no derivative rule.*stop_gradient"):
        diffqr.vjp(lib.xp.asarray, w)
    with pytest.raises(TypeError, match=r"use diffqr\.array_namespace"):
        diffqr.vjp(lambda x: array_api_compat.array_namespace(x, w), w)


@pytest.mark.routes("core")
@pytest.mark.libraries("cupy")
def test_data_stays_on_the_device(lib):
    from cupyx import allow_synchronize

    def loss(x, scale):
        xp = diffqr.array_namespace(x)
        out = xp.zeros_like(x)
        out[1:] = diffqr.qr(x).R[1:] * scale
        return xp.sum(out * out)

    x = lib.asarray(gaussian((4, 4)))
    expected = diffqr.grad(loss)(x, 2.0)
    with allow_synchronize(False):
        found = diffqr.grad(loss, (0, 1))(x, 2.0)[0]
    assert_close(found.get(), expected.get())


def test_outside_a_transform_the_namespace_gives_plain_arrays():
    results = xp.zeros(2), xp.sin(X), xp.stack([X, X]), xp.cumsum(X), xp.linalg.qr(X[None]).Q
    assert {type(y) for y in results} == {np.ndarray}
    assert (xp.pi, xp.float32, xp.finfo(X).bits) == (np.pi, np.float32, 64)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(90_000):
            x = x * 1.0001
        for _ in range(10_000):  # views of views
            x = x[::-1]
        return x[0]

    assert_close(diffqr.grad(chain)(X), [1.0001**90_000, 0, 0], floor=1e-10)


def test_the_tape_keeps_only_what_rules_read_and_frees_it_going_back():
    x, held, sizes = np.ones(2**15), [], []

    class Probe(int):
        def conjugate(self):  # the rule of the first product calls this last of all
            sizes.append(tracemalloc.get_traced_memory()[0])
            return 1

    def loss(x):
        x = x * Probe(1)
        for _ in range(20):
            x = xp.sin(x) + 1 - 1
        held.append(x)
        sizes.append(tracemalloc.get_traced_memory()[0])
        return xp.sum(x)

    tracemalloc.start()
    try:
        diffqr.grad(loss)(x)
    finally:
        tracemalloc.stop()
    assert [size // x.nbytes for size in sizes] == [21, 2]


def test_gradients_are_new_and_writable():
    cotangent = np.ones(3)
    gradients = [
        *diffqr.vjp(lambda x, y: x + y, X, X)[1](cotangent),
        *diffqr.grad(lambda x, y: xp.sum((x + y) * 2), (0, 1))(X, X),
        diffqr.grad(xp.sum)(X),
    ]
    for i, g in enumerate(gradients):
        g[0] = 5
        assert g[1] != 5
        assert not any(np.shares_memory(g, other) for other in [cotangent, *gradients[:i]])


def test_a_pullback_outlives_changes_to_inputs_and_results():
    x = X.copy()
    y, pullback = diffqr.vjp(lambda x: xp.exp(x * x), x)
    x[:] = y[:] = 0
    assert_close(pullback(np.ones(3))[0], 2 * X * np.exp(X * X))


def test_copies_keep_the_gradient_and_scalars_are_not_views():
    def loss(x):
        first, twin = x[0], copy.deepcopy(x)
        first += x[1]
        x[0] = 0
        return first + twin[2] + x.sum()

    assert_close(diffqr.grad(loss)(X), [1, 2, 2])


def test_gradients_have_the_dtype_of_their_input():
    for dtype in ("float16", "float32", ">f8"):
        g = diffqr.grad(lambda x: xp.sum(x * X * np.arange(3)))(X.astype(dtype))
        assert g.dtype == np.dtype(dtype).newbyteorder("=")
        assert_close(g, X * np.arange(3), 1)


def test_the_last_of_several_writes_to_an_entry_gets_its_gradient():
    def loss(x):
        out = xp.zeros(2)
        out[[0, 1, 0]] = x
        return out.sum()

    assert_close(diffqr.grad(loss)(X), [0, 1, 1])


def test_a_failed_call_leaves_nothing_recording():
    with pytest.raises(ZeroDivisionError):
        diffqr.grad(lambda x: 1 / 0)(X)
    assert type(xp.zeros(1)) is np.ndarray


def test_threads_have_their_own_tapes():
    barrier, results = threading.Barrier(2, timeout=60), {}

    def work(power):
        def loss(x):
            barrier.wait()
            y = x**power
            barrier.wait()
            return y.sum()

        results[power] = diffqr.grad(loss)(X)

    threads = [threading.Thread(target=work, args=(power,)) for power in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results[2], 2 * X)
    assert_close(results[3], 3 * X**2)
