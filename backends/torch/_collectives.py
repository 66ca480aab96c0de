"""The ranks that share the rows of a DTensor, with collectives that autograd can nest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from diffqr.backends.sharded._backend import Job, Split, run_on_blocks
from diffqr.backends.torch._library import BACKEND
from diffqr.ops import Arrays, Scope, Team
from diffqr.ops._matrices import pad_rows


def shard_sizes(size: int, mesh: DeviceMesh, split: Split) -> list[int]:
    """The lengths into which `Shard` placements on these mesh dimensions cut an axis."""
    sizes = [size]
    for dim in split:
        count = mesh.size(dim)
        steps = [(whole, -(-whole // count)) for whole in sizes]
        sizes = [max(0, min(step, whole - i * step)) for whole, step in steps for i in range(count)]
    return sizes


def shard_index(mesh: DeviceMesh, split: Split) -> int:
    """This rank's place among those shards."""
    index = 0
    for dim in split:
        index = index * mesh.size(dim) + mesh.get_local_rank(dim)
    return index


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _private(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)  # which also resolves conjugation


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, dims: Split) -> Tensor:
        ctx.place = mesh, dims
        total = _private(x)
        for dim in dims:
            dist.all_reduce(_as_real(total), group=mesh.get_group(dim))
        return total

    @staticmethod
    def backward(ctx: Any, y_bar: Tensor) -> Arrays:
        return Spread.apply(y_bar, *ctx.place), None, None


class Spread(torch.autograd.Function):
    """A tensor that is the same along some mesh dimensions, for work that is not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, dims: Split) -> Tensor:
        ctx.place = mesh, dims
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, y_bar: Tensor) -> Arrays:
        return _Sum.apply(y_bar, *ctx.place), None, None


class Ranks(Team):
    """Each mesh dimension that splits the rows is one level of the tree, the last one lowest."""

    def __init__(self, job: Job, mesh: DeviceMesh) -> None:
        self.job, self.mesh = job, mesh
        self.heights = shard_sizes(job.height, mesh, job.rows)
        self.fans = [mesh.size(dim) for dim in reversed(job.rows)]

    def _group(self, level: int, heights: Sequence[int]) -> tuple[int, Sequence[int]]:
        """The mesh dimension of a level, and the heights in this rank's group there."""
        *outer, dim = self.job.rows[: len(self.fans) - level]
        first = shard_index(self.mesh, tuple(outer)) * self.fans[level]
        return dim, heights[first : first + self.fans[level]]

    def each(self, function: Callable[..., Arrays], count: int, *values: Tensor) -> Arrays:
        return run_on_blocks(function, BACKEND, self.job.route, len(self.job.batch), values)

    def gather(self, level: int, value: Tensor, heights: Sequence[int]) -> Tensor:
        dim, heights = self._group(level, heights)
        block = _private(pad_rows(Scope(BACKEND), value, max(heights)))
        blocks = [torch.empty_like(block) for _ in heights]
        dist.all_gather(list(map(_as_real, blocks)), _as_real(block), self.mesh.get_group(dim))
        return torch.cat([x[..., :h, :] for x, h in zip(blocks, heights, strict=True)], dim=-2)

    def scatter(self, level: int, value: Tensor, heights: Sequence[int]) -> Tensor:
        dim, heights = self._group(level, heights)
        return value.split(list(heights), dim=-2)[self.mesh.get_local_rank(dim)]

    def sum(self, value: Tensor) -> Tensor:
        return _Sum.apply(value, self.mesh, self.job.rows)

    def spread(self, value: Tensor) -> Tensor:
        return Spread.apply(value, self.mesh, self.job.rows)
