"""What the adapters of arrays that span devices share: which layouts run, and how."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffqr.backends._backend import Backend
from diffqr.ops import QR_R, Array, Arrays, Blocks, Op, Options, Scope, Shape, Team, split_forms

Split = tuple[Any, ...]
"""How one axis is cut, in the engine's terms. It is empty for an axis that is whole."""

Splits = tuple[Split, ...]

_WHICH_MATRICES = (
    "only batch axes may be split over devices, or the rows of tall matrices in qr (reduced or "
    "'r'), its rules and lstsq (where a and b side by side must be tall)"
)


class Job(NamedTuple):
    """``run(team, values, *arguments)``, and where its operands lie.

    Attributes
    ----------
    inputs, outputs
        The splits that each must have. An absent input has None.
    shapes
        Those of the outputs.
    batch, rows
        The splits of the batch axes, and the split that the team's devices share.
    height
        The length of the axis that `rows` cuts.
    """

    run: Callable[..., Sequence[Blocks]]
    arguments: tuple[Any, ...]
    route: str
    inputs: tuple[Splits | None, ...]
    outputs: tuple[Splits, ...]
    shapes: tuple[Shape, ...]
    batch: Splits
    rows: Split
    height: int


class ShardedBackend(Backend):
    """Runs ops block by block, through the adapter of the blocks.

    Batch axes of length 1 broadcast inside the blocks, so that a shared operand is never spread
    out over the whole batch, nor its gradient gathered from it.

    Attributes
    ----------
    reshard
        How the user changes a layout, for error messages.
    """

    may_be_split = True
    reshard: str
    function = "diffqr"
    given: Sequence[tuple[str, Array]] = ()

    @abstractmethod
    def splits(self, arrays: Arrays) -> list[Splits]:
        """How each axis of each array is cut."""

    @abstractmethod
    def describe(self, x: Array) -> str:
        """The layout of `x`, as the engine prints it."""

    @abstractmethod
    def execute(self, job: Job, inputs: Arrays) -> Arrays:
        """Run `job`. An input may be whole along an axis that the job cuts."""

    def unite(self, wanted: Sequence[set[Split]]) -> list[Split]:
        """One split for each axis, from those that the operands have along it."""
        names = [name for splits in wanted for split in splits for name in split]
        if any(len(splits) > 1 for splits in wanted) or len(set(names)) < len(names):
            raise self.refusal("the operands must be split alike, or be whole")
        return [next(iter(splits), ()) for splits in wanted]

    def differentiate(self, op: Op, options: Options, job: Job, x: Array) -> Arrays:
        """Run the job of a split `qr` or `qr_r`, whose derivatives must be those of `op`."""
        return self.execute(job, (x,))

    def for_call(self, function: str, names: Sequence[str], arrays: list[Array]) -> Any:
        backend = copy.copy(self)
        backend.function = function
        backend.given = [(name, x) for name, x in zip(names, arrays, strict=True) if x is not None]
        return backend

    def refusal(self, requirement: str) -> ValueError:
        """The error for a layout that would need a large transfer."""
        layouts = [f"{name} {tuple(x.shape)} as {self.describe(x)}" for name, x in self.given]
        return ValueError(
            f"{self.function}: {requirement}, got {', '.join(layouts)}. {self.reshard}"
        )

    def split_axes(self, x: Array) -> list[int]:
        return [axis for axis, split in enumerate(self.splits((x,))[0]) if split]

    def require_alike(self, arrays: Arrays, labels: Sequence[Sequence[Any]] | None = None) -> None:
        labels = labels or [range(-x.ndim, 0) for x in arrays]
        wanted: dict[Any, set[Split]] = {}
        for names, splits in zip(labels, self.splits(arrays), strict=True):
            for name, split in zip(names, splits, strict=False):
                wanted.setdefault(name, set()).update({split} - {()})
        self.unite(list(wanted.values()))

    def stretch(self, x: Array, shape: Shape) -> Array:
        return x if x.ndim == len(shape) else x[(None,) * (len(shape) - x.ndim)]

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        if op.conjugate_of is not None:
            op, inputs = op.conjugate_of, self._beside(_conjugate, inputs, inputs[0].shape[-1])
        rank, axes = inputs[0].ndim - 2, self._matrix_axes(inputs)
        matrices = [None if x is None else tuple(x.shape[rank:]) for x in inputs]
        shapes = op.shapes(*matrices, *options)
        if not any(axes):
            return self._run(_whole_op, (op, options), inputs, shapes, route)
        for form in split_forms(op, matrices, options):
            if all(found <= {axis} for found, axis in zip(axes, form.inputs, strict=True)):
                job = self._job(form.run, (op, options), inputs, shapes, route, *form[:2])
                if form.by_rules:
                    return self.differentiate(op, options, job, inputs[0])
                return self.execute(job, inputs)
        raise self.refusal(_WHICH_MATRICES)

    def locally(
        self,
        function: Callable[..., Arrays],
        inputs: Arrays,
        shapes: Sequence[Shape],
        arguments: tuple[Any, ...],
        route: str,
    ) -> Arrays:
        if any(self._matrix_axes(inputs)):
            raise self.refusal(_WHICH_MATRICES)
        return self._run(_function, (function, len(shapes), arguments), inputs, shapes, route)

    def shorten(self, a: Array, b: Array, route: str) -> Arrays:
        # The solution, residuals and rank depend on [a, b] only through its Gram matrix.
        if not any(self._matrix_axes((a, b))):
            return a, b
        n = a.shape[-1]
        (both,) = self._beside(_join, (a, b), n + b.shape[-1])
        (r,) = self.apply(QR_R, (both,), ("r", False, None), route)
        return r[..., :n], r[..., n:]

    def _beside(self, function: Callable[..., Arrays], inputs: Arrays, width: int) -> Arrays:
        """Run a function that makes each row of its result from that row of the inputs."""
        if any(-1 in axes for axes in self._matrix_axes(inputs)):
            raise self.refusal(_WHICH_MATRICES)
        shapes, axes = [(inputs[0].shape[-2], width)], (-2,) * len(inputs)
        job = self._job(_function, (function, 1, ()), inputs, shapes, "never", axes, (-2,))
        return self.execute(job, inputs)

    def _splits(self, inputs: Arrays) -> list[Splits]:
        found = iter(self.splits(tuple(x for x in inputs if x is not None)))
        return [() if x is None else next(found) for x in inputs]

    def _matrix_axes(self, inputs: Arrays) -> list[set[int]]:
        """For each input, the split axes after the batch, counted from the end."""
        rank = inputs[0].ndim - 2
        return [
            {i - len(splits) for i in range(rank, len(splits)) if splits[i]}
            for splits in self._splits(inputs)
        ]

    def _run(
        self,
        run: Callable[..., Any],
        arguments: tuple[Any, ...],
        inputs: Arrays,
        shapes: Sequence[Shape],
        route: str,
    ) -> Arrays:
        whole = (None,) * len(inputs), (None,) * len(shapes)
        return self.execute(self._job(run, arguments, inputs, shapes, route, *whole), inputs)

    def _job(
        self,
        run: Callable[..., Any],
        arguments: tuple[Any, ...],
        inputs: Arrays,
        shapes: Sequence[Shape],
        route: str,
        input_axes: Sequence[int | None],
        output_axes: Sequence[int | None],
    ) -> Job:
        rank = inputs[0].ndim - 2
        operands = zip(inputs, self._splits(inputs), input_axes, strict=True)
        present = [operand for operand in operands if operand[0] is not None]
        batch = _batch_shape([x for x, _, _ in present], rank)
        if any(s[i] and x.shape[i] != batch[i] for x, s, _ in present for i in range(rank)):
            raise self.refusal("a batch axis that broadcasts must be whole")
        wanted = [{s[i] for _, s, _ in present} - {()} for i in range(rank)]
        wanted.append({s[axis] for _, s, axis in present if axis is not None} - {()})
        *cuts, rows = self.unite(wanted)

        def layout(shape: Shape, axis: int | None) -> Splits:
            leading = [cut if shape[i] == batch[i] else () for i, cut in enumerate(cuts)]
            return *leading, *(rows if i == axis else () for i in range(rank - len(shape), 0))

        shapes = tuple((*batch, *shape) for shape in shapes)
        pairs = zip(inputs, input_axes, strict=True)
        return Job(
            run,
            arguments,
            route,
            tuple(None if x is None else layout(x.shape, axis) for x, axis in pairs),
            tuple(map(layout, shapes, output_axes)),
            shapes,
            tuple(cuts),
            rows,
            next((x.shape[axis] for x, _, axis in present if axis is not None), 0),
        )


def _batch_shape(arrays: Sequence[Array], rank: int) -> Shape:
    return tuple(next((x.shape[i] for x in arrays if x.shape[i] != 1), 1) for i in range(rank))


def run_on_blocks(
    function: Callable[..., Arrays], backend: Backend, route: str, rank: int, blocks: Arrays
) -> Arrays:
    """``function(scope, *blocks)``, once the `rank` batch axes of the blocks are broadcast."""
    batch = _batch_shape([x for x in blocks if x is not None], rank)
    blocks = tuple(
        x
        if x is None or tuple(x.shape[:rank]) == batch
        else backend.broadcast(x, (*batch, *x.shape[rank:]))
        for x in blocks
    )
    return function(Scope(backend, route), *blocks)


def _whole_op(team: Team, values: Sequence[Blocks], op: Op, options: Options) -> Sequence[Blocks]:
    return team.call(op, values, options)


def _function(
    team: Team, values: Sequence[Blocks], function: Any, count: int, arguments: tuple[Any, ...]
) -> Sequence[Blocks]:
    return team.each(lambda scope, *blocks: function(scope, *blocks, *arguments), count, *values)


def _conjugate(scope: Scope, x: Array) -> Arrays:
    return (scope.xp.conj(x),)


def _join(scope: Scope, a: Array, b: Array) -> Arrays:
    return (scope.xp.concat([a, b], axis=-1),)
