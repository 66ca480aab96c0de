"""Both modes to second order, real and complex, against finite differences of the reference."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest

import diffqr
from tests.support.contract.problems import (
    BATCH,
    answers,
    assert_agree,
    draw,
    host,
    narrow,
    native,
    on_floats,
    replaced,
)
from tests.support.contract.schedule import EVERY_ROUTE, check, core, on, portable
from tests.support.contract.values import can_broadcast, empty_problems, is_read
from tests.support.libraries import EAGER, JAX, TORCH
from tests.support.references import adjoint, gaussian


def pick(arrays, positions):
    return [arrays[i] for i in positions]


def differentiable(entry, operands):
    """The function from floating operands to floating results, with the indices of `operands`."""
    f, floating, kept = entry.bound(), entry.floating, entry.floating_results

    def part(*moving):
        merged = list(operands)
        for i, x in zip(floating, moving, strict=True):
            merged[i] = x
        return tuple(pick(f(*merged), kept))

    return part


def slopes(f, step=1e-4):
    """The derivatives at 0 of a function that gives a list of arrays, to fourth order."""
    points = zip(f(-2 * step), f(-step), f(step), f(2 * step), strict=True)
    return [(a - d + 8 * (c - b)) / (12 * step) for a, b, c, d in points]


class Surface:
    """An entry's problems over a random plane (s, t), and the reference's results on them."""

    def __init__(self, entry, dtype, batch=BATCH, batches=None):
        self.entry = entry
        self.operands = functools.cache(
            lambda s, t: draw(entry, dtype, batch, batches=batches, at=(s, t))
        )
        self.origin = self.operands(0, 0)
        self.weights = [
            gaussian(y.shape, y.dtype, seed) for seed, y in enumerate(self.results(0, 0), 30)
        ]

    def results(self, s, t):
        return pick(answers(self.entry, self.operands(s, t)), self.entry.floating_results)

    def direction(self, f, step=1e-4):
        """`slopes` of floating operands. A Hermitian one gets a skew part, which must not count."""
        entry = self.entry
        names, moves = list(entry.sample), slopes(f, step)
        for i in map(names.index, entry.hermitian):
            noise = gaussian(moves[i].shape, moves[i].dtype, seed=40)
            moves[i] = moves[i] + noise - adjoint(noise)
        return pick(moves, entry.floating)


class Line(NamedTuple):
    """Operands with tangents, and the floating results with tangents and weights."""

    operands: list
    directions: list
    weights: list
    results: list
    tangents: list


@functools.lru_cache(maxsize=8)
def line(entry, dtype, shared=None, batch=BATCH):
    """With a batch of problems, which may have the operand of that name in common."""
    surface = Surface(entry, dtype, batch, shared and {shared: ()})
    directions = surface.direction(lambda s: surface.operands(s, 0))
    tangents = slopes(lambda s: surface.results(s, 0))
    return Line(surface.origin, directions, surface.weights, surface.results(0, 0), tangents)


def inner(xs, ys):
    return sum(np.vdot(x, y).real for x, y in zip(xs, ys, strict=True))


def assert_gradients(entry, gradients, path, dtype, rel=1e-7):
    """They are the adjoint of the tangents, and Hermitian where the operand is."""
    for i, g in zip(entry.floating, gradients, strict=True):
        assert (g.shape, g.dtype) == (path.operands[i].shape, narrow(path.operands[i], dtype).dtype)
        if list(entry.sample)[i] in entry.hermitian:
            assert_agree([g], [adjoint(g)], dtype)
    size = np.sqrt(inner(path.tangents, path.tangents))  # of a typical product with the weights
    expected = pytest.approx(inner(path.weights, path.tangents), abs=rel * size)
    assert inner(gradients, path.directions) == expected


@functools.cache
def first_order(entry, lib):
    """A function of operands, their tangents and weights. It gives results, tangents, gradients.

    JAX takes it under jit and vmap, and compiles it once for all the checks here.
    """

    def derivatives(operands, directions, weights):
        f, moving = differentiable(entry, operands), pick(operands, entry.floating)
        results, pullback = diffqr.vjp(f, *moving)
        return results, diffqr.jvp(f, moving, directions)[1], pullback(tuple(weights))

    mapped = hasattr(lib, "jax") and not entry.unbatched
    run = lib.jit(lib.jax.vmap(derivatives) if mapped else derivatives)
    return lambda *groups: [host(lib, ys) for ys in run(*(native(lib, g) for g in groups))]


def assert_first_order(entry, lib, path, dtype):
    eps, rel = (256, 1e-7) if dtype in ("float64", "complex128") else (256, 256 * 2.0**-23)
    given = [[narrow(a, dtype) for a in group] for group in path[:3]]
    results, tangents, gradients = first_order(entry, lib)(*given)
    assert_agree(results, path.results, dtype)
    assert_agree(tangents, path.tangents, dtype, eps, floor=1e-7)
    assert_gradients(entry, gradients, path, dtype, rel)


@check(every=on(*EAGER, routes=EVERY_ROUTE), main=on("jax") + core("jax-cuda"))
def check_complex_derivatives(entry, lib):
    assert_first_order(entry, lib, line(entry, "complex128"), "complex128")


@check(every=on(*EAGER, routes=EVERY_ROUTE), slow=on(*JAX))
def check_real_derivatives(entry, lib):
    path = line(entry, "float64")
    assert_first_order(entry, lib, path, "float64")
    if entry.gradient_runs is not None:
        f = differentiable(entry, xs := native(lib, path.operands))
        with lib.expect_runs(entry.gradient_runs):
            pullback = diffqr.vjp(f, *pick(xs, entry.floating))[1]
            host(lib, pullback(tuple(native(lib, path.weights))))


@check(main=on(*TORCH))
def check_autocast(entry, lib):
    """It lowers the precision of neither values nor derivatives."""
    with lib.torch.autocast(lib.device, dtype=lib.torch.bfloat16):
        assert_first_order(entry, lib, line(entry, "float64"), "float32")


@check(main=on("numpy", "torch"), needs=can_broadcast)
def check_derivatives_of_a_shared_operand(entry, lib):
    for name in entry.sample:
        assert_first_order(entry, lib, line(entry, "complex128", name), "complex128")


@check(
    every=on("numpy", routes=EVERY_ROUTE),
    main=on("strict", "cupy", *TORCH, routes=EVERY_ROUTE) + on("jax") + core("jax-cuda"),
)
def check_a_spoilt_neighbour(entry, lib):
    """NaN or inf in the middle problem of three shows in its results, and nowhere else."""
    path = line(entry, "complex128")
    clean = [y for ys in first_order(entry, lib)(*path[:3]) for y in ys]
    for i, poison in itertools.product(entry.floating, [np.nan, np.inf]):
        name, a = list(entry.sample)[i], path.operands[i].copy()
        if name in entry.unbatched:
            continue
        a[(1, *np.argwhere(is_read(entry, name, a[1]))[0])] = poison
        with np.errstate(all="ignore"):
            found = first_order(entry, lib)(replaced(path.operands, i, a), *path[1:3])
        assert not np.isnan(poison) or not all(np.isfinite(y[1]).all() for y in found[0])
        pairs = zip(itertools.chain(*found), clean, strict=True)
        pairs = [(y[::2], right[::2]) for y, right in pairs if y.shape[:1] == BATCH]
        if entry.unbatched:  # the gradient of such an operand sums over the batch
            pairs = pairs[: 2 * len(path.results)]
        assert_agree(*zip(*pairs, strict=True), "complex128")


@check(every=on("numpy", "torch"), main=on("cupy", "torch-cuda"), slow=core("jax"))
def check_derivatives_of_empty_axes(entry, lib):
    """They exist, and the two modes are each other's adjoint."""
    for arrays in empty_problems(entry, "float64"):
        results = pick(answers(entry, arrays), entry.floating_results)
        directions, weights = (
            [gaussian(a.shape, a.dtype, seed) for a in group]
            for seed, group in enumerate((pick(arrays, entry.floating), results))
        )
        _, tangents, gradients = first_order(entry, lib)(arrays, directions, weights)
        assert [dy.shape for dy in tangents] == [y.shape for y in results]
        path = Line(arrays, directions, weights, results, tangents)
        assert_gradients(entry, gradients, path, "float64")


@check(main=on("numpy", *TORCH), slow=on(*JAX))
def check_half_precision_derivatives(entry, lib):
    """They are those of single precision, rounded back."""
    path = line(entry, "float64")
    operands = on_floats(entry, lambda a: a.astype("float16"), path.operands)
    halves = [operands, *([a.astype("float16") for a in group] for group in path[1:3])]
    singles = [[narrow(a, "float32") for a in group] for group in halves]
    run = first_order(entry, lib)
    for found, expected in zip(run(*halves), run(*singles), strict=True):
        assert_agree(found, expected, "float16", eps=2)


def loss(xp, weights, results):
    return (1 + sum(xp.real(xp.sum(y * w)) for w, y in zip(weights, results, strict=True))) ** 2


@functools.lru_cache(maxsize=4)
def second_order_problem(entry, dtype):
    """Arrays with which x + s u + t v + s t w follows the surface; and d/ds, d2/dsdt of `loss`."""
    # One problem, or two that share all but their last operand.
    batches = {list(entry.sample)[-1]: (2,)} if can_broadcast(entry) else None
    surface = Surface(entry, dtype, (), batches)
    at = surface.operands
    u, v = surface.direction(lambda s: at(s, 0)), surface.direction(lambda t: at(0, t))
    w = surface.direction(lambda t: slopes(lambda s: at(s, t), 5e-4), 5e-4)

    def slope(t, step):
        return slopes(lambda s: [loss(np, surface.weights, surface.results(s, t))], step)

    expected = slope(0, 1e-4) + slopes(lambda t: slope(t, 5e-4), 5e-4)
    return (surface.origin, u, v, w, surface.weights), expected


def assert_second_order(entry, lib, dtype):
    """Each mode, and each of the four ways to nest the two."""
    data, (slope, curvature) = second_order_problem(entry, dtype)

    def derivatives(data, zero):
        operands, us, vs, ws, weights = data
        f, moving = differentiable(entry, operands), pick(operands, entry.floating)

        def along_u(mode, t):
            def at(s):
                steps = zip(moving, us, vs, ws, strict=True)
                moved = [s * u + t * v + s * t * w + x for x, u, v, w in steps]
                return loss(diffqr.array_namespace(s), weights, f(*moved))

            return mode(at)(zero)

        modes = lib.forward, lib.reverse
        first = [along_u(mode, zero) for mode in modes]
        return first, [outer(lambda t, m=m: along_u(m, t))(zero) for outer in modes for m in modes]

    first, second = lib.jit(derivatives)([native(lib, group) for group in data], lib.asarray(0.0))
    assert [float(d) for d in first] == pytest.approx([slope] * 2, rel=1e-7)
    assert [float(d) for d in second] == pytest.approx([curvature] * 4, rel=1e-5)


# JAX spends seconds compiling each second derivative. The formulas are the same on every library.
@check(
    every=portable("numpy", "strict") + core("cupy", *TORCH),
    main=core("numpy"),
    slow=portable("torch") + core(*JAX),
)
def check_complex_second_order(entry, lib):
    assert_second_order(entry, lib, "complex128")


@check(every=portable("numpy", "torch"), slow=core(*TORCH) + portable("jax"))
def check_real_second_order(entry, lib):
    assert_second_order(entry, lib, "float64")


def for_gradcheck(entry, lib, dtype="complex128"):
    """A function and its operands. Hermitian ones pass through their Hermitian part."""
    xs, names = native(lib, draw(entry, dtype, ())), pick(list(entry.sample), entry.floating)
    part = differentiable(entry, xs)

    def hermitian(x):  # torch's batched forward mode fails on the lazy x.mH
        return (x + x.mT.conj_physical()) / 2

    def f(*moving):
        pairs = zip(names, moving, strict=True)
        return part(*(hermitian(x) if name in entry.hermitian else x for name, x in pairs))

    return f, [x.requires_grad_() for x in pick(xs, entry.floating)]


@check(every=portable("torch"), slow=core(*TORCH))
def check_gradcheck(entry, lib):
    """torch's own test, with dual numbers, undefined cotangents, and batched derivatives."""
    checks = dict.fromkeys(["check_forward_ad", "check_batched_forward_grad", "fast_mode"], True)
    assert lib.torch.autograd.gradcheck(
        *for_gradcheck(entry, lib), check_batched_grad=True, **checks
    )


@check(slow=portable("torch") + core(*TORCH))
def check_gradgradcheck(entry, lib):
    dtype = "complex128" if lib.uses_core else "float64"  # the second order has but one route
    checks = dict.fromkeys(["check_fwd_over_rev", "fast_mode"], True)
    assert lib.torch.autograd.gradgradcheck(*for_gradcheck(entry, lib, dtype), **checks)
