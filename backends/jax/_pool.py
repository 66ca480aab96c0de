"""Keeping batched LAPACK from filling a small pool of XLA's threads.

jaxlib deals a batch out to the pool, and waits for it on one of the pool's own threads. If as many
calls do so at once as there are threads, none ever ends. A batch with little work runs where it is.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax

from diffqr.ops import Array

_SAFE_POOL = 8  # threads; more than the LAPACK calls that one formula can have running
_LITTLE_WORK = 200_000  # jaxlib's threshold, in its own estimates of flops
_MOST_FLOPS = 64  # in those estimates, for each entry of a matrix times its longer side


def _pool_size() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores or 1)


def is_whole(x: Array) -> bool:
    """Whether no axis of `x` can be split over devices."""
    mesh = jax.typeof(x).sharding.mesh
    return all(mesh.shape[axis] == 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def in_turns(routine: Callable[..., Any]) -> Callable[..., Any]:
    """`routine`, which on a CPU with few threads takes a batch in parts of little work.

    Its arrays come before its options, and the first is a stack of matrices.
    """

    @functools.wraps(routine)
    def call(*arguments: Any) -> Any:
        arrays = [x for x in arguments if isinstance(x, jax.Array)]
        options, batch = arguments[len(arrays) :], arrays[0].shape[:-2]
        known = all(isinstance(size, int) for x in arrays for size in x.shape)
        if not (known and 1 < _pool_size() < _SAFE_POOL and all(map(is_whole, arrays))):
            return routine(*arguments)
        count, shapes = math.prod(batch), [x.shape[len(batch) :] for x in arrays]
        work = _MOST_FLOPS * max(math.prod(shape) * max(shape, default=1) for shape in shapes)
        if count <= max(1, part := _LITTLE_WORK // work):
            return routine(*arguments)

        def whole(*xs: Array) -> Any:
            return routine(*xs, *options)

        def by_parts(*xs: Array) -> Any:
            flat = [x.reshape(count, *shape) for x, shape in zip(xs, shapes, strict=True)]
            results = jax.lax.map(lambda ys: whole(*ys), flat, batch_size=part or None)
            return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), results)

        return jax.lax.platform_dependent(*arrays, cpu=by_parts, default=whole)

    return call
