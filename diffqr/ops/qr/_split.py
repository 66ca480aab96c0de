"""Ops on matrices whose rows are split over devices, written once over a `Team`.

A *tall* value has one block of rows on each device, and a *small* one is the same on all of them.
Only small values and summaries of at most 2 n rows travel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from diffqr.ops._matrices import identity
from diffqr.ops._op import Array, Arrays, Op, Options, Scope, Shape
from diffqr.ops.blas._matmul import MATMUL, matmul
from diffqr.ops.blas._triangular import SOLVE_TRIANGULAR
from diffqr.ops.qr._op import QR, QR_R
from diffqr.ops.qr._rules import QR_PULLBACK, QR_PUSHFORWARD, divider
from diffqr.ops.qr._tree import QR_R_TREE, QR_TREE

Blocks: TypeAlias = Any
"""A tall or small value, in whatever form the team keeps it."""

Axes = tuple[int | None, ...]


class Team(ABC):
    """The devices that share the rows of some matrices, as the leaves of a tree.

    Attributes
    ----------
    heights
        The number of rows on each device, from the top of the matrices down.
    fans
        How many neighbours each level of the tree merges, from the leaves up.
    """

    heights: Sequence[int]
    fans: Sequence[int]

    @abstractmethod
    def each(self, function: Callable[..., Arrays], count: int, *values: Blocks) -> Sequence[Any]:
        """The `count` results of ``function(scope, *blocks)`` in each place. None stays None."""

    @abstractmethod
    def gather(self, level: int, value: Blocks, heights: Sequence[int]) -> Blocks:
        """The blocks of each group of neighbours, one below the other, given all their heights."""

    @abstractmethod
    def scatter(self, level: int, value: Blocks, heights: Sequence[int]) -> Blocks:
        """The inverse of `gather`."""

    @abstractmethod
    def sum(self, value: Blocks) -> Blocks:
        """The sum of the blocks, as a small value."""

    @abstractmethod
    def spread(self, value: Blocks) -> Blocks:
        """A small value, ready to meet tall ones. This and `sum` are each other's transposes."""

    def call(self, op: Op, values: Sequence[Blocks], options: Options) -> Sequence[Blocks]:
        """Run `op` in each place."""
        return self.each(partial(_call, op, options), len(op.outputs), *values)


def _call(op: Op, options: Options, scope: Scope, *blocks: Array) -> Arrays:
    return scope.apply(op, blocks, options)


def _summarise(with_q: bool, scope: Scope, x: Array) -> Arrays:
    """B, or None, and a summary S of at most 2 n rows, with ``x = diag(I, B) S``.

    Householder QR sees the rows below the first n only through their Gram matrix. Leaving the
    first n as they are thus gives the summary the R of `x`, signs included.
    """
    m, n = x.shape[-2:]
    if m <= 2 * n:
        return None, x
    *basis, r = scope.apply(QR_TREE if with_q else QR_R_TREE, (x[..., n:, :],))
    return basis[0] if with_q else None, scope.xp.concat([x[..., :n, :], r], axis=-2)


def _expand(scope: Scope, basis: Array, q: Array) -> Arrays:
    if basis is None:
        return (q,)
    n = q.shape[-1]
    return (scope.xp.concat([q[..., :n, :], matmul(scope, basis, q[..., n:, :])], axis=-2),)


@dataclass(frozen=True)
class _Tsqr:
    """QR of n columns: summaries go up the tree, and the root's Q comes down it."""

    n: int

    def __call__(self, team: Team, values: Sequence[Blocks], op: Op, options: Options) -> Any:
        (x,), heights, trail = values, team.heights, []
        for level, fan in enumerate(team.fans):
            heights = [min(height, 2 * self.n) for height in heights]
            basis, summary = team.each(partial(_summarise, op is QR), 2, x)
            x = team.gather(level, summary, heights)
            trail.append((level, basis, heights))
            heights = [sum(heights[i : i + fan]) for i in range(0, len(heights), fan)]
        if op is QR_R:
            return team.call(op, (x,), options)
        q, r = team.call(op, (x,), options)
        for level, basis, heights in reversed(trail):
            (q,) = team.each(_expand, 1, basis, team.scatter(level, q, heights))
        return q, r


def _overlap(team: Team, q: Blocks, y: Blocks) -> Blocks:
    """``Q^H y``, which is the one reduction of each rule."""
    return team.sum(team.call(MATMUL, (q, y), (True, False))[0])


def _unit(scope: Scope, r: Array) -> Array:
    return scope.xp.broadcast_to(identity(scope, r.shape[-1], r.shape[-1], r), r.shape)


# Within the span of Q, either rule is that of the square factors (I, R). Outside it, either
# divides by R. So with G = Q^H Y, for Y = dX or Qbar,
#     rule(Q, R, Y) = Q (rule(I, R, G) - G / R) + Y / R,
# where "/ R" is the rules' masked product with R^-1, or with R^-H in the pullback.


def _small_pullback(rtol: float | None, scope: Scope, r: Array, g: Array, r_bar: Array) -> Arrays:
    (x_bar,) = scope.apply(QR_PULLBACK, (_unit(scope, r), r, g, r_bar), (rtol,))
    return (x_bar if g is None else x_bar - divider(scope, r, rtol, adjoint=True)(g),)


def _small_pushforward(rtol: float | None, scope: Scope, r: Array, g: Array) -> Arrays:
    dq, dr = scope.apply(QR_PUSHFORWARD, (_unit(scope, r), r, g), (rtol,))
    return dq - divider(scope, r, rtol, adjoint=False)(g), dr


def _tall_part(
    rtol: float | None, adjoint: bool, scope: Scope, q: Array, small: Array, y: Array, r: Array
) -> Arrays:
    return (matmul(scope, q, small) + divider(scope, r, rtol, adjoint=adjoint)(y),)


def pull_back_rows(team: Team, values: Sequence[Blocks], op: Op, options: Options) -> Any:
    """`qr_pullback` for a tall Q and its cotangent."""
    (q, r, q_bar, r_bar), (rtol,) = values, options
    g = None if q_bar is None else _overlap(team, q, q_bar)
    (small,) = team.each(partial(_small_pullback, rtol), 1, r, g, r_bar)
    if q_bar is None:
        return team.call(MATMUL, (q, team.spread(small)), (False, False))
    finish = partial(_tall_part, rtol, True)
    return team.each(finish, 1, q, team.spread(small), q_bar, team.spread(r))


def _pushforward(team: Team, values: Sequence[Blocks], op: Op, options: Options) -> Any:
    (q, r, dx), (rtol,) = values, options
    small, dr = team.each(partial(_small_pushforward, rtol), 2, r, _overlap(team, q, dx))
    finish = partial(_tall_part, rtol, False)
    return *team.each(finish, 1, q, team.spread(small), dx, team.spread(r)), dr


def _contract(team: Team, values: Sequence[Blocks], op: Op, options: Options) -> Any:
    return (team.sum(team.call(op, values, options)[0]),)


def _beside(small: int, team: Team, values: Sequence[Blocks], op: Op, options: Options) -> Any:
    """An op that treats each row, or each column, of its other operand by itself."""
    values = [team.spread(x) if i == small else x for i, x in enumerate(values)]
    return team.call(op, values, options)


_FIRST_SMALL, _SECOND_SMALL = partial(_beside, 0), partial(_beside, 1)


class SplitForm(NamedTuple):
    """One way to run an op over a team.

    Attributes
    ----------
    inputs, outputs
        The axis of each that is split, -2 or -1, or None for a small value.
    run
        ``(team, values, op, options)``, giving the outputs.
    by_rules
        Whether the derivatives must come from the op's rules. Those of `run` would fail wherever
        one block has deficient rank.
    """

    inputs: Axes
    outputs: Axes
    run: Callable[..., Sequence[Blocks]]
    by_rules: bool = False


def split_forms(op: Op, shapes: Sequence[Shape | None], options: Options) -> list[SplitForm]:
    """The ways in which the matrices of this call may be split."""
    if op is MATMUL:
        (a_free, a_inner), (b_inner, b_free) = [(-1, -2) if flag else (-2, -1) for flag in options]
        return [
            SplitForm((a_free, None), (-2,), _SECOND_SMALL),
            SplitForm((None, b_free), (-1,), _FIRST_SMALL),
            SplitForm((a_inner, b_inner), (None,), _contract),
        ]
    if op is SOLVE_TRIANGULAR:
        free = -1 if options[1] else -2
        return [SplitForm((None, free), (free,), _FIRST_SMALL)]
    first, *others = [shape[-2:] for shape in shapes if shape is not None]
    if op in (QR, QR_R) and first[0] >= first[1] and options[0] != "complete":
        return [SplitForm((-2,), (-2, None) if op is QR else (None,), _Tsqr(first[1]), True)]
    if op is QR_PULLBACK and others[0][0] == others[0][1]:
        return [SplitForm((-2, None, -2, None), (-2,), pull_back_rows)]
    if op is QR_PUSHFORWARD and others[0][0] == others[0][1]:
        return [SplitForm((-2, None, -2), (-2, None), _pushforward)]
    return []
