"""Arrays on a mesh whose layout is visible: concrete ones, and those with explicit axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from diffqr.backends._backend import Backend
from diffqr.backends._masks import merge, pick
from diffqr.backends.jax._library import BACKEND, JaxBackend, vary
from diffqr.backends.jax._primitives import Value, broadcasting
from diffqr.backends.sharded._backend import Job, ShardedBackend, Splits, run_on_blocks
from diffqr.ops import Array, Arrays, SplitForm, Team


def _shardings(arrays: Arrays) -> tuple[Any, frozenset[str], list[Any]]:
    """The mesh, its axes along which the layouts are known, and each array's sharding."""
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    if traced or jax.sharding.get_abstract_mesh().manual_axes:
        shardings = [jax.typeof(x).sharding for x in arrays]
        mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), shardings[0].mesh)
        return mesh, frozenset(mesh.explicit_axes), shardings
    shardings = [x.sharding if type(x.sharding) is NamedSharding else None for x in arrays]
    mesh = next((s.mesh for s in shardings if s is not None), None)
    return mesh, frozenset(() if mesh is None else mesh.axis_names), shardings


def _spec(splits: Splits) -> PartitionSpec:
    return PartitionSpec(*(split or None for split in splits))


class _Devices(Team):
    """The devices along the mesh axes that split the rows, seen from inside `shard_map`."""

    def __init__(self, job: Job, count: int) -> None:
        self.job = job
        self.heights = (job.height // count,) * count
        self.fans = (count,)

    def each(self, function: Callable[..., Arrays], count: int, *values: Array) -> Arrays:
        with broadcasting():
            return run_on_blocks(function, BACKEND, self.job.route, len(self.job.batch), values)

    def gather(self, level: int, value: Array, heights: Sequence[int]) -> Array:
        axis = value.ndim - 2
        if heights[0] == 0:  # XLA cannot gather along an empty axis
            return self.sum(value)
        return jax.lax.all_gather(value, self.job.rows, axis=axis, tiled=True, to="invarying")

    def scatter(self, level: int, value: Array, heights: Sequence[int]) -> Array:
        start = jax.lax.axis_index(self.job.rows) * heights[0]
        return jax.lax.dynamic_slice_in_dim(value, start, heights[0], axis=value.ndim - 2)

    def sum(self, value: Array) -> Array:
        return jax.lax.psum(value, self.job.rows)

    def spread(self, value: Array) -> Array:
        return vary(value, self.job.rows)


def _refuse_hidden_axes(mesh: Any) -> None:
    """Inside `shard_map`, raise if JAX would gather the operands along an axis of vmap's."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if jax.__version_info__ < (0, 11, 2) and len(manual) < len(mesh.axis_names):
        raise ValueError(
            "diffqr: JAX before 0.11.2 gathers an array that is split both along an axis of vmap "
            "and along another. Pass the whole batch without vmap, leave one of the axes whole "
            "with jax.reshard, or upgrade JAX."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map(job: Job, mesh: Any, axes: frozenset[str], *operands: Array) -> Arrays:
    present = [splits is not None for splits in job.inputs]
    team = _Devices(job, math.prod(mesh.shape[name] for name in job.rows))
    used, spans_mesh = frozenset(sum(job.batch, job.rows)), axes == set(mesh.axis_names)

    def local(*blocks: Array) -> Arrays:
        if used and spans_mesh:
            _refuse_hidden_axes(mesh)
        # Marked before it is broadcast, a shared operand has its gradient summed before it travels.
        blocks = tuple(vary(x, sum(job.batch, ())) for x in blocks)
        return tuple(job.run(team, merge(present, blocks), *job.arguments))

    if not used:
        return local(*operands)
    specs = tuple(map(_spec, pick(present, job.inputs)))
    if axes == set(mesh.explicit_axes):  # shard_map cuts no operand along these by itself
        pairs = zip(operands, specs, strict=True)
        operands = tuple(jax.reshard(x, NamedSharding(mesh, spec)) for x, spec in pairs)
    # No names stand for all axes but those that vmap has taken, which are hidden from here.
    names = frozenset() if spans_mesh else used
    results = tuple(map(_spec, job.outputs))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=results, axis_names=names)
    return mapped(*operands)


@dataclass(frozen=True)
class _SplitValue(Value):
    """An op on whole arrays whose rows are split. Its rules run as such ops too."""

    splits_rows = True

    def formula(self, *operands: Array) -> Arrays:
        return _VALUES.apply(self.op, merge(self.present, operands), self.options, self.route)


class MeshBackend(ShardedBackend, JaxBackend):
    """A split is a tuple of mesh axes."""

    reshard = (
        "Change the layout with jax.reshard, or jax.device_put for a concrete array: "
        "P('i', None, None) splits a batch, and P('i', None) the rows of a matrix."
    )

    def for_call(self, function: str, names: Sequence[str], arrays: list[Array]) -> Backend:
        backend = super().for_call(function, names, arrays)
        splits = backend.splits(tuple(x for x in arrays if x is not None))
        return backend if any(map(any, splits)) else BACKEND

    def splits(self, arrays: Arrays) -> list[Splits]:
        mesh, _, shardings = _shardings(arrays)
        found = []
        for x, sharding in zip(arrays, shardings, strict=True):
            spec = PartitionSpec() if sharding is None else sharding.spec
            if spec.unreduced:
                raise self.refusal("an operand must not be unreduced")
            if any(spec) and sharding.mesh != mesh:
                raise self.refusal("the operands must lie on one mesh")
            entries = (*spec, *(None,) * (x.ndim - len(spec)))
            found.append(tuple((e,) if isinstance(e, str) else tuple(e or ()) for e in entries))
        return found

    def describe(self, x: Array) -> str:
        sharding = _shardings((x,))[2][0]
        return str(PartitionSpec() if sharding is None else sharding.spec)

    def execute(self, job: Job, inputs: Arrays) -> Arrays:
        operands = tuple(x for x in inputs if x is not None)
        with jax.disable_jit(False):
            return _map(job, *_shardings(operands)[:2], *operands)

    def differentiate(self, form: SplitForm, job: Job, inputs: Arrays) -> Arrays:
        if not any(isinstance(x, jax.core.Tracer) for x in inputs):
            return self.execute(job, inputs)
        (op, options), present = job.arguments, tuple(x is not None for x in inputs)
        return _SplitValue(MESH, op, options, job.route, present).bind(*pick(present, inputs))


class _Values(MeshBackend):
    """The adapter inside the primitive of a split factorisation, which needs no second one."""

    differentiate = ShardedBackend.differentiate


MESH = MeshBackend("jax", jnp)
_VALUES = _Values("jax", jnp)
