"""Ops as JAX primitives.

Two primitives serve every op, which is their parameter. The derivative of `_value` is `_linear`,
which runs the op's pushforward or, transposed, its pullback. So forward mode works, and reverse
mode still ends in the op's own pullback. JAX differentiates `_linear` through its formulas.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P
from jax.sharding import auto_axes, use_abstract_mesh

from diffqr import core
from diffqr.backends._masks import merge, pick, with_mapped_axes
from diffqr.backends._prepare import choose_target, do_without_core, inner_route
from diffqr.backends.jax._ffi import first_gpu, lower_to_core, register_handler
from diffqr.backends.jax._internals import is_exporting
from diffqr.ops import Array, Arrays, Library, Op, Options, Scope, Shape, apply_sharing

Mask = tuple[bool, ...]
Result = tuple[Shape, Any]  # and its dtype


def broadcasting() -> AbstractContextManager[Any]:
    """A block for formulas, which add leading axes as the Array API does, whatever the user set."""
    return jax.numpy_rank_promotion("allow")


@dataclass(frozen=True)
class Value:
    """An op with its options and route. Its operands are the inputs that are `present`."""

    library: Library = field(repr=False)
    op: Op
    options: Options
    route: str
    present: Mask

    splits_rows: ClassVar[bool] = False  # if so, its formulas run on a mesh

    @property
    def value(self) -> Value:
        return self

    @property
    def differentiable(self) -> Mask:
        return tuple(spec.differentiable for spec in self.op.outputs)

    def bind(self, *operands: Array) -> Arrays:
        return tuple(_value.bind(*operands, step=self))

    def formula(self, *operands: Array) -> Arrays:
        return self.portable(Scope(self.library), *operands)

    def portable(self, scope: Scope, *operands: Array) -> Arrays:
        with broadcasting():
            return self.op.portable(scope, *merge(self.present, operands), *self.options)

    def results(self, avals: Sequence[Any]) -> list[Result]:
        op, first = self.op, avals[0]
        shapes = op.shapes(merge(self.present, [aval.shape for aval in avals]), self.options)
        dtypes = [self.library.element_dtype(s.element, first.dtype, first) for s in op.outputs]
        return list(zip(shapes, dtypes, strict=True))

    def axes(self) -> Sequence[str]:
        """The letters of the first operand, and then of each result."""
        axes = self.op.axes(self.options)
        return axes[0], *axes[len(self.op.inputs) :]


@dataclass(frozen=True)
class Derivative:
    """The linear map from the `varied` inputs of a value to its `used` outputs, or its transpose.

    Its operands are the arrays that the rules saved, then the vectors to map. For each leading axis
    of the vectors that some saved array lacks, `mapped` says which of those have it.
    """

    value: Value
    varied: Mask
    used: Mask
    transposed: bool
    outputs: tuple[Result, ...] = field(repr=False)
    mapped: tuple[Mask, ...] = ()

    @property
    def saved_count(self) -> int:
        return len(self.value.op.saved_places)

    @property
    def differentiable(self) -> Mask:
        return (True,) * len(self.outputs)

    def bind(self, *operands: Array) -> Arrays:
        return tuple(_linear.bind(*operands, step=self))

    def formula(self, *operands: Array) -> Arrays:
        function, vectors = self._by_rules, (0,) * (len(operands) - self.saved_count)
        for mask in reversed(self.mapped):
            function = jax.vmap(function, (*(0 if has else None for has in mask), *vectors))
        with broadcasting():
            return function(*operands)

    def _by_rules(self, *operands: Array) -> Arrays:
        value, rules = self.value, self.value.op.rules
        assert rules is not None
        saved, vectors = operands[: self.saved_count], operands[self.saved_count :]
        if not self.transposed:
            scope = Scope(value.library, inner_route(value.route))
            tangents = merge(self.varied, vectors)
            return pick(self.used, rules.pushforward(scope, saved, tangents, *value.options))
        # JAX's cotangents are the conjugates of the rules'.
        scope, cotangents = Scope(value.library, value.route), merge(self.used, _conj(vectors))
        results = rules.pullback(scope, saved, cotangents, self.varied, *value.options)
        return _conj(pick(self.varied, results))

    def results(self, avals: Sequence[Any]) -> Sequence[Result]:
        return self.outputs

    def axes(self) -> Sequence[str]:
        op = self.value.op
        axes, count = op.axes(self.value.options), len(op.inputs)
        given = (
            pick(self.varied, axes[:count]) if self.transposed else pick(self.used, axes[count:])
        )
        return axes[op.saved_places[0]], *given


Bound = Value | Derivative


def _conj(arrays: Sequence[Array]) -> Arrays:
    return tuple(jnp.conj(x) for x in arrays)


def _nonzero(vectors: Sequence[Any]) -> Mask:
    return tuple(type(v) is not ad.Zero and v.dtype != jax.dtypes.float0 for v in vectors)


@functools.lru_cache(maxsize=256)
def _compiled(step: Bound) -> Callable[..., Arrays]:
    return jax.jit(step.bind)


def _evaluate(*operands: Array, step: Bound) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(step)(*operands)


def _abstract(*avals: Any, step: Bound) -> list[Any]:
    """The results are split as the first operand is: along the batch, and axes of one letter."""
    first, (own, *others) = avals[0], step.axes()
    spec, rank = first.sharding.spec, first.ndim - len(own)
    batch, splits = list(spec[:rank]), dict(zip(own, spec[rank:], strict=True))
    for level, mask in enumerate(step.mapped if isinstance(step, Derivative) else ()):
        if not mask[0]:
            batch.insert(level, None)
    return [
        first.update(
            shape=shape,
            dtype=dtype,
            weak_type=False,
            sharding=first.sharding.update(spec=P(*batch, *map(splits.get, letters))),
        )
        for (shape, dtype), letters in zip(step.results(avals), others, strict=True)
    ]


def _batch(operands: Arrays, axes: Sequence[int | None], *, step: Bound) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    mapped, axis = next((jax.typeof(x), axis) for x, axis in pairs if axis is not None)
    size, split = mapped.shape[axis], mapped.sharding.spec[axis]

    def to_front(x: Array, axis: int | None) -> Array:
        if axis is not None or split is None:
            return batching.bdim_at_front(x, axis, size)
        sharding = mapped.sharding.update(spec=P(split, *jax.typeof(x).sharding.spec))
        with use_abstract_mesh(sharding.mesh):
            return jnp.broadcast_to(x, (size, *x.shape), out_sharding=sharding)

    # An op with a free axis must see which operands lack the new one.
    value = step.value
    shares = value.op.free is not None and all(map(value.library.may_merge_axes, operands))
    if isinstance(step, Derivative):
        has = tuple(axis is not None or not shares for axis in axes[: step.saved_count])
        levels = (has, *step.mapped) if step.mapped or not all(has) else ()
        results = tuple(((size, *shape), dtype) for shape, dtype in step.outputs)
        moved = [
            x if i < len(has) and not has[i] else to_front(x, a) for i, (x, a) in enumerate(pairs)
        ]
        outputs = replace(step, outputs=results, mapped=levels).bind(*moved)
    elif shares:
        inputs = merge(step.present, [x[None] if a is None else to_front(x, a) for x, a in pairs])
        outputs = apply_sharing(Scope(step.library, step.route), step.op, inputs, step.options)
    else:
        outputs = step.bind(*(to_front(x, axis) for x, axis in pairs))
    return with_mapped_axes(outputs, size)


def _over_parts(step: Bound, function: Callable[..., Arrays], *operands: Array) -> Arrays:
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


def _is_split(step: Bound, aval: Any) -> bool:
    return any(aval.sharding.spec) and not step.value.splits_rows


def _lower(ctx: Any, *operands: Any, step: Bound, function: Any = None) -> Any:
    function = functools.partial(_over_parts, step, function or step.formula)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def _lower_value(platform: str, ctx: Any, *operands: Any, step: Value) -> Any:
    op = step.op
    if step.splits_rows:
        return _lower(ctx, *operands, step=step)
    if _is_split(step, ctx.avals_in[0]):
        return _lower(ctx, *operands, step=step, function=step.bind)
    # An exported program may run where diffqr is not installed, and its shapes may be symbolic.
    route = "never" if is_exporting(ctx) and step.route == "auto" else step.route
    place = platform, first_gpu() if platform == "cuda" else 0
    dtype, shapes = ctx.avals_in[0].dtype.name, merge(step.present, [x.shape for x in ctx.avals_in])
    if target := choose_target(op, dtype, shapes, step.options, place, route, register_handler):
        try:
            return lower_to_core(ctx, operands, target, op, step.present, step.options)
        except core.CoreUnavailable as error:
            do_without_core(error, route)
    scope = Scope(step.library, inner_route(route), may_branch=platform == "cpu")
    formula = functools.partial(step.portable, scope)
    return mlir.lower_fun(formula, multiple_results=True)(ctx, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _formula_jvp(step: Bound, varied: Mask, operands: Arrays, tangents: Arrays) -> Arrays:
    def restricted(*values: Array) -> Arrays:
        outputs = _over_parts(step, step.formula, *merge(varied, values, operands))
        return pick(step.differentiable, outputs)

    return jax.jvp(restricted, pick(varied, operands), tangents)[1]


def _zeros(outputs: Arrays) -> list[Any]:
    return [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]


def _jvp_by_formula(operands: Arrays, tangents: Arrays, *, step: Bound) -> Any:
    outputs, varied = step.bind(*operands), _nonzero(tangents)
    results = _formula_jvp(step, varied, operands, pick(varied, tangents))
    return outputs, merge(step.differentiable, results, _zeros(outputs))


def _value_jvp(operands: Arrays, tangents: Arrays, *, step: Value) -> Any:
    op = step.op
    live = tuple(spec.differentiable and not spec.implied for spec in pick(step.present, op.inputs))
    tangents = merge(live, pick(live, tangents), _zeros(operands))
    if not any(nonzero := _nonzero(tangents)):
        outputs = step.bind(*operands)
        return outputs, _zeros(outputs)
    if op.stand_in is not None:
        other, options = op.stand_in(*step.options)
        results = _value_jvp(operands, tangents, step=replace(step, op=other, options=options))
        return tuple(values[-len(op.outputs) :] for values in results)
    if op.rules is None:
        return _jvp_by_formula(operands, tangents, step=step)
    outputs = step.bind(*operands)
    saved = op.saved(merge(step.present, operands), outputs)
    varied, used = tuple(map(bool, merge(step.present, nonzero))), step.differentiable
    derivative = Derivative(
        step, varied, used, False, tuple((y.shape, y.dtype) for y in pick(used, outputs))
    )
    return outputs, merge(used, derivative.bind(*saved, *pick(nonzero, tangents)), _zeros(outputs))


def _value_transpose(cotangents: Arrays, *operands: Any, step: Value) -> Arrays:
    """Reached when the caller's own linear code, such as a custom JVP, holds an op."""
    unknown = tuple(ad.is_undefined_primal(x) for x in operands)
    for name in pick(unknown, [spec.name for spec in pick(step.present, step.op.inputs)]):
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
    transpose = replace(
        step,
        varied=merge(step.varied, varied, step.varied),
        used=merge(step.used, used, step.used),
        transposed=not step.transposed,
        outputs=tuple((v.aval.shape, v.aval.dtype) for v in pick(unknown, vectors)),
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
