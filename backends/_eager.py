"""What the adapters of eager libraries share: preparing a call of the core, and making it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from diffqr import core
from diffqr.backends._backend import Backend
from diffqr.backends._prepare import Memory, choose_target, do_without_core, find_plan, inner_route
from diffqr.ops import Array, Arrays, Op, Options, Scope, Shape, lacking_axes, shapes_of


class EagerBackend(Backend):
    """An adapter whose arrays have their values in memory.

    Attributes
    ----------
    run_prepared
        ``((op, options, route, ...), inputs)``, giving the outputs if the core takes these very
        inputs, and otherwise None. They need not have been checked.
    """

    def __init__(
        self, name: str, xp: Any, admit: Callable[[Any], Any], expose: Callable[[Any], Any]
    ) -> None:
        """`admit` and `expose` are those of `core.prepared_calls`."""
        super().__init__(name, xp)
        self.run_prepared = core.prepared_calls(admit, expose, self._prepare)

    @abstractmethod
    def place(self, x: Array) -> tuple[str, int]:
        """The platform of `x`, and its device's index."""

    @abstractmethod
    def strides(self, x: Array) -> Shape:
        """Those of `x`, in elements."""

    @abstractmethod
    def maker(self, shape: Shape, dtype: Any, like: Array) -> Callable[[], Array]:
        """A function that allocates such an array on the device of `like`, without holding it."""

    @abstractmethod
    def readable(self, x: Array) -> Array:
        """`x`, or a copy if a kernel could not read its values where they lie."""

    def context(self, like: Array) -> tuple[Callable[[], int] | None, Callable[[], int] | None]:
        """The `stream` and `threads` of a prepared call on the device of `like`."""
        return None, None

    def run_in_core(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays | None:
        """`run_prepared`, with the key that this library needs."""
        return self.run_prepared((op, options, route), inputs)

    def evaluate(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        """The values of `op` for checked inputs, from the core or from the portable form."""
        if route != "never" and op.recipes:
            if outputs := self.run_in_core(op, inputs, options, route):
                return outputs
            if self.target(op, inputs[0], shapes_of(inputs), options, route) is not None:
                inputs = tuple([None if x is None else self.readable(x) for x in inputs])
                if outputs := self.run_in_core(op, inputs, options, route):
                    return outputs
        scope = Scope(self, inner_route(route), may_branch=self.place(inputs[0])[0] == "cpu")
        return self.run_portable(scope, op, inputs, options)

    def target(
        self, op: Op, first: Array, shapes: list[Shape | None], options: Options, route: str
    ) -> core.Target | None:
        """`choose_target` for the dtype and the device of the first input."""
        dtype = self.dtype_name(first.dtype)
        return choose_target(op, dtype, shapes, options, self.place(first), route)

    def _prepare(self, key: tuple[Any, ...], inputs: Arrays) -> core.Prepared | None:
        (op, options, route), first = key[:3], inputs[0]
        if first is None or first.dtype not in self.precisions or not self._are_typed(op, inputs):
            return None
        axes, lacking = op.axes(options), lacking_axes(op, inputs)
        layouts = [self._layout(x, a, lacking) for x, a in zip(inputs, axes, strict=False)]
        shapes = [x and x[1] for x in layouts]
        pairs = zip(shapes, axes, strict=False)
        batches = {shape[: len(shape) - len(a)] for shape, a in pairs if shape is not None}
        if len(batches) > 1 or not op.fits(shapes, options):
            return None
        if (target := self.target(op, first, shapes, options, route)) is None:
            return None
        makers, (batch,) = [], batches
        results = zip(op.outputs, op.shapes(shapes, options), axes[len(inputs) :], strict=True)
        for spec, shape, letters in results:
            dtype = self.element_dtype(spec.element, first.dtype, first)
            own = [n for n, a in zip(shape[len(batch) :], letters, strict=True) if a not in lacking]
            makers.append(self.maker((*batch, *own), dtype, first))
            layouts.append((self.dtype_name(dtype), shape, None))
        for make in makers:  # a problem too large for memory meets the library's own error
            make()
        try:
            plan = find_plan(target, op, layouts, options)
        except core.CoreUnavailable as error:
            do_without_core(error, route)
            return None
        if plan.workspace:
            makers.append(self.maker((plan.workspace,), self.dtype("uint8"), first))
        return core.Prepared(plan, tuple(makers), *self.context(first))

    def _are_typed(self, op: Op, inputs: Arrays) -> bool:
        """Whether the inputs have their declared dtypes, on one device."""
        first = inputs[0]
        return all(
            spec.optional
            if x is None
            else x.dtype == self.element_dtype(spec.element, first.dtype, first)
            and self.place(x) == self.place(first)
            for x, spec in zip(inputs, op.inputs, strict=True)
        )

    def _layout(self, x: Array, axes: str, lacking: str) -> Memory | None:
        """The dtype, shape and strides of an input. A vector gets the axis that it lacks."""
        if x is None:
            return None
        shape, strides = list(x.shape), list(self.strides(x))
        for i, letter in enumerate(axes):
            if letter in lacking:
                shape.insert(i, 1)
                strides.insert(i, 1)
        return self.dtype_name(x.dtype), tuple(shape), tuple(strides)
