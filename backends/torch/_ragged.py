"""Many small tensors of different shapes, at about one call of torch for each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from diffqr.backends.torch._internals import is_watched, may_have_tangent
from diffqr.ops import Shape


def are_plain(xs: Sequence[Tensor]) -> bool:
    """Whether these are dense tensors of one dtype and device, that nothing records or traces."""
    if is_dynamo_compiling() or is_watched(xs):
        return False
    if not {type(x) for x in xs} <= {Tensor, torch.nn.Parameter}:
        return False
    first = xs[0]
    kinds = {(x.dtype, x.device, x.layout, x.is_nested) for x in xs}
    if kinds != {(first.dtype, first.device, torch.strided, False)}:
        return False
    if first.is_cuda and torch.cuda.is_current_stream_capturing():  # `pad` copies from the host
        return False
    if torch.is_grad_enabled() and any([x.requires_grad for x in xs]):
        return False
    return not any(map(may_have_tangent, xs))


def pad(xs: Sequence[Tensor], shapes: np.ndarray) -> Tensor:
    """One stack of the matrices, whose shapes are the rows of `shapes`, padded with zeros."""
    device, ends = xs[0].device, np.cumsum(shapes[:, 0] * shapes[:, 1])
    flat = torch.cat([*map(Tensor.flatten, xs), xs[0].new_zeros(1)])
    table = torch.from_numpy(np.stack([np.append(0, ends[:-1]), *shapes.T])[..., None, None])
    start, m, n = table.to(device, non_blocking=True).unbind()
    i, j = [torch.arange(size, device=device) for size in shapes.max(axis=0).tolist()]
    i = i[:, None]
    return flat.take(torch.where((i < m) & (j < n), start.addcmul(i, n) + j, -1))


def crop(stack: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Views of the leading block of each matrix."""
    view, (step, *strides), first = stack.as_strided, stack.stride(), stack.storage_offset()
    return [view(shape, strides, first + i * step) for i, shape in enumerate(shapes)]
