"""The transforms, by way of the tape."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from diffqr.autodiff._engine import Engine, Flat, Pullback
from diffqr.autodiff.tape._adapter import TapeBackend
from diffqr.autodiff.tape._array import TapeArray
from diffqr.autodiff.tape._graph import Node, Slot, Tape, Tracer, bare, live, sweep
from diffqr.autodiff.tape._recorder import Recorder
from diffqr.autodiff.tape.rules import Uniform, dense
from diffqr.backends import register_backend
from diffqr.backends._backend import Backend
from diffqr.ops import Array, Arrays


class TapeEngine(Engine):
    def __init__(self, base: Backend) -> None:
        self.recorder = Recorder(base)
        super().__init__(base, self.recorder.xp)
        self.adapter = TapeBackend(self.recorder, self.vjp)
        register_backend(self.recorder.array_type, self.adapter)

    def private(self, x: Array) -> Array:
        if isinstance(x, TapeArray):
            return x.copy()
        return self.recorder.array_type(x) if self.backend.storage(x) == "dense" else x

    def seed(self, loss: Array) -> Array:
        if isinstance(loss, TapeArray):
            return super().seed(loss)
        return Uniform(self.backend.xp, 1.0, (), loss.dtype, self.backend.device(loss))

    def vjp(self, f: Flat, primals: Arrays, *, once: bool) -> tuple[Arrays, Pullback, Arrays]:
        recorder, tape = self.recorder, Tape()
        inputs = [Tracer(tape, self._own(_state(x), once)) for x in primals]
        try:
            with recorder.depth:
                outputs, aux = f(*map(recorder.array_type, inputs))
            states, extras = [*map(_state, outputs)], [*map(_state, aux)]
        finally:
            # An array that outlives the call must not keep the graph alive.
            nodes, tape.nodes, tape.open = tape.nodes, [], False
        sinks = [y.slot if type(y) is Tracer and y.slot.tape is tape else None for y in states]
        sources = [(x.slot, self.backend.device(x.array)) for x in inputs]

        def pullback(cotangents: Arrays) -> Arrays:
            seeds = [*map(_state, cotangents)]
            found = self._pull(tape, _drain(nodes) if once else reversed(nodes), sinks, seeds)
            given = {id(bare(g)) for g in seeds}
            gradients = [self._gradient(found.get(s), s, device, given) for s, device in sources]
            return tuple(map(recorder.release, gradients))

        results = [recorder.release(self._own(live(y), once)) for y in states + extras]
        return tuple(results[: len(states)]), pullback, tuple(results[len(states) :])

    def _own(self, state: Any, once: bool) -> Any:
        """The caller may overwrite inputs and results before a later call of the pullback."""
        return state if once or type(state) is Tracer else self._copy(state)

    def _pull(
        self, tape: Tape, order: Iterator[Node], sinks: Sequence[Slot | None], seeds: list[Any]
    ) -> dict[Slot, Array]:
        recorder = self.recorder
        # Rules may compute an inf or a NaN in a place that they then mask.
        with self.backend.quiet():
            if not (tape.nested or recorder.depth.count or Tracer in map(type, seeds)):
                return sweep(recorder.plain, order, sinks, seeds, None)
            with recorder.depth:
                seeds = recorder.lift([*map(dense, seeds)])
                return sweep(self.xp, order, sinks, seeds, recorder.lift)

    def _gradient(self, g: Array, slot: Slot, device: Any, given: set[int]) -> Any:
        """The state of a gradient, in memory that no other array in `given` has."""
        if g is None:
            return self.backend.xp.zeros(slot.shape, dtype=slot.dtype, device=device)
        g = _state(dense(g))
        if type(g) is Tracer:
            return g
        if id(g) in given or getattr(g, "base", g) is not None or isinstance(g, np.generic):
            return self._copy(g)
        given.add(id(g))
        return g

    def _copy(self, x: Array) -> Array:
        return self.backend.xp.asarray(x, copy=True, device=self.backend.device(x))

    def jvp(self, f: Flat, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        # The pullback is linear, and its own pullback is the pushforward.
        outputs, pullback, _ = self.vjp(f, primals, once=True)
        origin = tuple(self.xp.zeros_like(y) for y in outputs)
        pushforward = self.vjp(lambda *g: (pullback(g), ()), origin, once=True)[1]
        return outputs, pushforward(tangents)

    def stack_map(self, f: Any, x: Array) -> Arrays:
        results = [f(x[i, ...]) for i in range(x.shape[0])]
        return tuple(self.xp.stack(column) for column in zip(*results, strict=True))


def _state(x: Array) -> Any:
    return live(x.state) if isinstance(x, TapeArray) else x


def _drain(nodes: list[Node]) -> Iterator[Node]:
    """The nodes from last to first, each freed once it has been passed."""
    return map(list.pop, itertools.repeat(nodes, len(nodes)))


_engines: dict[Backend, TapeEngine] = {}
_lock = threading.Lock()


def find_tape(backend: Backend) -> TapeEngine:
    """The one engine of a library, from the adapter of its plain arrays or of its tape arrays."""
    if backend not in _engines:
        with _lock:
            if backend not in _engines:
                engine = TapeEngine(backend)
                _engines[engine.adapter] = _engines[backend] = engine
    return _engines[backend]
