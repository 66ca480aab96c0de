"""The transforms on torch, by torch.func."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch as compat
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from diffqr.autodiff import _creation
from diffqr.autodiff._engine import Engine, Flat, Linear, Pullback, Unary
from diffqr.autodiff._loops import Stack
from diffqr.autodiff._namespace import with_own_functions
from diffqr.autodiff._recordable import recordable
from diffqr.backends._registry import is_dtensor
from diffqr.backends.torch import BACKEND
from diffqr.backends.torch._internals import is_exporting, is_watched, may_have_tangent
from diffqr.ops import Arrays

_own_asarray, _own_full, _own_full_like = [
    recordable(compat, name) for name in ("asarray", "full", "full_like")
]


def _asarray(obj: Any, /, *args: Any, **options: Any) -> Tensor:
    if _creation.has_kind(obj, Tensor):
        return _creation.asarray(_XP, obj, *args, **options)
    return _own_asarray(obj, *args, **options)


def _full(shape: Any, fill_value: Any, **options: Any) -> Tensor:
    if _creation.has_kind(fill_value, Tensor):
        return _creation.full(_XP, shape, fill_value, **options)
    return _own_full(shape, fill_value, **options)


def _full_like(x: Tensor, /, fill_value: Any, **options: Any) -> Tensor:
    if _creation.has_kind(fill_value, Tensor):
        return _creation.full_like(_XP, x, fill_value, **options)
    return _own_full_like(x, fill_value, **options)


def _linspace(start: Any, stop: Any, /, num: int, **options: Any) -> Tensor:
    if _creation.has_kind([start, stop], Tensor):
        return _creation.linspace(_XP, start, stop, num, **options)
    return compat.linspace(start, stop, num, **options)


_XP = with_own_functions(
    compat,
    asarray=_asarray,
    clip=recordable(compat, "clip"),
    eye=BACKEND.xp.eye,
    full=_full,
    full_like=_full_like,
    linspace=_linspace,
)


def _dense(tensors: Arrays) -> Arrays:
    return tuple([x.resolve_conj().contiguous() for x in tensors])


def _detached(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_detached, x))
    return x.detach() if isinstance(x, Tensor) else x


def _is_transformed(x: Tensor) -> bool:
    """Whether anything but plain autograd may see `x`."""
    return is_dynamo_compiling() or is_watched((x,)) or may_have_tangent(x)


class _AsInReverse(torch.overrides.TorchFunctionMode):
    """Has forward mode stop at ``torch.no_grad``, as reverse mode does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_grad_enabled() and getattr(func, "__name__", "") != "__set__":
            args, kwargs = _detached(args), {key: _detached(x) for key, x in kwargs.items()}
        return func(*args, **kwargs)


class _Stack(Stack):
    """The gradient of each write to a tensor would cost as much as the whole."""

    def __init__(self, xp: Any, length: int, like: Tensor) -> None:
        self.parts = [like] * length

    def put(self, i: int, y: Tensor) -> None:
        self.parts[i] = y.clone()

    def whole(self) -> Tensor:
        return torch.stack(self.parts)


class TorchEngine(Engine):
    stack = _Stack

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def slices(self, x: Tensor) -> Arrays:
        return x.unbind()

    def private(self, x: Tensor, given: Any) -> Tensor:
        return x.clone()

    def may_vary(self, x: Tensor) -> bool:
        return x.requires_grad or _is_transformed(x)

    def slopes(self, f: Unary, x: Tensor) -> Tensor:
        if is_exporting():  # which cannot trace a pullback
            return torch.func.jvp(f, (x.contiguous(),), (torch.ones_like(x).contiguous(),))[1]
        if not x.requires_grad or (_is_transformed(x) and not is_dtensor(x)):
            return super().slopes(f, x)
        # torch.func is slower, and takes neither a DTensor nor the hooks of a checkpoint.
        if not (y := f(x)).requires_grad:
            return torch.zeros_like(y)
        options: Any = {"create_graph": True, "materialize_grads": True}
        return self._by_parts(y, lambda g: torch.autograd.grad(y, x, g, **options)[0])

    def vjp(self, f: Flat, primals: Arrays, *, once: bool) -> tuple[Arrays, Pullback, Arrays]:
        outputs, pullback, aux = torch.func.vjp(f, *primals, has_aux=True)  # type: ignore[misc]
        return outputs, lambda g: _dense(pullback(self.filled(g, outputs))), aux

    def jvp(self, f: Flat, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        # A tangent takes the strides of its primal, which must therefore not overlap.
        return torch.func.jvp(lambda *xs: f(*xs)[0], _dense(primals), tangents)[:2]

    def pushforward(self, f: Flat, primals: Arrays, outputs: Arrays, pullback: Pullback) -> Linear:
        def as_in_reverse(*xs: Tensor) -> tuple[Arrays, Arrays]:
            with torch.enable_grad(), _AsInReverse():
                return f(*xs)

        push = super().pushforward(as_in_reverse, primals, outputs, pullback)
        return push if torch.is_grad_enabled() else lambda tangents: _detached(push(tangents))

    def stack_map(self, f: Callable[[Any], Arrays], count: int, chunk: int, like: Tensor) -> Arrays:
        numbers = torch.arange(count, device=like.device)
        return torch.func.vmap(f, chunk_size=None if count <= chunk else chunk)(numbers)


ENGINE = TorchEngine(BACKEND, _XP)
