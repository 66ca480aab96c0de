"""The two scans, in linear time and memory, for libraries that run each operation at once."""

from collections.abc import Callable, Sequence
from typing import Any

from diffqr.backends._backend import Backend
from diffqr.backends._masks import merge, pick
from diffqr.ops import Array, Arrays

Step = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""From the carry and one slice of each input, to the next carry and one slice of each output."""

Combine = Callable[[Arrays, Arrays], Arrays]


class Stack:
    """An array that is given slice by slice. A slice may be overwritten once it has been put.

    CuPy's own ``stack`` of many arrays copies their addresses from the host, which no graph can.
    """

    def __init__(self, xp: Any, length: int, like: Array) -> None:
        self.array = xp.empty((length, *like.shape), dtype=like.dtype, device=like.device)

    def put(self, i: int, y: Array) -> None:
        """Set one slice."""
        self.array[i, ...] = y

    def whole(self) -> Array:
        """The array, once all slices are set."""
        return self.array


class Loops:
    """The scans of the library of `backend`, in its namespace `xp`."""

    stack: Callable[[Any, int, Array], Stack] = Stack

    def __init__(self, backend: Backend, xp: Any) -> None:
        self.backend = backend
        self.xp = xp

    def copy(self, x: Array) -> Array:
        """`x` in an array of its own, through which gradients pass."""
        return self.xp.asarray(x, copy=True, device=self.backend.device(x))

    def slices(self, x: Array) -> Sequence[Array]:
        """Those along the first axis. The gradient of each must cost only what that slice does."""
        return [x[i, ...] for i in range(x.shape[0])]

    def scan(
        self, step: Step, carry: Arrays, xs: Arrays, length: int, reverse: bool
    ) -> tuple[Arrays, Arrays]:
        """The last carry, and the outputs stacked. `step` may write to what it gets."""
        if length == 0:
            return self._copies(carry), self._no_outputs(step, carry, xs)
        carry, inputs = self._copies(carry), [self.slices(x) for x in self._copies(xs)]
        stacks: list[Stack] = []
        for i in range(length - 1, -1, -1) if reverse else range(length):
            new, ys = step(carry, tuple([slices[i] for slices in inputs]))
            carry = self._unshared(new, carry)
            stacks = stacks or [self.stack(self.xp, length, y) for y in ys]
            for stack, y in zip(stacks, ys, strict=True):
                stack.put(i, y)
        return carry, tuple([stack.whole() for stack in stacks])

    def map(self, f: Callable[[Arrays], Arrays], arrays: Arrays, mask: Sequence[bool]) -> Arrays:
        """`f` for each slice of the arrays in `mask`, stacked. It may write to any of them."""
        xs = pick(mask, arrays)

        def step(carry: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
            pairs = zip(mask, arrays, strict=True)
            shared = [None if use or x is None else self.copy(x) for use, x in pairs]
            return carry, f(merge(mask, items, shared))

        return self.scan(step, (), xs, xs[0].shape[0], False)[1]

    def _copies(self, arrays: Sequence[Array]) -> Arrays:
        return tuple([self.copy(x) for x in arrays])

    def _unshared(self, new: Arrays, old: Arrays) -> Arrays:
        """`new`, in arrays that nothing else holds. Those of `old` need no copy, once each.

        One without axes gets it anyway: torch may have saved a counter that the next step raises.
        """
        arrays: list[Array] = []
        for y in new:
            is_own = any([y is x for x in old]) and not any([y is x for x in arrays])
            arrays.append(y if is_own and y.ndim else self.copy(y))
        return tuple(arrays)

    def _zeros(self, shape: Sequence[int], like: Array) -> Array:
        return self.xp.zeros(tuple(shape), dtype=like.dtype, device=self.backend.device(like))

    def _no_outputs(self, step: Step, carry: Arrays, xs: Arrays) -> Arrays:
        """Their shapes come from a step on zeros, whose derivatives must reach nothing."""
        blanks = tuple([self._zeros(x.shape[1:], x) for x in xs])
        with self.backend.quiet():
            ys = step(self._copies(carry), blanks)[1]
        return tuple([self._zeros((0, *y.shape), y) for y in ys])

    def associative_scan(self, combine: Combine, xs: Arrays, reverse: bool) -> Arrays:
        """All prefixes. `combine` may write to what it gets."""
        if xs[0].shape[0] < 2:
            return self._copies(xs)
        if not reverse:
            return self._prefixes(combine, xs)
        flipped = self._prefixes(combine, tuple([self.xp.flip(x, axis=0) for x in xs]))
        return tuple([self.xp.flip(y, axis=0) for y in flipped])

    def _prefixes(self, combine: Combine, xs: Arrays) -> Arrays:
        # The prefixes of neighbouring pairs end at the odd places. Each, with one more item, gives
        # the prefix at the next even place.
        xp, count = self.xp, xs[0].shape[0]
        if count < 2:
            return xs

        def part(arrays: Arrays, start: int, stop: int, step: int) -> Arrays:
            return self._copies([x[start:stop:step, ...] for x in arrays])

        odd = self._prefixes(combine, combine(part(xs, 0, count - 1, 2), part(xs, 1, count, 2)))
        if count == 2:
            return tuple([xp.concat([x[:1, ...], y]) for x, y in zip(xs, odd, strict=True)])
        inner = (count - 1) // 2
        even = combine(part(odd, 0, inner, 1), part(xs, 2, count, 2))
        results = []
        for x, a, b in zip(xs, odd, even, strict=True):
            woven = xp.stack([a[:inner, ...], b], axis=1)
            parts = [x[:1, ...], xp.reshape(woven, (2 * inner, *x.shape[1:]))]
            results.append(xp.concat(parts if count % 2 else [*parts, a[inner:, ...]]))
        return tuple(results)
