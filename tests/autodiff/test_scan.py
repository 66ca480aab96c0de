"""The two scans, against plain loops in NumPy and their differences."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import diffqr
from tests.support.libraries import EAGER, TORCH
from tests.support.references import (
    assert_close,
    assert_matches_differences,
    difference,
    gaussian,
    numeric_gradient,
)

pytestmark = pytest.mark.routes("portable")
XS, W = gaussian((5, 2, 2)) / 2, gaussian((2, 2), seed=1)


@dataclasses.dataclass
class State:
    h: object
    count: object
    name: str = "state"


def python_scan(f, carry, xs, reverse):
    ys = [None] * len(xs)
    for i in sorted(range(len(xs)), reverse=reverse):
        carry, ys[i] = f(carry, xs[i])
    return carry, np.stack(ys)


def python_prefixes(f, xs, reverse):
    step = -1 if reverse else 1
    return np.stack(list(itertools.accumulate(xs[::step], f)))[::step]


def looped(w, xs, reverse=False, scan=diffqr.scan):
    """A loss that reaches `w` through the first carry and through a closure."""
    xp = diffqr.array_namespace(w)
    last, ys = scan(lambda h, x: (xp.sin(h @ x + w), h[0, ...] * x), w, xs, reverse=reverse)
    return xp.sum(xp.abs(last) ** 2) + xp.sum(xp.real(ys * xs))


def by_tree(w, xs, reverse=False, scan=diffqr.associative_scan):
    xp = diffqr.array_namespace(w)
    return xp.sum(xp.real(scan(lambda a, b: a @ w @ b, xs, reverse=reverse) * xs))


FORMS = pytest.mark.parametrize(
    ("loss", "plain"),
    [
        pytest.param(looped, functools.partial(looped, scan=python_scan), id="scan"),
        pytest.param(by_tree, functools.partial(by_tree, scan=python_prefixes), id="associative"),
    ],
)


@FORMS
@pytest.mark.parametrize(("dtype", "reverse"), [("float64", False), ("complex128", True)])
def test_values_and_gradients_are_those_of_a_plain_loop(lib, loss, plain, dtype, reverse):
    w, xs = gaussian((2, 2), dtype, 1) / 2, gaussian((6, 2, 2), dtype) / 2

    def both(w, xs):
        value, gradients = diffqr.value_and_grad(loss, (0, 1))(w, xs, reverse)
        return *gradients, diffqr.array_namespace(w).asarray(value)

    if hasattr(lib, "jax"):  # jaxlib 0.11.2 aborts on a GPU, as it does for lax.associative_scan
        both = lib.jax.jit(both, compiler_options={"xla_gpu_enable_triton_gemm": False})
    w_bar, xs_bar, value = lib.call(both, w, xs)
    assert_close(value, plain(w, xs, reverse))
    assert_matches_differences(w_bar, numeric_gradient(lambda w: plain(w, xs, reverse), w))
    assert_matches_differences(xs_bar, numeric_gradient(lambda xs: plain(w, xs, reverse), xs))


@FORMS
def test_forward_mode_and_second_derivatives(lib, loss, plain):
    w, xs = lib.asarray(W), lib.asarray(XS[:3])

    def along(s):
        return loss(s * w, s * xs)

    def orders(s):
        first = lib.reverse(along)
        return lib.forward(along)(s), lib.forward(first)(s), lib.reverse(first)(s)

    slope, *curvatures = map(lib.to_numpy, lib.jit(orders)(lib.asarray(1.0)))
    values = [plain(s * W, s * XS[:3]) for s in (1 - 1e-4, 1, 1 + 1e-4)]
    assert_matches_differences(slope, difference(lambda h: plain((1 + h) * W, (1 + h) * XS[:3])))
    np.testing.assert_allclose(curvatures, np.diff(values, 2)[0] / 1e-8, 1e-5)


@FORMS
@pytest.mark.libraries("torch", "jax")
def test_they_map_and_compile(lib, loss, plain):
    if hasattr(lib, "jax"):
        mapped = lib.jit(lib.jax.vmap(lib.jax.grad(loss), (0, None)))
    else:
        mapped = lib.torch.vmap(lib.torch.func.grad(loss), (0, None))
    expected = np.stack([numeric_gradient(lambda w: plain(w, XS[:3]), w) for w in (W, -W)])
    assert_matches_differences(lib.call(mapped, np.stack([W, -W]), XS[:3]), expected)
    if hasattr(lib, "torch"):
        w = lib.asarray(W).requires_grad_()
        compiled = lib.torch.compile(loss, fullgraph=True, backend="aot_eager")
        compiled(w, lib.asarray(XS[:3])).backward()
        assert_matches_differences(lib.to_numpy(w.grad), expected[0])


def test_scan_takes_nests_and_may_reorder_a_dict(lib):
    def step(carry, x):
        state = carry["state"]
        new = State(diffqr.matmul(x["scale"], state.h), state.count + x["skip"][0])
        return {"none": None, "state": new}, [x["scale"], 1.5, None]

    init = {"state": State(lib.asarray(W), 0), "none": None}
    xs = {"scale": diffqr.Diagonal(lib.asarray(XS[:, 0])), "skip": (lib.asarray(np.arange(5)),)}
    last, (scales, constant, nothing) = diffqr.scan(step, init, xs)
    assert list(last) == ["state", "none"] and last["state"].name == "state" and nothing is None
    assert_close(lib.to_numpy(last["state"].h), XS[:, 0].prod(axis=0)[:, None] * W)
    assert int(last["state"].count) == 10 and "int" in lib.dtype_name(last["state"].count)
    assert isinstance(scales, diffqr.Diagonal)
    np.testing.assert_array_equal(lib.to_numpy(scales.data), XS[:, 0])
    np.testing.assert_array_equal(lib.to_numpy(constant), np.full(5, 1.5))


@pytest.mark.libraries("numpy", "cupy", *TORCH, "jax")  # array-api-strict mixes no kinds
@pytest.mark.parametrize(("init", "dtype"), [(0, "float32"), (0.1, "complex128"), (0.1, "float64")])
def test_a_number_takes_the_dtype_that_f_returns(lib, init, dtype):
    w = lib.asarray(np.asarray(2, dtype))
    for xs in (None, lib.asarray(np.ones(3, "float32"))):
        last, ys = diffqr.scan(lambda c, _: (c + w, c), init, xs, length=3)
        assert lib.dtype_name(last) == lib.dtype_name(ys) == dtype
        assert_close(lib.to_numpy(ys), np.array([init, init + 2, init + 4], dtype), 4)


@pytest.mark.libraries("jax")
def test_a_traced_number_takes_that_dtype_too(lib):
    product = lib.jit(lambda start, xs: diffqr.scan(lambda c, x: (c * x, None), start, xs)[0])
    found = product(2, lib.asarray(np.array([1.5, 2.5], "float32")))
    assert found.dtype == np.float32 and found == 7.5


def test_no_steps_give_empty_outputs_and_no_nan_in_a_gradient(lib):
    def loss(w, xs):
        xp = diffqr.array_namespace(w)
        last, ys = diffqr.scan(lambda c, x: (c * x, {"y": xp.log(x * w)[0, ...]}), w, xs)
        prefixes = diffqr.associative_scan(xp.add, xs)
        assert ys["y"].shape == (0, 2) and ys["y"].dtype == w.dtype and prefixes.shape == xs.shape
        return xp.sum(last) + xp.sum(ys["y"])

    np.testing.assert_array_equal(lib.call(lib.jit(diffqr.grad(loss)), W, XS[:0]), np.ones((2, 2)))


@pytest.mark.libraries(*EAGER)
@pytest.mark.parametrize("reverse", [False, True])
def test_the_tree_joins_neighbours_in_order_at_every_length(lib, reverse):
    for count in (*range(1, 18), 100):
        a, pairs = gaussian((count, 2, 2), seed=count), []

        def f(first, second, pairs=pairs):
            pairs.append(first["a"].shape[0])
            return {"n": first["n"] + second["n"], "a": first["a"] @ second["a"]}

        xs = {"a": lib.asarray(a), "n": lib.asarray(np.ones(count, "int32"))}
        found = diffqr.associative_scan(f, xs, reverse=reverse)
        assert_close(lib.to_numpy(found["a"]), python_prefixes(np.matmul, a, reverse), 1024)
        assert sorted(lib.to_numpy(found["n"])) == list(range(1, count + 1))
        assert sum(pairs) < 2 * count and len(pairs) <= 2 * np.log2(count)


@pytest.mark.libraries(*EAGER)
def test_f_may_write_to_its_arguments(lib):
    def step(total, x):
        total += x
        x[...] = 0
        return total, total

    def add(a, b):
        a += b
        b[...] = 0
        return a

    def both(w, xs):
        return diffqr.scan(step, w, xs)[1], diffqr.associative_scan(add, xs)

    sums, prefixes = lib.call(both, W, XS)  # which checks that its arrays stay as they are
    assert_close(sums, W + np.cumsum(XS, axis=0))
    assert_close(prefixes, np.cumsum(XS, axis=0))

    def loss(w, xs):
        xp = diffqr.array_namespace(w)
        ys = diffqr.scan(lambda c, x: (c.__iadd__(x), c), w, xs)[1]
        return xp.sum(ys) + xp.sum(diffqr.associative_scan(lambda a, b: a.__iadd__(b), xs))

    expected = 2 * np.arange(5, 0, -1)[:, None, None] * np.ones_like(XS)
    assert_close(lib.call(diffqr.grad(loss, 1), W, XS), expected)


@pytest.mark.libraries(*EAGER)
def test_a_write_to_the_carry_reaches_nothing_else_that_f_returned_it_from(lib):
    def both(w, xs):
        xp = diffqr.array_namespace(w)

        def step(carry, x):
            total, twin, closed_over, broadcast = carry
            total += x
            closed_over += x
            broadcast += x
            new = total, total, w, xp.broadcast_to(x[0, 0], w.shape)
            return new, (twin, closed_over, broadcast)

        return diffqr.scan(step, (w,) * 4, xs)[1]

    twins, closed_over, broadcast = lib.call(both, W, XS)
    assert_close(twins, W + np.cumsum(XS, axis=0) - XS)
    assert_close(closed_over, W + XS)
    assert_close(broadcast[1:], XS[1:] + XS[:-1, :1, :1])
    gradient = diffqr.grad(lambda w, xs: diffqr.array_namespace(w).sum(sum(both(w, xs))))
    assert_close(lib.call(gradient, W, XS), np.full((2, 2), 11.0))


def test_a_carry_that_is_passed_on_is_copied_only_once():
    seen = []
    diffqr.scan(lambda c, _: (seen.append(c[0]) or c[::-1], None), (W, W), length=6)
    assert len(set(map(id, seen))) == 2


@pytest.mark.libraries("torch")
@FORMS
def test_torch_writes_no_more_than_linearly_many_entries(lib, loss, plain):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Count(TorchDispatchMode):
        entries = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            self.entries += out.numel() if isinstance(out, lib.torch.Tensor) else 0
            return out

    def entries(length):
        w, xs = (lib.asarray(a).requires_grad_() for a in (W, np.zeros((length, 2, 2))))
        with Count() as count:
            loss(w, xs).backward()
        return count.entries

    assert entries(160) < 5 * entries(40)


def single(x):
    xp = diffqr.array_namespace(x)
    return xp.astype(x, xp.float32)


ARRAY = r"a float64 array of shape \(2, 2\)"
CHANGES = [
    (lambda c: {"h": c["h"][0, ...]}, ValueError, rf"\['h'\] must stay {ARRAY}, got .* \(2,\)"),
    (lambda c: {"h": single(c["h"])}, TypeError, rf"\['h'\] must stay {ARRAY}, got a float32"),
    (lambda c: {"h": 1.0}, ValueError, rf"\['h'\] must stay {ARRAY}, got .* \(\)"),
    (lambda c: {"h": None}, TypeError, r"\['h'\] must stay an array, got None"),
    (lambda c: {"h": [c["h"]]}, TypeError, r"\['h'\] must stay a leaf, got list"),
    (lambda c: {"h": diffqr.Adjoint(c["h"])}, TypeError, r"\['h'\] must stay a leaf, got Form"),
    (lambda c: {"g": c["h"]}, TypeError, r" must stay a dict with the entries \['h'\], got a dict"),
    (lambda c: c["h"], TypeError, r" must stay a dict with the entries \['h'\], got a leaf"),
]


@pytest.mark.parametrize("length", [0, 2])
def test_a_change_of_the_carry_is_the_same_error_everywhere(lib, length):
    init = {"h": lib.asarray(W)}
    for change, error, message in CHANGES:
        with pytest.raises(error, match=f"^scan: carry{message}"):
            diffqr.scan(lambda c, _, change=change: (change(c), None), init, length=length)
        with pytest.raises(error, match=rf"^associative_scan: f\(a, b\){message}"):
            xs = {"h": lib.asarray(XS[:4, 0])}
            diffqr.associative_scan(lambda a, b, change=change: change(a), xs)


@pytest.mark.libraries("numpy", "cupy", "jax", *TORCH)
def test_a_counter_may_be_raised_in_place_after_a_gradient_has_saved_it(lib):
    def step(carry, x):
        carry["t"] += 1
        return carry, x / carry["t"]

    xs = lib.asarray(np.ones(3))
    gradient = diffqr.grad(lambda xs: diffqr.scan(step, {"t": 0}, xs)[1].sum())(xs)
    assert_close(lib.to_numpy(gradient), 1 / np.arange(1, 4))


@pytest.mark.parametrize("steps", [range(3), {0, 1, 2}])
def test_an_iterable_is_not_taken_for_a_constant(steps):
    with pytest.raises(TypeError, match=r"scan: xs\[1\] must be an array, got .* arange"):
        diffqr.scan(lambda carry, x: (carry, x[0]), 0.0, (np.ones(3), steps))


def test_bad_arguments(lib):
    x, keep = lib.asarray(XS), lambda c, x: (c, x)
    for call, error, message in [
        (lambda: diffqr.scan(keep, x), ValueError, "an array in xs, or else length"),
        (lambda: diffqr.scan(keep, x, length=-1), ValueError, "not be negative"),
        (lambda: diffqr.scan(keep, x, length=2.0), ValueError, "length must be an integer"),
        (lambda: diffqr.scan(keep, x, x, length=4), ValueError, "must equal length, which is 4"),
        (lambda: diffqr.scan(keep, x, [x, x[1:, ...]]), ValueError, r"of xs\[0\], which is 5"),
        (lambda: diffqr.scan(keep, x, [1.0, 2.0]), ValueError, "A list is a nest"),
        (lambda: diffqr.scan(keep, x, diffqr.Adjoint(x[0, ...])), ValueError, "single structured"),
        (lambda: diffqr.scan(lambda c, x: c, x, x), TypeError, r"a pair \(carry, y\)"),
        (lambda: diffqr.scan(lambda c, x: ("b", x), "a", x), TypeError, "stay 'a', got 'b'"),
        (lambda: diffqr.scan(x, x, x), TypeError, "f must be a function"),
        (lambda: diffqr.associative_scan(max, None), TypeError, "xs must hold arrays"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.libraries("numpy", "torch")
def test_a_loop_refuses_outputs_that_change_and_a_second_library(lib):
    x = lib.asarray(XS)
    with pytest.raises(ValueError, match=r"y must stay .* \(0, 2\), got .* \(1, 2\)"):
        diffqr.scan(lambda i, x: (i + 1, x[: int(i), ...]), 0, x)
    other = pytest.importorskip("array_api_strict").ones(5)
    with pytest.raises(TypeError, match=r"xs must be an array of \w+, like the others"):
        diffqr.scan(lambda c, x: (c, x), x, other)
