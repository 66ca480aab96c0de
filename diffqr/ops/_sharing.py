"""Broadcasting an op's inputs, so that a matrix which a batch shares is factored once."""

import math
from collections.abc import Sequence

from diffqr.ops._op import Op, shapes_of
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Options, Shape


def common_batch(arrays: Sequence[Array], rank: int) -> Shape:
    """The broadcast of the first `rank` axes, which all of the arrays have."""
    batch = [1] * rank
    for x in arrays:
        for i in range(0 if x is None else rank):
            if x.shape[i] != 1:
                batch[i] = x.shape[i]
    return tuple(batch)


def stretch(scope: Scope, x: Array, batch: Shape) -> Array:
    """`x`, broadcast to that batch shape of its own rank."""
    if x is None or tuple(x.shape[: len(batch)]) == batch:
        return x
    return scope.library.broadcast(x, (*batch, *x.shape[len(batch) :]))


def apply_broadcast(scope: Scope, op: Op, inputs: Arrays, options: Options = ()) -> Arrays:
    """`Scope.apply` for inputs with equally many batch axes, of which some have length 1."""
    xp, outputs = scope.xp, apply_sharing(scope, op, inputs, options)
    if op.free is None:
        return outputs
    batch = common_batch(inputs, op.batch_rank(inputs[0].shape, options))
    pairs = [(y, stretch(scope, y, batch)) for y in outputs]
    return tuple([y if z is y else xp.astype(z, z.dtype, copy=True) for y, z in pairs])


def apply_sharing(scope: Scope, op: Op, inputs: Arrays, options: Options) -> Arrays:
    """`apply_broadcast`, but an output that the batch shares may keep its axes of length 1."""
    batch = common_batch(inputs, op.batch_rank(inputs[0].shape, options))
    partial = [x for x in inputs if x is not None and tuple(x.shape[: len(batch)]) != batch]
    if not partial:
        return scope.apply(op, inputs, options)
    present = [x for x in inputs if x is not None]
    mergeable = all([scope.library.may_merge_axes(x) for x in present])
    if op.free is not None and mergeable and all([size != 0 for size in batch]):
        pairs = list(zip(inputs, op.input_axes(options), strict=True))
        for letter in op.free(**op.describe(shapes_of(inputs), options)):
            fixed = common_batch([x for x, axes in pairs if letter not in axes], len(batch))
            if shared := [i for i, size in enumerate(batch) if size != fixed[i]]:
                return _apply_folded(scope, op, inputs, options, letter, batch, shared)
    return scope.apply(op, tuple([stretch(scope, x, batch) for x in inputs]), options)


def _apply_folded(
    scope: Scope,
    op: Op,
    inputs: Arrays,
    options: Options,
    letter: str,
    batch: Shape,
    shared: list[int],
) -> Arrays:
    """Merge the `shared` batch axes into the free axis of that letter, and out of it again."""
    xp, rank = scope.xp, len(batch)
    kept = [i for i in range(rank) if i not in shared]
    length = op.describe(shapes_of(inputs), options)[letter]
    merged = [*[batch[i] for i in shared], length]

    def order(axes: str) -> list[int]:
        """An operand's axes, with the shared ones just before the free one."""
        free = rank + axes.index(letter)
        return [*kept, *range(rank, free), *shared, *range(free, rank + len(axes))]

    def fold(x: Array, axes: str) -> Array:
        if letter not in axes:
            return xp.reshape(x, (*[x.shape[i] for i in kept], *x.shape[rank:]))
        x = stretch(scope, x, tuple([batch[i] if i in shared else x.shape[i] for i in range(rank)]))
        core = [math.prod(merged) if a == letter else x.shape[rank + i] for i, a in enumerate(axes)]
        return xp.reshape(
            xp.permute_dims(x, tuple(order(axes))), (*[x.shape[i] for i in kept], *core)
        )

    def unfold(y: Array, axes: str) -> Array:
        if letter not in axes:
            thin = [1 if i in shared else batch[i] for i in range(rank)]
            return xp.reshape(y, (*thin, *y.shape[len(kept) :]))
        free, places = len(kept) + axes.index(letter), order(axes)
        y = xp.reshape(y, (*y.shape[:free], *merged, *y.shape[free + 1 :]))
        y = xp.permute_dims(y, tuple([places.index(i) for i in range(len(places))]))
        # By way of one axis, the result becomes row-major like any other.
        return xp.reshape(xp.reshape(y, (math.prod(y.shape),)), tuple(y.shape))

    pairs = zip(inputs, op.input_axes(options), strict=True)
    folded = tuple([None if x is None else fold(x, axes) for x, axes in pairs])
    outputs = apply_broadcast(scope, op, folded, options)
    return tuple([unfold(y, a) for y, a in zip(outputs, op.output_axes(options), strict=True)])
