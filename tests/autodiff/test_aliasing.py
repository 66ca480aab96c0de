"""Views, writes and buffers on the tape: the plain run's value and gradient, or an error."""

import copy
import inspect
import sys

import numpy as np
import pytest

import diffqr
from diffqr.autodiff.tape._kept import COPIED_BYTES
from tests.support.array_api_calls import CASES
from tests.support.libraries import load
from tests.support.references import assert_close, assert_matches_differences, numeric_gradient

pytestmark = pytest.mark.routes("portable")
on_the_tape = pytest.mark.libraries("numpy", "strict", "cupy")
with_methods = pytest.mark.libraries("numpy", "cupy")
X = np.array([1.0, 2.0, 3.0, 4.0])


def assert_as_plain(lib, f, a=X):
    """`f(xp, x)` has the value of its plain run, and the gradient of that."""
    xp = diffqr.array_namespace(lib.asarray(a))

    def plain(a):
        return float(f(xp, lib.asarray(a)))

    value, g = diffqr.value_and_grad(lambda x: f(xp, x))(lib.asarray(a))
    assert float(value) == pytest.approx(plain(a), rel=1e-14)
    assert_matches_differences(lib.to_numpy(g), numeric_gradient(plain, a))
    return lib.to_numpy(g)


@with_methods
def test_the_parts_of_a_complex_array_can_be_assigned(lib):
    def f(xp, x):
        z = x * (1 + 2j)
        z.imag *= x
        z.real = x[0]
        z.real += z.imag
        return xp.sum(xp.abs(z))

    assert_as_plain(lib, f)


@on_the_tape
def test_an_array_without_axes_stays_mutable(lib):
    def f(xp, x):
        ts = [xp.zeros(()), xp.asarray(xp.sum(x)), xp.asarray(x[0], copy=True)]
        for i in range(4):
            for t in ts:
                t += x[i]
        return ts[0] + ts[1] * ts[2]

    assert_as_plain(lib, f)


@with_methods
@pytest.mark.parametrize(
    "view",
    [
        "xp.ravel(z)",
        "z.ravel()",
        "z.T.ravel()",
        "z.flatten()",
        "z.view()",
        "z.conj()",
        "xp.transpose(z)",
        "z.transpose(1, 0)",
        "xp.swapaxes(z, 0, 1)",
        "z.swapaxes(0, 1)",
        "xp.rollaxis(z, 1)",
        "xp.rot90(z, 3)",
        "xp.fliplr(z)",
        "xp.flipud(z)",
        "z[None].squeeze()",
        "xp.atleast_1d(z)",
        "xp.atleast_2d(z[0])",
        "xp.atleast_3d(z)",
        "xp.hsplit(z, 3)[1]",
        "xp.split(z, [1], axis=1)[1]",
        "xp.vsplit(z, 2)[1]",
        "xp.array_split(z, 2, 1)[0]",
        "z.T.copy().reshape(-1)",
        "copy.copy(z.T).reshape(-1)",
        "xp.unstack(z, axis=1)[2]",
    ],
)
def test_a_write_shows_wherever_it_would_in_a_plain_run(lib, view):
    def f(xp, x):
        z = xp.zeros((2, 3))
        v = eval(view, {"xp": xp, "z": z, "copy": copy})
        v[(0,) * v.ndim] = x[0]
        z[1, 1:] += x[1:3]
        v *= x[3]
        return sum(xp.sum(y * xp.reshape(xp.arange(1.0, y.size + 1), y.shape)) for y in (z, v))

    assert_as_plain(lib, f)


@with_methods
def test_the_reshape_of_a_copy_of_a_transpose_is_a_view(lib):
    def f(xp, x):
        c = xp.reshape(x, (2, 2)).T.copy()
        c.reshape(-1)[1] = 0
        return xp.sum(c**2)

    assert_close(assert_as_plain(lib, f), [2, 4, 0, 8])


def test_results_have_the_views_of_plain_ones():
    # Whether a reshape is a view depends on the order in memory; whether += rebinds, on the type.
    xp, wrong = diffqr.array_namespace(), []

    def traits(y):
        if isinstance(y, tuple | list):
            return [traits(part) for part in y]
        y = getattr(y, "current", y)
        return isinstance(y, np.generic), np.shares_memory(y, np.reshape(y, -1))

    for case in CASES:
        for order in "CF":
            xs = [np.array(a, order=order) for a in case.inputs(["float64"])]
            expected, found = traits(case.f(xp, *copy.deepcopy(xs))), []
            diffqr.vjp(lambda *xs, c=case, s=found: (s.append(traits(c.f(xp, *xs))), 0.0)[1], *xs)
            if found != [expected]:
                wrong.append((case.name, order))
    assert not wrong


def test_a_strided_argument_acts_as_its_copy():
    def f(x):
        x.reshape(-1)[1] = 0
        return (x**2).sum()

    a = np.arange(12.0).reshape(3, 4)
    for x in (a[:, :2], a[::-1], np.broadcast_to(a[0], (2, 4))):
        assert_matches_differences(diffqr.grad(f)(x), numeric_gradient(f, np.array(x, order="K")))


@on_the_tape
def test_the_bounds_of_a_slice_are_read_at_use(lib):
    def f(xp, x):
        k = xp.asarray(0)
        y = xp.sum(x[k::2] ** 2)
        k += 1
        return y

    assert_close(assert_as_plain(lib, f), [2, 0, 6, 0])


@with_methods
@pytest.mark.parametrize(
    "use",
    [
        "x[i]",
        "xp.take(x, i)",
        "xp.take_along_axis(x, i, axis=0)",
        "x[m]",
        "xp.where(m, x, 0.0)",
        "x * w",
        "w @ x",
        "x * xp.asarray(w)",
        "x * xp.flip(w)",
        "x[listed]",
        "xp.roll(x, listed[:1], [0])",
        "diffqr.matmul(w[None], x[:, None])",
        "diffqr.einsum('i,i->i', w, x)",
        "diffqr.solve_triangular(diffqr.Diagonal(w), x)",
        "(x * xp.broadcast_to(w, (9000, 4)))[-1]",
        "diffqr.grad(lambda y, w: xp.sum(y * x * w))(w, w)",
        "diffqr.vjp(lambda y: y * x, x)[1](w)[0]",
    ],
)
def test_a_buffer_that_is_refilled_has_its_values_at_each_use(lib, use):
    def f(xp, x):
        w, i, m = lib.asarray(X), lib.asarray([0, 1]), lib.asarray(X > 2)
        listed, total = [0, 1], 0.0
        for step in range(3):
            names = {"xp": xp, "diffqr": diffqr, "x": x, "w": w, "i": i, "m": m, "listed": listed}
            y = eval(use, names)
            total = total + xp.sum(xp.sin(y) * xp.arange(1.0, y.shape[-1] + 1 if y.ndim else 2))
            w += 1
            i[:], m[:], listed[:] = lib.asarray([3, step]), ~m, [step + 1, 3]
        return total

    assert_as_plain(lib, f)


def test_operands_are_copied_up_to_the_stated_size_and_larger_ones_are_watched():
    def f(x, size):
        w = np.ones(size)
        y = (x * w).sum() + (x * w).sum()
        w[:] = 2
        return y + (x * w).sum()

    size = COPIED_BYTES // 8
    assert diffqr.grad(f)(1.0, size) == 4 * size
    with pytest.raises(ValueError, match=r"multiply: a plain array .* was overwritten.*64 KiB"):
        diffqr.grad(f)(1.0, size + 1)


def test_an_index_or_a_mask_of_any_size_is_copied():
    def f(x):
        i, mask = np.zeros(size, int), np.ones(size, bool)
        y = diffqr.array_namespace(x).where(mask, x[i], 0.0).sum()
        i[:], mask[:] = 1, False
        return y

    size = 2 * COPIED_BYTES
    assert_close(diffqr.grad(f)(X), [size, 0, 0, 0])


@with_methods
def test_a_pullback_outlives_changes_to_integer_arguments(lib):
    i = lib.asarray([0, 0])
    _, pullback = diffqr.vjp(lambda p: p[0][p[1]] * p[1].size, (lib.asarray(X), i))
    i[:] = 3
    assert_close(lib.to_numpy(pullback(lib.asarray([1.0, 1.0]))[0][0]), [4, 0, 0, 0])


@with_methods
@pytest.mark.parametrize("size", [4, COPIED_BYTES])
@pytest.mark.parametrize(
    "write",
    [
        "w.fill(5)",
        "w[1:].fill(5)",
        "xp.add(w, 1, out=w)",
        "xp.add(w, 1, w)",
        "xp.logical_not(w < 0, out=w)",
        "own.multiply(w, 3, out=w)",
        "own.multiply(w[1:], 3, w[1:])",
        "xp.cumsum(w * 1, out=w)",
        "own.add.at(w, own.asarray([1, 1]), 1.0)",
    ],
)
def test_the_library_may_write_to_a_constant_after_its_use(lib, write, size):
    a = np.linspace(1, 2, size)
    given = lib.asarray(a)
    xp = diffqr.array_namespace(given)

    def f(x, fixed):
        total = 0.0
        for w in (fixed, xp.ones(size)):
            total = total + xp.sum(x * w)
            exec(write, {"xp": xp, "own": lib.xp, "w": w})
            total = total + xp.sum(x * w) * 3
        return total

    assert float(diffqr.grad(f)(2.0, given)) == pytest.approx(float(f(1.0, lib.asarray(a))))
    assert np.array_equal(lib.to_numpy(given), a)


@pytest.mark.libraries("cupy")
@pytest.mark.parametrize(
    "write",
    ["own.asarray(w)[0] = 7", "w.sort()", "xp.copyto(w, 2.0)", "w.put(own.asarray([1]), 9.0)"],
)
def test_any_write_by_cupy_shows_and_leaves_earlier_uses_alone(lib, write):
    def f(xp, x):
        w = xp.arange(4.0, 0, -1)
        y = xp.sum(x * w)
        exec(write, {"xp": xp, "own": lib.xp, "w": w})
        return y + xp.sum(x**2 * w)

    assert_as_plain(lib, f)


def test_a_view_that_the_tape_cannot_follow_still_shows_constant_writes():
    def f(xp, x):
        z = xp.zeros(4)
        grid, plain = xp.meshgrid(z, z, copy=False)[0], np.asarray(z)
        y = xp.sum(x * z)
        z[1:] = 2.0
        return y + xp.sum(grid * x) + xp.sum(plain * x**2)

    assert_as_plain(load("numpy"), f)


def test_an_argument_of_a_subclass_cannot_be_changed():
    class Tagged(np.ndarray):
        pass

    with pytest.raises(ValueError, match="read-only"):
        diffqr.grad(lambda x, w: w.fill(0))(X, np.ones(2).view(Tagged))


@with_methods
@pytest.mark.parametrize("shape", [(6000,), (2000, 3)], ids=str)
def test_of_repeated_indices_the_last_value_stays_and_gets_the_gradient(lib, shape):
    a = np.arange(1.0, np.prod(shape) + 1).reshape(shape)
    i = np.random.default_rng(0).integers(0, 5, shape[0])
    xp = diffqr.array_namespace(lib.asarray(a))

    def f(x):
        out = xp.zeros((5, *shape[1:]))
        out[lib.asarray(i)] = x
        return xp.sum(out**2) / 2, out

    g, out = map(lib.to_numpy, diffqr.grad(f, has_aux=True)(lib.asarray(a)))
    last = [np.flatnonzero(i == j)[-1] for j in range(5)]
    assert np.array_equal(out, a[last])
    assert np.array_equal(g, np.where(np.isin(a, out), a, 0))


@on_the_tape
def test_a_python_scalar_stays_immutable(lib):
    def f(a):
        b, c = a, abs(1 - a * 3)
        d = c
        b *= 2
        d += a
        return b - a + d - c

    like = lib.asarray(X)
    assert float(diffqr.grad(f, like=like)(1.5)) == 2
    assert float(diffqr.grad(lambda p: f(p[0]), like=like)([np.float64(1.5)])[0]) == 2
    assert float(diffqr.grad(diffqr.grad(lambda a: f(a) ** 2), like=like)(1.5)) == 8
    assert lib.to_numpy(diffqr.jvp(lambda a: a.__iadd__(like), (1.5,), (1.0,), like=like)[1]).all()


@on_the_tape
def test_the_result_of_stop_gradient_is_a_value_of_its_own(lib):
    def f(xp, x):
        old = diffqr.stop_gradient(x)
        x *= 2
        old += 1
        return xp.sum(x * old)

    xp = diffqr.array_namespace(lib.asarray(X))
    value, g = diffqr.value_and_grad(lambda x: f(xp, x))(lib.asarray(X))
    assert float(value) == float(f(xp, lib.asarray(X)))
    assert_close(lib.to_numpy(g), 2 * X + 2)


@with_methods
def test_a_write_that_a_plain_array_would_miss_is_an_error(lib):
    w = lib.asarray(X)
    xp = diffqr.array_namespace(w)

    def write(x, make):
        z = xp.zeros((2, 2))
        other, target = make(z)
        target[0] = x[0]
        return xp.sum(target) + xp.sum(other)

    for message, make in [
        ("shares its memory with a plain array", lambda z: (w, xp.asarray(w))),
        ("shares its memory with a plain array", lambda z: (w, xp.reshape(w[1:3], (2, 1)))),
        ("view that the tape cannot follow", lambda z: (z, xp.reshape(z, (2, 2), order="F"))),
        ("was made from this array", lambda z: (lib.xp.asarray(z)[0], z)),
        ("was made from this array", lambda z: (xp.from_dlpack(z), z)),
        ("was made from this array", lambda z: (np.ravel(z), z)),
        ("diagonal: its result is a read-only view", lambda z: (z, z.diagonal())),
    ]:
        with pytest.raises(ValueError, match=message):
            diffqr.grad(write)(w, make)
    assert np.array_equal(lib.to_numpy(w), X)
    # Where nothing else holds the memory, nothing can miss the write.
    for make in [
        lambda z: (z, xp.asarray(lib.xp.ones(2))),
        lambda z: (z, xp.asarray(lib.xp.ones(4).reshape(2, 2)).T[0]),
        lambda z: (lib.xp.asarray(z) + 1, z[0]),
    ]:
        assert_close(lib.to_numpy(diffqr.grad(write)(w, make)), [1, 0, 0, 0])


@with_methods
@pytest.mark.parametrize(
    "call",
    [
        "std(ddof=1)",
        "var(0, ddof=1, keepdims=True)",
        "ravel()",
        "flatten()",
        "diagonal()",
        "diagonal(1, 1, 0)",
        "swapaxes(0, 1)",
        "transpose()",
        "squeeze()",
        "trace()",
        "cumsum()",
        "cumprod(1)",
        "dot(x)",
        "take(1, axis=1)",
        "repeat(2)",
        "argmax() * x",
        "round() * x",
    ],
)
def test_methods_beyond_the_standard(lib, call):
    def f(xp, x):
        y = eval(f"x.{call}", {"x": xp.reshape(x, (2, 2))})
        return xp.sum(y * xp.reshape(xp.arange(1.0, y.size + 1), y.shape))

    assert_as_plain(lib, f, X + 0.1)


@pytest.mark.libraries("numpy", "strict", "torch", "jax")
def test_the_namespace_can_be_copied_and_inspected(lib):
    xp = diffqr.array_namespace(lib.asarray(X))
    assert copy.copy(xp) is xp and copy.deepcopy([xp.linalg])[0] is xp.linalg
    for function, option in [(xp.sum, "axis"), (xp.reshape, "shape"), (xp.sort, "descending")]:
        assert option in inspect.signature(function).parameters


def test_an_interrupt_at_any_line_leaves_later_calls_as_before():
    xp, held, settings = diffqr.array_namespace(), [], np.geterr()

    def f(x):
        held.append(x)
        return xp.sum(xp.clip(x, max=3.0) * diffqr.grad(lambda y: xp.sum(y * x))(x))

    def interrupted(at):
        count = 0

        def trace(frame, event, arg):
            nonlocal count
            name = frame.f_code.co_filename
            if not name.endswith(("_engine.py", "_recorder.py", "_ufunc_config.py")):
                return None
            count += 1
            if count == at:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            diffqr.grad(f)(X)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    at = 1
    while interrupted(at):
        assert type(xp.zeros(1)) is np.ndarray and np.geterr() == settings, at
        assert not any(x.traced for x in held), at
        held.clear()
        at += 1
    assert at > 100
    assert_close(diffqr.grad(f)(X), [2, 4, 4.5, 3])
