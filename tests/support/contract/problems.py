"""Batches of an entry's problems, their right answers, and the comparison with those."""

import math

import numpy as np

from tests.support.references import assert_close, gaussian, widen

BATCH = (3,)


def narrow(a, dtype):
    """`a` in the precision of `dtype`. Indices stay indices, and real numbers real."""
    if a.dtype.kind == "i":
        return a.astype("int64")
    real = np.finfo(dtype).dtype
    return a.astype(np.result_type(real, "complex64") if a.dtype.kind == "c" else real)


def draw(entry, dtype="complex128", batch=BATCH, *, batches=None, sizes=None, at=(0, 0)):
    """The operands, with these batch axes unless `batches` has others under their names.

    `at` moves the random numbers behind them within a fixed random plane.
    """
    wide = np.result_type(dtype, "float64")
    shapes = dict.fromkeys(entry.sample, batch) | (batches or {})
    shapes |= dict.fromkeys(entry.unbatched, ())

    def one(seed):
        rng = np.random.default_rng(seed)

        def random(*shape):
            origin, u, v = gaussian((3, *shape), wide, rng)
            return origin + at[0] * u + at[1] * v

        return entry.draw(random, **{**entry.sizes, **(sizes or {})})

    problems = [one(seed) for seed in range(max(1, *map(math.prod, shapes.values())))]
    return [narrow(_stack([p[name] for p in problems], s), dtype) for name, s in shapes.items()]


def _stack(arrays, batch):
    return np.stack(arrays)[: math.prod(batch)].reshape(batch + np.shape(arrays[0]))


def answers(entry, arrays):
    """The reference's results in double precision, problem by problem."""
    ranks = [a.ndim for a in entry.sample.values()]
    cuts = [a.ndim - rank for a, rank in zip(arrays, ranks, strict=True)]
    batch = np.broadcast_shapes(*(a.shape[:cut] for a, cut in zip(arrays, cuts, strict=True)))
    arrays = [
        np.broadcast_to(widen(a) if i in entry.floating else a, batch + a.shape[cuts[i] :])
        for i, a in enumerate(arrays)
    ]
    rows = [entry.answer(*(a[index] for a in arrays)) for index in np.ndindex(batch)]
    if not rows:  # an empty batch has the shapes and dtypes of any other
        rows = [entry.answer(*draw(entry, arrays[entry.floating[0]].dtype, ()))]
    return [_stack(column, batch) for column in zip(*rows, strict=True)]


def on_floats(entry, change, arrays):
    """`arrays`, with `change` applied to those that are no indices."""
    return [change(a) if i in entry.floating else a for i, a in enumerate(arrays)]


def replaced(arrays, position, a):
    return [*arrays[:position], a, *arrays[position + 1 :]]


def native(lib, arrays):
    return [lib.asarray(a) for a in arrays]


def host(lib, results):
    return [np.asarray(lib.to_numpy(y)) for y in results]


def assert_agree(found, expected, dtype, eps=64, *, floor=0.0):
    """The same indices, and numbers of the precision of `dtype` that are equal to rounding."""
    for y, right in zip(found, expected, strict=True):
        assert (y.shape, y.dtype) == (right.shape, narrow(right, dtype).dtype)
        if right.dtype.kind == "i":
            np.testing.assert_array_equal(y, right)
        elif np.abs(right).max(initial=0) < 1e-12:  # a zero, beside operands of the order of 1
            assert_close(y + 1, right + 1, eps, floor=floor)
        else:
            assert_close(y, right, eps, floor=floor)


def assert_right(entry, lib, results, arrays, dtype, eps=64):
    """`results` are the reference's at `arrays`."""
    assert_agree(host(lib, results), answers(entry, arrays), dtype, eps)


def answers_anywhere(entry, lib, arrays):
    """`answers` for altered operands. Where the reference is void, the function's own."""
    if not entry.constrained:
        return answers(entry, arrays)
    return host(lib, entry.bound()(*native(lib, on_floats(entry, widen, arrays))))
