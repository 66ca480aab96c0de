"""A matrix that a batch shares is not copied for each problem, in values or gradients."""

import math
import re
import tracemalloc

import diffqr
from tests.support.contract.derivatives import differentiable, pick
from tests.support.contract.problems import draw, native
from tests.support.contract.schedule import check, on, portable

SIDE, COUNT = 96, 64
COPIES = COUNT * SIDE**2


def one_matrix_for_all(entry):
    """The operands, and for each the axis along which its problems lie, or None."""
    sizes = dict.fromkeys(entry.sizes, SIDE)
    one, two = (draw(entry, "float64", (), sizes=sizes | {entry.free: n}) for n in (1, 2))
    axes = [None if a.shape == b.shape else 0 for a, b in zip(one, two, strict=True)]
    pairs = zip(one, axes, strict=True)
    return [a if axis is None else a[None].repeat(COUNT, 0) for a, axis in pairs], axes


def pulled_back(f, moving):
    results, pullback = diffqr.vjp(f, *moving)
    return pullback(results)


def largest_tensor(work):
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            sizes.extend(y.numel() for y in tree_leaves(results) if hasattr(y, "numel"))
            return results

    with Watch():
        work()
    return max(sizes)


@check(main=on("numpy", routes=["portable", "auto"]), needs=lambda entry: entry.free)
def check_memory_with_a_shared_matrix(entry, lib):
    arrays, _ = one_matrix_for_all(entry)
    tracemalloc.start()
    try:
        pulled_back(differentiable(entry, arrays), pick(arrays, entry.floating))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * COPIES


@check(main=portable("torch", "jax"), needs=lambda entry: entry.free)
def check_traces_with_a_shared_matrix(entry, lib):
    """By broadcasting and under vmap, no array is as large as the copies, not even a view."""
    arrays, axes = one_matrix_for_all(entry)
    xs, is_jax = native(lib, arrays), hasattr(lib, "jax")
    f, moving = differentiable(entry, xs), pick(xs, entry.floating)
    vmap = lib.jax.vmap if is_jax else lib.torch.func.vmap
    for g in f, vmap(f, tuple(pick(axes, entry.floating))):
        if is_jax:
            program = str(lib.jax.make_jaxpr(lambda *xs, g=g: pulled_back(g, xs))(*moving))
            shapes = re.findall(r"f64\[([\d,]+)\]", program)
            largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
        else:
            largest = largest_tensor(lambda g=g: pulled_back(g, moving))
        assert largest < COPIES
