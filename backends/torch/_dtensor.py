"""The adapter of DTensors, which runs ops on their local tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from diffqr.backends._backend import Backend
from diffqr.backends.sharded._backend import Job, ShardedBackend, Splits
from diffqr.backends.torch import _library
from diffqr.backends.torch._collectives import Ranks, Spread, shard_index, shard_sizes
from diffqr.ops import Array, Arrays, Shape, SplitForm


class _Placed(NamedTuple):
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: Shape


# DTensor's own to_local and from_local drop second derivatives in some releases.


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        ctx.layout = _Placed(x.device_mesh, tuple(x.placements), tuple(x.shape))
        ctx.set_materialize_grads(False)
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, local: Tensor | None) -> DTensor | None:
        return None if local is None else _Wrap.apply(local, ctx.layout)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: _Placed) -> DTensor:
        mesh, placements, shape = layout
        ctx.set_materialize_grads(False)
        stride = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        local = local.detach().resolve_conj().contiguous()
        y = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
        ctx.save_for_backward(y)  # a write to `y` changes `local` too, where autograd misses it
        return y

    @staticmethod
    def backward(ctx: Any, y_bar: DTensor | None) -> Arrays:
        if y_bar is None:
            return None, None
        (y,) = ctx.saved_tensors  # raises after such a write
        if y_bar.placements != y.placements:
            y_bar = y_bar.redistribute(placements=y.placements)
        return _Unwrap.apply(y_bar), None


class _ByRules(torch.autograd.Function):
    """The local blocks of a split form that has its own pullback."""

    @staticmethod
    def forward(ctx: Any, team: Ranks, form: SplitForm, *blocks: Tensor) -> Arrays:
        op, ctx.options = team.job.arguments
        outputs = tuple(form.run(team, blocks, op, ctx.options))
        ctx.team, ctx.pullback = team, form.pullback
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*op.saved(blocks, outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        if all(y_bar is None for y_bar in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.pullback(ctx.team, ctx.saved_tensors, cotangents, ctx.options)


def _block(function: str, job: Job, x: DTensor, found: Splits, wanted: Splits) -> Tensor:
    """This rank's part of `x`, cut further where the job has more splits."""
    mesh, local = x.device_mesh, _Unwrap.apply(x)
    # from_local takes shards of any size, but each rank infers the others' from the whole shape.
    expected = tuple(
        shard_sizes(size, mesh, split)[shard_index(mesh, split)]
        for size, split in zip(x.shape, found, strict=True)
    )
    if tuple(local.shape) != expected:
        raise ValueError(
            f"{function}: shards must have the sizes that torch.chunk gives, so this rank's part "
            f"of {tuple(x.shape)} must be {expected}, got {tuple(local.shape)}. Cut the data that "
            "way before from_local, or use distribute_tensor."
        )
    cuts = [(axis, split) for axis, split in enumerate(wanted) if split != found[axis]]
    shared = {dim for split in (*job.batch, *wanted) for dim in split}
    if shared := shared - {dim for split in found for dim in split}:
        local = Spread.apply(local, mesh, tuple(sorted(shared)))
    for axis, split in cuts:
        sizes, index = shard_sizes(x.shape[axis], mesh, split), shard_index(mesh, split)
        local = local.narrow(axis, sum(sizes[:index]), sizes[index])
    return local


def _wrap(job: Job, mesh: DeviceMesh, blocks: Sequence[Tensor]) -> Arrays:
    outputs = []
    for block, splits, shape in zip(blocks, job.outputs, job.shapes, strict=True):
        shards = {dim: Shard(axis) for axis, split in enumerate(splits) for dim in split}
        placements = tuple(shards.get(dim, Replicate()) for dim in range(mesh.ndim))
        outputs.append(_Wrap.apply(block, _Placed(mesh, placements, shape)))
    return tuple(outputs)


class DTensorBackend(ShardedBackend, _library.TorchBackend):
    """A split is a tuple of mesh dimensions."""

    reshard = (
        "Change the layout with redistribute, as in x.redistribute(placements=[Shard(0)]) or "
        "[Replicate()]."
    )

    def absorbs(self, other: Backend) -> bool:
        return other is _library.BACKEND  # so that for_call can give the right remedy

    def for_call(self, function: str, names: Sequence[str], arrays: list[Array]) -> Backend:
        for name, x in zip(names, arrays, strict=True):
            if x is not None and not isinstance(x, DTensor):
                raise TypeError(
                    f"{function}: {name} must be a DTensor like the other operands, got a plain "
                    f"tensor. If every rank has it, pass DTensor.from_local({name}, mesh)."
                )
            if x is not None and x.device_mesh.get_coordinate() is None:
                raise ValueError(
                    f"{function}: {name} lies on a mesh without this rank. Call it on the mesh's "
                    "ranks alone."
                )
        return super().for_call(function, names, arrays)

    def location(self, x: Array) -> DeviceMesh:
        return x.device_mesh

    def splits(self, arrays: Arrays) -> list[Splits]:
        if any(type(p) not in (Shard, Replicate) for x in arrays for p in x.placements):
            raise self.refusal("each placement must be Shard or Replicate")
        return [
            tuple(
                tuple(d for d, p in enumerate(x.placements) if p in (Shard(i), Shard(i - x.ndim)))
                for i in range(x.ndim)
            )
            for x in arrays
        ]

    def describe(self, x: Array) -> str:
        return repr(list(x.placements))

    def _blocks(self, job: Job, inputs: Arrays) -> list[Tensor | None]:
        return [
            None if wanted is None else _block(self.function, job, x, self.splits((x,))[0], wanted)
            for x, wanted in zip(inputs, job.inputs, strict=True)
        ]

    @torch.compiler.disable
    def execute(self, job: Job, inputs: Arrays) -> Arrays:
        mesh = inputs[0].device_mesh
        return _wrap(
            job, mesh, job.run(Ranks(job, mesh), self._blocks(job, inputs), *job.arguments)
        )

    @torch.compiler.disable
    def differentiate(self, form: SplitForm, job: Job, inputs: Arrays) -> Arrays:
        if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)):
            return self.execute(job, inputs)
        op, options = job.arguments
        if op.stand_in is not None:
            other, options = op.stand_in(*options)
            return self.apply(other, inputs, options, job.route)[-len(op.outputs) :]
        team = Ranks(job, inputs[0].device_mesh)
        return _wrap(job, team.mesh, _ByRules.apply(team, form, *self._blocks(job, inputs)))


BACKEND = DTensorBackend("DTensor", _library.BACKEND.xp)
