"""Ops under autograd, forward mode and torch.func.

The same autograd.Functions serve every op, by way of a `Differentiable`. An operator's registered
autograd formula would not do alone, since forward mode takes its tangents for zero.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from diffqr.backends._backend import Backend
from diffqr.backends._masks import merge, pick, with_mapped_axes
from diffqr.backends._prepare import inner_route
from diffqr.backends._registry import is_dtensor
from diffqr.backends.torch._internals import may_have_tangent, unwrap
from diffqr.backends.torch._operators import LIBRARY, OPERATORS, read_arguments, run_operator
from diffqr.ops import Arrays, Op, Options, Scope, apply_sharing, pull_back

Axes = Sequence[int | None]


class Differentiable(ABC):
    """A function of tensors that share their batch axes, with its first derivatives."""

    __slots__ = ()

    def apply(self, inputs: Arrays) -> Arrays:
        """The outputs, recorded for every active transform."""
        return _Function.apply(self, *inputs)

    def constants(self, outputs: Arrays) -> Arrays:
        """Those floating outputs that have no derivative."""
        return ()

    @abstractmethod
    def vmap(self, inputs: Arrays, axes: Axes, size: int) -> Arrays:
        """`apply` along these axes. Each output has that axis first, or else one of length 1."""

    @abstractmethod
    def evaluate(self, inputs: Arrays) -> Arrays:
        """The outputs alone."""

    @abstractmethod
    def save(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """What the derivatives read."""

    @abstractmethod
    def jvp(self, saved: Arrays, tangents: Arrays) -> Arrays:
        """One tangent per output.

        Plain operations in here are hidden from an enclosing forward level; a Function is not.
        """

    @abstractmethod
    def pullback(self, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
        """One cotangent per input."""


def _to_front(inputs: Arrays, axes: Axes) -> Arrays:
    """Each input with its axis first, or else with a new one of length 1."""
    return tuple(
        x if x is None else x[None] if axis is None else x.movedim(axis, 0)
        for x, axis in zip(inputs, axes, strict=True)
    )


def _as_formula(
    pushforward: Callable[[Arrays, Arrays], Arrays], saved: Arrays, tangents: Arrays, shares: bool
) -> Arrays:
    count = len(saved)
    formula = Formula(lambda *values: pushforward(values[:count], values[count:]), shares)
    return formula.apply((*saved, *tangents))


class Formula(Differentiable):
    """Differentiable code with floating results, which torch differentiates.

    If it `shares`, it has ops that gain from seeing which inputs lack an axis of vmap's.
    """

    __slots__ = ("function", "shares")

    def __init__(self, function: Callable[..., Arrays], shares: bool = False) -> None:
        self.function = function
        self.shares = shares

    def vmap(self, inputs: Arrays, axes: Axes, size: int) -> Arrays:
        if self.shares:
            return Formula(torch.vmap(self.function, tuple(axes)), True).apply(inputs)
        inputs = _to_front(inputs, axes)
        return self.apply(tuple(x if x is None else x.expand(size, *x.shape[1:]) for x in inputs))

    def jvp(self, saved: Arrays, tangents: Arrays) -> Arrays:
        return _as_formula(self.pushforward, saved, tangents, self.shares)

    def evaluate(self, inputs: Arrays) -> Arrays:
        # A Function cannot save an input that it also returns, as an identity's pushforward does.
        outputs = self.function(*inputs)
        return tuple([y.clone() if any(y is x for x in inputs) else y for y in outputs])

    def save(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs

    def _vjp(self, inputs: Arrays, varied: Sequence[bool]) -> Any:
        def restricted(*values: Tensor) -> Arrays:
            return self.function(*merge(varied, values, inputs))

        # A saved tensor may belong to a transform that has ended. Any operation frees it of that.
        return vjp(restricted, *(x.view_as(x) for x in pick(varied, inputs)))

    def pushforward(self, saved: Arrays, tangents: Arrays) -> Arrays:
        """`jvp`, by plain operations."""
        # Forward levels cannot be nested at will, so transpose the pullback, which is linear.
        outputs, pullback = self._vjp(saved, [dx is not None for dx in tangents])
        transposed = vjp(pullback, tuple(torch.zeros_like(y) for y in outputs))[1]
        return transposed(tuple(dx for dx in tangents if dx is not None))[0]

    def pullback(self, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
        outputs, pullback = self._vjp(saved, wanted)
        pairs = zip(outputs, cotangents, strict=True)
        filled = tuple(torch.zeros_like(y) if y_bar is None else y_bar for y, y_bar in pairs)
        return merge(wanted, pullback(filled))


class OpCall(Differentiable):
    """An op with its options and route. The caller's vectors, if any, are `lacking` those axes."""

    __slots__ = ("backend", "lacking", "op", "options", "route")

    def __init__(
        self, backend: Backend, op: Op, options: Options, route: str, lacking: str = ""
    ) -> None:
        self.backend = backend
        self.op = op
        self.options = options
        self.route = route
        self.lacking = lacking

    def apply(self, inputs: Arrays, *, record: bool = False) -> Arrays:
        """The outputs. Unless `record` is set, plain constants skip the Function."""
        op = self.op
        pairs = zip(inputs, op.inputs, strict=True)
        inputs = tuple([x.detach() if spec.constant and x is not None else x for x, spec in pairs])
        for x in inputs:
            if x is None:
                continue
            inner = unwrap(x)
            if inner is x:
                varied = (x.requires_grad and torch.is_grad_enabled()) or may_have_tangent(x)
            elif is_dtensor(unwrap(x, every_level=True)):
                raise TypeError(
                    "diffqr: torch.func cannot transform a DTensor. Use backward or "
                    "torch.autograd.grad, or transform a function of x.to_local()."
                )
            else:  # vmap's wrapper hides an axis, and comes back here without it
                varied = inner.ndim == x.ndim
            if varied and op.stand_in is not None:
                return self._stand_in().apply(inputs)[-len(op.outputs) :]
            # A subclass may be a tracer's, with derivatives that do not show.
            record = record or varied or inner is not x or type(x) is not Tensor
        if record:
            return _Function.apply(self, *inputs)
        return run_operator(self.backend, op, inputs, self.options, self.route)

    def constants(self, outputs: Arrays) -> Arrays:
        places = self.op.constant_places
        return places and tuple([outputs[i] for i in places])

    def vmap(self, inputs: Arrays, axes: Axes, size: int) -> Arrays:
        scope = Scope(self.backend, self.route)
        return apply_sharing(scope, self.op, _to_front(inputs, axes), self.options)

    def evaluate(self, inputs: Arrays) -> Arrays:
        arguments = self.op, inputs, self.options, self.route
        return self.backend.launch(*arguments) or run_operator(self.backend, *arguments)

    def save(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs if self.op.rules is None else self.op.saved(inputs, outputs)

    def jvp(self, saved: Arrays, tangents: Arrays) -> Arrays:
        results = _as_formula(self._pushforward, saved, tangents, self.op.free is not None)
        return merge(self._differentiable(), results)

    def _pushforward(self, saved: Arrays, tangents: Arrays) -> Arrays:
        """The tangents of the differentiable outputs."""
        op, mask = self.op, self._differentiable()
        if op.rules is not None:
            scope = Scope(self.backend, inner_route(self.route))
            return pick(mask, op.rules.pushforward(scope, saved, tangents, *self.options))
        if op.stand_in is not None:
            step, saved = self._replay(saved)
            return step._pushforward(saved, tangents)[-sum(mask) :]
        return self._portable().pushforward(saved, tangents)

    def pullback(self, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
        op = self.op
        if op.rules is not None:
            scope = Scope(self.backend, self.route)
            return pull_back(scope, op, saved, cotangents, wanted, self.options, self.lacking)
        if op.stand_in is not None:
            step, saved = self._replay(saved)
            absent = (None,) * (len(step.op.outputs) - len(op.outputs))
            return step.pullback(saved, absent + cotangents, wanted)
        return self._portable().pullback(saved, pick(self._differentiable(), cotangents), wanted)

    def _differentiable(self) -> list[bool]:
        return [spec.differentiable for spec in self.op.outputs]

    def _stand_in(self) -> OpCall:
        assert self.op.stand_in is not None
        op, options = self.op.stand_in(*self.options)
        return OpCall(self.backend, op, options, self.route)

    def _replay(self, inputs: Arrays) -> tuple[OpCall, Arrays]:
        """Run the stand-in late, for a derivative that the forward call could not foresee."""
        step = self._stand_in()
        return step, step.save(inputs, step.apply(inputs))

    def _portable(self) -> Formula:
        scope, mask = Scope(self.backend), self._differentiable()
        return Formula(lambda *inputs: pick(mask, self.op.portable(scope, *inputs, *self.options)))


def _remember(ctx: Any, step: Differentiable, inputs: Arrays, outputs: Arrays) -> Arrays:
    """Keep what the backward pass needs, and return the saved tensors."""
    ctx.step = step
    ctx.set_materialize_grads(False)
    if constants := step.constants(outputs):
        ctx.mark_non_differentiable(*constants)
    saved = step.save(inputs, outputs)
    ctx.save_for_backward(*saved)
    return saved


def _pull(ctx: Any, cotangents: Arrays, wanted: Sequence[bool]) -> Arrays:
    for y_bar in cotangents:
        if y_bar is not None:
            return ctx.step.pullback(ctx.saved_tensors, cotangents, wanted)
    return (None,) * len(wanted)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Arrays:
        return arguments[0].evaluate(arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Arrays) -> None:
        ctx.save_for_forward(*_remember(ctx, inputs[0], inputs[1:], output))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        return None, *_pull(ctx, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Arrays:
        return ctx.step.jvp(ctx.saved_tensors, tangents)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], step: Differentiable, *inputs: Tensor | None) -> Any:
        outputs = step.vmap(inputs, axes[1:], info.batch_size)
        return with_mapped_axes(outputs, info.batch_size)


# Function.apply asks for this signature on every call.
_Function.forward.__signature__ = inspect.signature(_Function.forward)  # type: ignore[attr-defined]


class _Done(torch.autograd.Function):
    """A step that has run, under autograd alone. Without setup_context, it costs half as much."""

    @staticmethod
    def forward(ctx: Any, step: Differentiable, outputs: Arrays, *inputs: Tensor | None) -> Arrays:
        _remember(ctx, step, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        return None, None, *_pull(ctx, cotangents, ctx.needs_input_grad[2:])


record = _Done.apply
"""``(step, outputs, *inputs)``, giving the outputs with their history."""


def register_derivative(backend: Backend, op: Op) -> None:
    """Make the bare operator differentiable, as exported graphs need."""
    count = len(op.inputs)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        inputs, options, route = read_arguments(op, inputs)
        outputs = output if isinstance(output, tuple) else (output,)
        _remember(ctx, OpCall(backend, op, options, route), inputs, outputs)

    def backward(ctx: Any, *cotangents: Tensor | None) -> Arrays:
        needs = ctx.needs_input_grad
        return *_pull(ctx, cotangents, needs[:count]), *(None for _ in needs[count:])

    torch.library.register_autograd(
        OPERATORS[op], backward, setup_context=setup_context, lib=LIBRARY
    )
