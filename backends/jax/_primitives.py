"""Ops as JAX primitives.

Two primitives serve every op, which is their parameter. The derivative of `_value` is `_linear`,
which runs the op's pushforward or, transposed, its pullback. So forward mode works, and reverse
mode still ends in the op's own pullback. JAX differentiates `_linear` through its formulas.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P
from jax.sharding import auto_axes, use_abstract_mesh

from diffqr import core
from diffqr.backends._masks import merge, pick
from diffqr.backends._prepare import choose_target, inner_route, plan_options, pushforward_route
from diffqr.backends.jax._ffi import first_gpu, lower_to_core, register_handler
from diffqr.ops import Array, Arrays, Library, Op, Options, Scope, Shape

Mask = tuple[bool, ...]


@dataclass(frozen=True)
class Call:
    """An op with its options and route. Its operands are the inputs that are `present`."""

    library: Library = field(repr=False)
    op: Op
    options: Options
    route: str
    present: Mask

    splits_rows: ClassVar[bool] = False  # if so, it is a QR whose formulas run on a mesh

    @property
    def call(self) -> Call:
        return self

    @property
    def results(self) -> tuple[str, ...]:
        return self.op.outputs

    def bind(self, *operands: Array) -> Arrays:
        return tuple(_value.bind(*operands, step=self))

    def formula(self, *operands: Array, route: str = "never") -> Arrays:
        scope = Scope(self.library, route)
        return self.op.portable(scope, *merge(self.present, operands), *self.options)

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        return self.op.shapes(*merge(self.present, operands), *self.options)

    def batched(self, size: int) -> Call:
        return self


@dataclass(frozen=True)
class Derivative:
    """The linear map from the `varied` inputs of a call to its `used` outputs, or its transpose.

    Its operands are the arrays that the rules saved, then the vectors to map.
    """

    call: Call
    varied: Mask
    used: Mask
    transposed: bool
    result_shapes: tuple[Shape, ...] = field(repr=False)

    @property
    def saved_count(self) -> int:
        assert self.call.op.rules is not None
        return len(self.call.op.rules.saved)

    @property
    def results(self) -> tuple[str, ...]:
        op = self.call.op
        return pick(self.varied, op.inputs) if self.transposed else pick(self.used, op.outputs)

    def bind(self, *operands: Array) -> Arrays:
        return tuple(_linear.bind(*operands, step=self))

    def formula(self, *operands: Array) -> Arrays:
        call, rules = self.call, self.call.op.rules
        assert rules is not None
        saved, vectors = operands[: self.saved_count], operands[self.saved_count :]
        if not self.transposed:
            scope = Scope(call.library, pushforward_route(call.route))
            tangents = merge(self.varied, vectors)
            return pick(self.used, rules.pushforward(scope, saved, tangents, *call.options))
        # JAX's cotangents are the conjugates of the rules'.
        scope, cotangents = Scope(call.library, call.route), merge(self.used, _conj(vectors))
        results = rules.pullback(scope, saved, cotangents, self.varied, *call.options)
        return _conj(pick(self.varied, results))

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        return self.result_shapes

    def batched(self, size: int) -> Derivative:
        return replace(self, result_shapes=tuple((size, *shape) for shape in self.result_shapes))


Step = Call | Derivative


def _conj(arrays: Sequence[Array]) -> Arrays:
    return tuple(jnp.conj(x) for x in arrays)


def _nonzero(vectors: Sequence[Any]) -> Mask:
    return tuple(type(v) is not ad.Zero for v in vectors)


@functools.lru_cache(maxsize=256)
def _compiled(step: Step) -> Callable[..., Arrays]:
    return jax.jit(step.bind)


def _evaluate(*operands: Array, step: Step) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(step)(*operands)


def _shardings(aval: Any, shapes: Sequence[Shape], step: Step) -> list[Any]:
    """Where the results lie, given the first operand: only an R lacks its split of the rows."""
    sharding, rank = aval.sharding, aval.ndim - 2
    batch, rows = sharding.spec[:rank], sharding.spec[rank]
    return [
        sharding.update(spec=P(*(*batch, None if name == "r" else rows, None)[: len(shape)]))
        for name, shape in zip(step.results, shapes, strict=True)
    ]


def _abstract(*avals: Any, step: Step) -> list[Any]:
    first, shapes = avals[0], step.shapes(*(aval.shape for aval in avals))
    pairs = zip(shapes, _shardings(first, shapes, step), strict=True)
    return [first.update(shape=shape, sharding=s, weak_type=False) for shape, s in pairs]


def _batch(operands: Arrays, axes: Sequence[int | None], *, step: Step) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    mapped, axis = next((jax.typeof(x), axis) for x, axis in pairs if axis is not None)
    size, split = mapped.shape[axis], mapped.sharding.spec[axis]

    def to_front(x: Array, axis: int | None) -> Array:
        if axis is not None or split is None:
            return batching.bdim_at_front(x, axis, size)
        sharding = mapped.sharding.update(spec=P(split, *jax.typeof(x).sharding.spec))
        with use_abstract_mesh(sharding.mesh):
            return jnp.broadcast_to(x, (size, *x.shape), out_sharding=sharding)

    outputs = step.batched(size).bind(*(to_front(x, axis) for x, axis in pairs))
    return outputs, (0,) * len(outputs)


def _over_parts(step: Step, function: Callable[..., Arrays], *operands: Array) -> Arrays:
    """Run `function` on each device's part of a batch axis that vmap has added and split."""
    avals = [jax.typeof(x) for x in operands]
    if not _is_split(step, avals[0]):
        return function(*operands)
    mesh, specs = avals[0].sharding.mesh, tuple(aval.sharding.spec for aval in avals)
    shardings = tuple(aval.sharding for aval in _abstract(*avals, step=step))
    if not mesh.manual_axes:  # shard_map would refuse the axes of a vmap that is still running
        with use_abstract_mesh(mesh):
            return auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*operands)
    # Beside manual axes, XLA would gather the operands of a custom call.
    results, names = tuple(s.spec for s in shardings), set(mesh.explicit_axes)
    return jax.shard_map(function, in_specs=specs, out_specs=results, axis_names=names)(*operands)


def _is_split(step: Step, aval: Any) -> bool:
    return any(aval.sharding.spec) and not step.call.splits_rows


def _lower(ctx: Any, *operands: Any, step: Step, function: Any = None) -> Any:
    function = functools.partial(_over_parts, step, function or step.formula)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def _lower_value(platform: str, ctx: Any, *operands: Any, step: Call) -> Any:
    op = step.op
    if step.splits_rows:
        return _lower(ctx, *operands, step=step)
    if _is_split(step, ctx.avals_in[0]):
        return _lower(ctx, *operands, step=step, function=step.bind)
    # An exported program may run where diffqr is not installed, and its shapes may be symbolic.
    exporting = ctx.module_context.lowering_parameters.for_export
    route = "never" if exporting and step.route == "auto" else step.route
    index = first_gpu() if platform == "cuda" else 0
    target = choose_target(
        op, tuple(ctx.avals_in), step.options, platform, index, route, register_handler
    )
    if target is None:
        formula = functools.partial(step.formula, route=inner_route(platform, route))
        return mlir.lower_fun(formula, multiple_results=True)(ctx, *operands)
    assert op.plan is not None
    shapes = merge(step.present, [aval.shape for aval in ctx.avals_in])
    options = plan_options(op, ctx.avals_in[0].dtype.name, shapes, step.options)
    return lower_to_core(ctx, operands, core.ffi_problem(target, op.plan, step.present, options))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _formula_jvp(step: Step, varied: Mask, operands: Arrays, tangents: Arrays) -> Arrays:
    def restricted(*values: Array) -> Arrays:
        return _over_parts(step, step.formula, *merge(varied, values, operands))

    return jax.jvp(restricted, pick(varied, operands), tangents)[1]


def _jvp_by_formula(operands: Arrays, tangents: Arrays, *, step: Step) -> Any:
    varied = _nonzero(tangents)
    return step.bind(*operands), _formula_jvp(step, varied, operands, pick(varied, tangents))


def _value_jvp(operands: Arrays, tangents: Arrays, *, step: Call) -> Any:
    op, nonzero = step.op, _nonzero(tangents)
    if not any(nonzero):
        outputs = step.bind(*operands)
        return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    if op.stand_in is not None:
        other, options = op.stand_in(*step.options)
        results = _value_jvp(operands, tangents, step=replace(step, op=other, options=options))
        return tuple(values[-len(op.outputs) :] for values in results)
    if op.rules is None:
        return _jvp_by_formula(operands, tangents, step=step)
    outputs = step.bind(*operands)
    saved = op.saved(merge(step.present, operands), outputs)
    varied, used = tuple(map(bool, merge(step.present, nonzero))), (True,) * len(outputs)
    derivative = Derivative(step, varied, used, False, tuple(y.shape for y in outputs))
    return outputs, derivative.bind(*saved, *pick(nonzero, tangents))


def _value_transpose(cotangents: Arrays, *operands: Any, step: Call) -> Arrays:
    """Reached when the caller's own linear code, such as a custom JVP, holds an op."""
    unknown = tuple(ad.is_undefined_primal(x) for x in operands)
    for name in pick(unknown, pick(step.present, step.op.inputs)):
        if name not in step.op.linear:
            raise TypeError(f"{step.op.name} is not linear in {name}, so it has no transpose.")
    origin = [ad.zeros_like_aval(x.aval) for x in pick(unknown, operands)]
    pullback = jax.vjp(lambda *values: step.bind(*merge(unknown, values, operands)), *origin)[1]
    return merge(unknown, pullback(tuple(ad.instantiate_zeros(y) for y in cotangents)))


def _linear_transpose(cotangents: Arrays, *operands: Any, step: Derivative) -> Arrays:
    saved, vectors = operands[: step.saved_count], operands[step.saved_count :]
    given, unknown = _nonzero(cotangents), tuple(ad.is_undefined_primal(v) for v in vectors)
    if not any(given):
        return (None,) * len(operands)
    # Symbolic zeros leave the masks, and so cost nothing.
    varied, used = (given, unknown) if step.transposed else (unknown, given)
    transpose = Derivative(
        step.call,
        merge(step.varied, varied, step.varied),
        merge(step.used, used, step.used),
        not step.transposed,
        tuple(v.aval.shape for v in pick(unknown, vectors)),
    )
    results = transpose.bind(*saved, *pick(given, cotangents))
    return (None,) * len(saved) + merge(unknown, results)


def _primitive(name: str, jvp: Callable[..., Any], transpose: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(_abstract)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    return primitive


_value = _primitive("diffqr", _value_jvp, _value_transpose)
_linear = _primitive("diffqr_derivative", _jvp_by_formula, _linear_transpose)

mlir.register_lowering(_linear, _lower)
mlir.register_lowering(_value, functools.partial(_lower_value, "this platform"))
for _platform in ("cuda", "cpu"):
    mlir.register_lowering(_value, functools.partial(_lower_value, _platform), platform=_platform)
