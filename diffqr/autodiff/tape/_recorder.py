"""The tape for one library: its array class, and the Array API namespace made from the tables."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from diffqr.autodiff._namespace import Namespace
from diffqr.autodiff.tape import rules
from diffqr.autodiff.tape._array import TapeArray
from diffqr.autodiff.tape._graph import Tracer, bind, live, record
from diffqr.autodiff.tape._primitives import Join, Tabled
from diffqr.autodiff.tape._views import Way, link
from diffqr.backends import find_backend
from diffqr.backends._backend import Backend
from diffqr.frontend.einsum._einsum import einsum
from diffqr.frontend.qr._qr import qr

Function = Callable[..., Any]
_SIMPLE = frozenset((bool, int, float, str, slice, type(None), type(...)))
_SCALARS = (bool, int, float, complex, np.generic)


class _Guarded(Namespace):
    """A namespace whose other functions are the library's, and refuse traced arrays."""

    def __init__(self, recorder: Recorder, module: Any, prefix: str = "") -> None:
        self.__name__ = f"diffqr.tape.{recorder.base.name}.{prefix}".rstrip(".")
        self._recorder, self._module, self._prefix = recorder, module, prefix

    def __getattr__(self, name: str) -> Any:
        member, recorder = getattr(self._module, name), self._recorder
        if isinstance(member, ModuleType):
            member = _Guarded(recorder, member, f"{self._prefix}{name}.")
        elif callable(member) and not isinstance(member, type):
            member = recorder.without_rule(self._prefix + name, member)
        setattr(self, name, member)
        return member

    def __dir__(self) -> list[str]:
        return dir(self._module)

    def __repr__(self) -> str:
        # array_api_compat shows this when it refuses traced arrays together with plain ones.
        return f"<{self.__name__}; for traced and plain arrays at once, use diffqr.array_namespace>"


class _Plain(Namespace):
    """The library's namespace with ``memory``: all that rules need while nothing is recording."""

    def __init__(self, module: Any) -> None:
        self._module = module
        bound = {
            n.removeprefix("memory."): functools.partial(f, module) for n, f in rules.MEMORY.items()
        }
        self.memory = Namespace(**bound)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(self._module, name))


class _Depth(threading.local):
    """Counts the blocks in which every array that the namespace makes can take traced values."""

    count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *error: object) -> None:
        self.count -= 1


class Recorder:
    """Runs the functions of the library of `base` on tape arrays.

    A function of `xp` returns tape arrays if it is given one, or if this thread is inside a
    function being differentiated. Otherwise it is just the library's.
    """

    def __init__(self, base: Backend) -> None:
        self.base = base
        self.depth = _Depth()
        xp: Any = _Guarded(self, base.xp)
        self.xp = xp
        self.plain: Any = _Plain(base.xp)
        members = {"__slots__": (), "recorder": self, "xp": self.xp}
        self.array_type: Any = type("TapeArray", (TapeArray,), members)
        self._plain_types: set[type] = {bool, int, float, complex}

        xp.memory = Namespace()
        for name in rules.MEMORY:
            short = name.removeprefix("memory.")
            setattr(xp.memory, short, self._with_rules(name, getattr(self.plain.memory, short)))
        self.indexing = Way("indexing", xp.memory.read, xp.memory.write)
        self._define(rules.RULES.keys() - rules.MEMORY, self._with_rules)
        self._define(("concat", "stack"), self._join)
        self._define(rules.CONSTANT, self._constant)
        self._define(rules.VIEWS, self._view, over=self.xp)
        self._define(rules.COMPOSITES, self._composite, over=self.xp)
        xp.einsum, xp.linalg.qr = self._lifting(einsum), self._lifting(qr)
        for name in rules.ALSO_IN_LINALG:
            setattr(self.xp.linalg, name, getattr(self.xp, name))

    def _define(
        self, names: Any, make: Callable[[str, Function], Function], over: Any = None
    ) -> None:
        """Set each name that the library has to ``make(name, what it was in over)``."""
        for name in names:
            *path, last = name.split(".")
            source = functools.reduce(getattr, path, over or self.base.xp)
            if hasattr(source, last):
                target = functools.reduce(getattr, path, self.xp)
                setattr(target, last, make(name, getattr(source, last)))

    def lift(self, x: Any) -> Any:
        """States as tape arrays, in tuples and lists too; anything else as it is."""
        if isinstance(x, (tuple, list)):
            return getattr(x, "_make", type(x))([self.lift(item) for item in x])
        return self.array_type(x) if type(x) is Tracer or find_backend(x) is self.base else x

    def release(self, state: Any) -> Any:
        """A state for the caller: a plain array, unless the caller is being differentiated."""
        state = live(state)
        return self.array_type(state) if type(state) is Tracer or self.depth.count else state

    def is_operand(self, x: Any) -> bool:
        """Whether operators take `x`, rather than leaving the operation to it."""
        known = type(x) in self._plain_types or isinstance(x, (*_SCALARS, list, tuple))
        return known or find_backend(x) is not None

    def state(self, function: str, x: Any) -> Any:
        """The state of an operand."""
        if type(x) is self.array_type:
            return x.state
        if isinstance(x, (list, tuple)):
            return self.state(function, self.xp.asarray(x))
        backend = find_backend(x)
        if backend is self.base or isinstance(x, _SCALARS):
            if isinstance(x, (np.ma.MaskedArray, np.matrix)):
                raise TypeError(f"{function}: got a {type(x).__name__}. Convert it with asarray.")
            self._plain_types.add(type(x))
        elif backend is not None:
            raise TypeError(
                f"{function}: got arrays of both {self.base.name} and {backend.name}. Convert one "
                "of them. If a Python scalar is being differentiated, pass an array as like=."
            )
        return x

    def call_plain(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Call a function that the tape cannot follow, if no argument is traced."""
        args, kwargs = _unwrap((args, kwargs), lambda x: x.constant(name))
        return function(*args, **kwargs)

    def _wraps(self, args: Any) -> bool:
        return bool(self.depth.count) or _holds(args, lambda x: True)

    def _lifting(self, function: Function) -> Function:
        @functools.wraps(function)
        def lifted(*args: Any, **kwargs: Any) -> Any:
            out = function(*args, **kwargs)
            return self.lift(out) if self._wraps(args) else out

        return lifted

    def without_rule(self, name: str, function: Function) -> Function:
        """`function`, for constants alone."""
        return self._lifting(lambda *args, **kwargs: self.call_plain(name, function, args, kwargs))

    def _constant(self, name: str, function: Function) -> Function:
        def constant(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                kwargs = _unwrap(kwargs, lambda x: x.constant(name))
            return function(*_unwrap(args, lambda x: x.array), **kwargs)

        return self._lifting(constant)

    def _with_rules(self, name: str, evaluate: Function) -> Function:
        row = rules.RULES[name]
        row = row if isinstance(row, tuple) else (row,)
        primitive, count = Tabled(name, evaluate, row), len(row)
        array_type, plain_types, depth = self.array_type, self._plain_types, self.depth

        def function(*args: Any, **kwargs: Any) -> Any:
            states, wrap = [], False
            for x in args[:count]:
                if type(x) is array_type:
                    x, wrap = x.state, True
                elif type(x) not in plain_types:
                    x = self.state(name, x)
                states.append(x)
            args = args[count:]
            if (args and not _is_simple(args)) or (kwargs and not _is_simple(kwargs.values())):
                wrap = wrap or _holds(args, lambda x: True)
                args, kwargs = _unwrap((args, kwargs), lambda x: x.constant(name))
            out = bind(primitive, states, args, kwargs)
            if type(out) is Tracer:
                return array_type(out)
            return self.lift(out) if wrap or depth.count or _is_traced(out) else out

        _, rule, pick = primitive.rules[0]

        def unary(*args: Any, **kwargs: Any) -> Any:
            # Most calls have no options, and one level to record on.
            if len(args) == 1 and not kwargs and type(args[0]) is array_type:
                x = args[0].state
                if type(x) is Tracer and (value := x.value) is x.array and x.slot.tape.open:
                    out, slot = evaluate(value), x.slot
                    out = record(slot.tape, out, [(slot, rule, pick([value, slot, out]), (), {})])
                    return array_type(out) if type(out) is Tracer else self.lift(out)
            return function(*args, **kwargs)

        chosen = unary if count == 1 else function
        chosen.__name__ = chosen.__qualname__ = name
        return chosen

    def _join(self, name: str, function: Function) -> Function:
        primitive = Join(function, stacks=name == "stack")

        def join(arrays: Any, /, axis: int | None = 0) -> Any:
            arrays = list(arrays)
            if axis is None:
                arrays, axis = [self.xp.reshape(x, (-1,)) for x in arrays], 0
            out = bind(primitive, [self.state(name, x) for x in arrays], (), {"axis": axis})
            return self.lift(out) if self._wraps(arrays) else out

        return join

    def _view(self, name: str, function: Function) -> Function:
        inverse = rules.VIEWS[name]
        way = Way(
            name,
            function,
            inverse and (lambda x, new, *args, **kwargs: inverse(self.xp, new, x, *args, **kwargs)),
        )

        def view(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            out = function(x, *args, **kwargs)
            if type(x) is self.array_type and not kwargs.get("copy"):
                link(out, x, way, args, kwargs)
            return out

        return view

    def _composite(self, name: str, plain: Function) -> Function:
        formula = rules.COMPOSITES[name]
        # These must also keep a constant's identity, and its ties to its views.
        always = name in rules.ALIASING

        def composite(*args: Any, **kwargs: Any) -> Any:
            if not _holds((args, tuple(kwargs.values())), lambda x: always or x.traced):
                return plain(*args, **kwargs)
            with self.depth:
                return formula(self.xp, *args, **kwargs)

        return composite


def _is_simple(options: Any) -> bool:
    """Whether options certainly hold no array, and cannot change before the backward pass."""
    for x in options:
        if type(x) not in _SIMPLE and not (type(x) is tuple and _is_simple(x)):
            return False
    return True


def _is_traced(out: Any) -> bool:
    return isinstance(out, tuple) and type(out[0]) is Tracer


def _holds(items: Any, test: Callable[[TapeArray], bool]) -> bool:
    """Whether nested tuples and lists hold a tape array that passes `test`."""
    for x in items:
        if (
            test(x)
            if isinstance(x, TapeArray)
            else isinstance(x, (tuple, list)) and _holds(x, test)
        ):
            return True
    return False


def _unwrap(x: Any, convert: Callable[[TapeArray], Any]) -> Any:
    """`x` with the tape arrays in its tuples, lists and dicts converted."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind([_unwrap(item, convert) for item in x]) if x else x
    if kind is dict:
        return {key: _unwrap(item, convert) for key, item in x.items()} if x else x
    if isinstance(x, TapeArray):
        return convert(x)
    return tuple(_unwrap(list(x), convert)) if isinstance(x, tuple) else x
