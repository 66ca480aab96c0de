"""The tape as a backend, so that every op is recorded with its own rules."""

from collections.abc import Callable
from typing import Any

from diffqr.autodiff.tape._array import TapeArray
from diffqr.autodiff.tape._graph import Edge, Tracer, bind, record
from diffqr.autodiff.tape._recorder import Recorder
from diffqr.backends._backend import Backend
from diffqr.backends._masks import merge, pick
from diffqr.ops import Array, Arrays, Op, Options, Scope


class TapeBackend(Backend):
    """The adapter of tape arrays. It takes the library's plain arrays beside them."""

    def __init__(self, recorder: Recorder, vjp: Callable[..., Any]) -> None:
        self.recorder = recorder
        self.base = recorder.base
        self.vjp = vjp
        super().__init__(self.base.name, recorder.xp)

    def absorbs(self, other: Backend) -> bool:
        return other is self.base

    def dtype(self, name: str) -> Any:
        return self.base.dtype(name)

    def default_float(self, x: Array) -> Any:
        return self.base.default_float(_bare(x))

    def storage(self, x: Array) -> str:
        return "dense"

    def stop_gradient(self, x: Array) -> Array:
        return self.recorder.lift(_bare(x))

    def rerun(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays | None:
        x = inputs[0].state
        if len(inputs) > 1 or op.rules is None or type(x) is not Tracer or x.value is not x.array:
            return None
        tape = x.slot.tape
        if not tape.open or (outputs := self.base.rerun(op, (x.array,), options, route)) is None:
            return None
        edges = _Call(self, op, options, route).edges([x.slot], [x.array], outputs, (), {})
        return tuple(map(self.recorder.array_type, record(tape, outputs, edges)))

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        if op.stand_in is not None and any(isinstance(x, TapeArray) and x.traced for x in inputs):
            other, options = op.stand_in(*options)
            return self.apply(other, inputs, options, route)[-len(op.outputs) :]
        states = [x.state if isinstance(x, TapeArray) else x for x in inputs]
        outputs = bind(_Call(self, op, options, route), states, (), {})
        return tuple(map(self.recorder.array_type, outputs))


def _bare(x: Array) -> Array:
    return x.array if isinstance(x, TapeArray) else x


class _Call:
    """An op with its options and route, as a primitive of the tape."""

    def __init__(self, backend: TapeBackend, op: Op, options: Options, route: str) -> None:
        self.backend = backend
        self.op = op
        self.options = options
        self.route = route

    def evaluate(self, *arrays: Array) -> Arrays:
        return self.backend.base.apply(self.op, arrays, self.options, self.route)

    def edges(
        self, slots: list[Any], values: list[Any], out: Any, args: Any, kwargs: Any
    ) -> list[Edge]:
        op, wanted = self.op, {"wanted": tuple([slot is not None for slot in slots])}
        if op.rules is None:
            return [(slots, self._through_portable_form, values, (), wanted)]
        return [(slots, self._by_rules, op.saved(values, out), (), wanted)]

    def _by_rules(self, xp: Any, g: Arrays, *saved: Array, wanted: tuple[bool, ...]) -> Arrays:
        assert self.op.rules is not None
        backend = self.backend
        scope = Scope(backend if backend.recorder.depth.count else backend.base, self.route)
        return self.op.rules.pullback(scope, saved, g, wanted, *self.options)

    def _through_portable_form(
        self, xp: Any, g: Arrays, *inputs: Array, wanted: tuple[bool, ...]
    ) -> Arrays:
        backend = self.backend

        def portable(*varied: Array) -> tuple[Arrays, Arrays]:
            arrays = backend.recorder.lift(merge(wanted, varied, inputs))
            return self.op.portable(Scope(backend), *arrays, *self.options), ()

        return merge(wanted, backend.vjp(portable, pick(wanted, inputs), once=True)[1](g))
