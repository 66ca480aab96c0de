"""Ops under autograd, forward mode and torch.func.

One autograd.Function serves every op, by way of a `Step`. An operator's registered autograd
formula would not do alone, since forward mode takes its tangents for zero.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap, vjp

from diffqr.backends import is_dtensor
from diffqr.backends._masks import merge, pick
from diffqr.backends._prepare import pushforward_route
from diffqr.backends.torch._core import launch_constants, may_have_tangent
from diffqr.backends.torch._operators import LIBRARY, OPERATORS, run_operator
from diffqr.ops import Arrays, Library, Op, Options, Scope


class Step(ABC):
    """A function of tensors that share their batch axes, with its first derivatives."""

    __slots__ = ()

    def apply(self, inputs: Arrays) -> Arrays:
        """The outputs, recorded for every active transform."""
        return _Function.apply(self, *inputs)

    @abstractmethod
    def evaluate(self, inputs: Arrays) -> Arrays:
        """The outputs alone."""

    @abstractmethod
    def save(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """What the derivatives read."""

    @abstractmethod
    def pushforward(self, saved: Arrays, tangents: Arrays) -> Arrays:
        """One tangent per output."""

    @abstractmethod
    def pullback(self, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
        """One cotangent per input."""


class Formula(Step):
    """Differentiable code, which torch differentiates."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Arrays]) -> None:
        self.function = function

    def evaluate(self, inputs: Arrays) -> Arrays:
        return self.function(*inputs)

    def save(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs

    def _vjp(self, inputs: Arrays, varied: Sequence[bool]) -> Any:
        def restricted(*values: Tensor) -> Arrays:
            return self.function(*merge(varied, values, inputs))

        # A saved tensor may belong to a transform that has ended. Any operation frees it of that.
        return vjp(restricted, *(x.view_as(x) for x in pick(varied, inputs)))

    def pushforward(self, saved: Arrays, tangents: Arrays) -> Arrays:
        # Forward levels cannot be nested at will, so transpose the pullback, which is linear.
        outputs, pullback = self._vjp(saved, [dx is not None for dx in tangents])
        transposed = vjp(pullback, tuple(torch.zeros_like(y) for y in outputs))[1]
        return transposed(tuple(dx for dx in tangents if dx is not None))[0]

    def pullback(self, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
        outputs, pullback = self._vjp(saved, wanted)
        pairs = zip(outputs, cotangents, strict=True)
        filled = tuple(torch.zeros_like(y) if y_bar is None else y_bar for y, y_bar in pairs)
        return merge(wanted, pullback(filled))


class Call(Step):
    """An op with its options and route."""

    __slots__ = ("library", "op", "options", "route")

    def __init__(self, library: Library, op: Op, options: Options, route: str) -> None:
        self.library = library
        self.op = op
        self.options = options
        self.route = route

    def apply(self, inputs: Arrays, *, record: bool = False) -> Arrays:
        """As `Step.apply`, but unless `record` is set, plain constants skip the Function."""
        for x in inputs:
            if x is None:
                continue
            inner = debug_unwrap(x, recurse=False)
            if inner is x:
                varied = (x.requires_grad and torch.is_grad_enabled()) or may_have_tangent(x)
            elif is_dtensor(debug_unwrap(x)):
                raise TypeError(
                    f"{self.op.name}: torch.func cannot transform a DTensor. Use backward or "
                    "torch.autograd.grad, or transform a function of x.to_local()."
                )
            else:  # vmap's wrapper hides an axis, and comes back here without it
                varied = inner.ndim == x.ndim
            if varied and self.op.stand_in is not None:
                return self._stand_in().apply(inputs)[-len(self.op.outputs) :]
            # A subclass may be a tracer's, with derivatives that do not show.
            record = record or varied or inner is not x or type(x) is not Tensor
        return _Function.apply(self, *inputs) if record else self.evaluate(inputs)

    def evaluate(self, inputs: Arrays) -> Arrays:
        arguments = self.op, inputs, self.options, self.route
        return launch_constants(*arguments, checked=True) or run_operator(*arguments)

    def save(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs if self.op.rules is None else self.op.saved(inputs, outputs)

    def pushforward(self, saved: Arrays, tangents: Arrays) -> Arrays:
        op = self.op
        if op.rules is not None:
            scope = Scope(self.library, pushforward_route(self.route))
            return op.rules.pushforward(scope, saved, tangents, *self.options)
        if op.stand_in is not None:
            call, saved = self._replay(saved)
            return call.pushforward(saved, tangents)[-len(op.outputs) :]
        return self._portable().pushforward(saved, tangents)

    def pullback(self, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
        op = self.op
        if op.rules is not None:
            scope = Scope(self.library, self.route)
            return op.rules.pullback(scope, saved, cotangents, wanted, *self.options)
        if op.stand_in is not None:
            call, saved = self._replay(saved)
            absent = (None,) * (len(call.op.outputs) - len(op.outputs))
            return call.pullback(saved, absent + cotangents, wanted)
        return self._portable().pullback(saved, cotangents, wanted)

    def _stand_in(self) -> Call:
        assert self.op.stand_in is not None
        return Call(self.library, *self.op.stand_in(*self.options), self.route)

    def _replay(self, inputs: Arrays) -> tuple[Call, Arrays]:
        """Run the stand-in late, for a derivative that the forward call could not foresee."""
        call = self._stand_in()
        return call, call.save(inputs, call.apply(inputs))

    def _portable(self) -> Formula:
        scope = Scope(self.library)
        return Formula(lambda *inputs: self.op.portable(scope, *inputs, *self.options))


def _record(ctx: Any, step: Step, inputs: Arrays, outputs: Arrays) -> None:
    ctx.step = step
    ctx.set_materialize_grads(False)
    saved = step.save(inputs, outputs)
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)


def _pull(ctx: Any, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
    if all(y_bar is None for y_bar in cotangents):
        return (None,) * len(wanted)
    return ctx.step.pullback(ctx.saved_tensors, cotangents, wanted)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Arrays:
        return arguments[0].evaluate(arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Arrays) -> None:
        _record(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        return None, *_pull(ctx, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Arrays:
        # Plain operations in here are hidden from an enclosing forward level; a Function is not.
        step, saved = ctx.step, ctx.saved_tensors
        count = len(saved)
        formula = Formula(lambda *values: step.pushforward(values[:count], values[count:]))
        return formula.apply((*saved, *tangents))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], step: Step, *inputs: Tensor | None) -> Any:
        def to_front(x: Tensor, axis: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

        pairs = zip(inputs, axes[1:], strict=True)
        outputs = step.apply(tuple(None if x is None else to_front(x, axis) for x, axis in pairs))
        return outputs, (0,) * len(outputs)


# Function.apply asks for this signature on every call.
_Function.forward.__signature__ = inspect.signature(_Function.forward)  # type: ignore[attr-defined]


def register_derivative(library: Library, op: Op) -> None:
    """Make the bare operator differentiable, as exported graphs need."""
    count = len(op.inputs)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call = Call(library, op, tuple(inputs[count:-1]), inputs[-1])
        _record(ctx, call, inputs[:count], output if isinstance(output, tuple) else (output,))

    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        needs = ctx.needs_input_grad
        return *_pull(ctx, cotangents, needs[:count]), *(None for _ in needs[count:])

    torch.library.register_autograd(
        OPERATORS[op], backward, setup_context=setup_context, lib=LIBRARY
    )
