"""The array that a function sees while the tape differentiates it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import array_api_compat
import numpy as np

from diffqr.autodiff.tape._exits import Exits
from diffqr.autodiff.tape._graph import Tracer, bare, live, rebase
from diffqr.autodiff.tape._methods import Methods, forwarded
from diffqr.autodiff.tape._options import freeze
from diffqr.autodiff.tape._strides import duplicate, is_row_major
from diffqr.autodiff.tape._views import Tie, assign, index, overwrite
from diffqr.autodiff.tape.rules import kind
from diffqr.ops import Array


def _binary(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TapeArray, other: Any) -> Any:
        if type(other) is not type(self) and not self.recorder.is_operand(other):
            return NotImplemented
        function = getattr(self.xp, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _operator(name: str) -> tuple[Callable[..., Any], ...]:
    """The plain, reflected and in-place methods."""
    method = _binary(name)

    def in_place(self: TapeArray, other: Any) -> Any:
        new = method(self, other)
        if new is NotImplemented or self.is_scalar:
            return new
        if new.shape != self.shape:
            raise ValueError(f"{name}: cannot write shape {new.shape} in place of {self.shape}.")
        _require_room(name, self.dtype, new.dtype)
        overwrite(self, new if new.dtype == self.dtype else self.xp.astype(new, self.dtype), name)
        return self

    return method, _binary(name, reflected=True), in_place


def _require_room(function: str, target: Any, source: Any) -> None:
    if kind(source) > kind(target):
        raise TypeError(
            f"{function}: cannot write {source} values into an array of {target}. "
            "Create that array with the dtype of the values."
        )


class TapeArray(Methods, Exits):
    """An Array API array that records what is done to it. Each library has a subclass.

    One that does not depend on the inputs being differentiated is a constant, and passes for the
    library's own array.

    Attributes
    ----------
    last
        The state, unless the memory has been written to since. It always has the shape and dtype.
    tie
        Its place in a memory that it may share, or None.
    """

    __slots__ = ("last", "tie")
    recorder: ClassVar[Any]

    def __init__(self, state: Any) -> None:
        self.last = state
        self.tie: Tie | None = None

    @property
    def state(self) -> Any:
        """A plain array, or a tracer. No write on the tape changes it."""
        view = self.tie
        if view is not None and view.seen != view.memory.version:
            self.last = view.read(self.recorder)
        return self.last

    @property
    def lasting_state(self) -> Any:
        """The state, in memory that the user cannot overwrite either."""
        volatile = self.tie is not None and self.tie.memory.volatile
        return duplicate(self.array) if volatile else self.state

    @property
    def array(self) -> Array:
        """The plain array of the state, whether traced or not."""
        return bare(self.state)

    @property
    def current(self) -> Array:
        """The plain array as it is in a plain run. It is free, and holds until the next write."""
        return bare(self.last) if self.tie is None else self.tie.current(self.recorder)

    @property
    def traced(self) -> bool:
        """Whether a derivative is being taken through it."""
        return type(live(self.last if self.tie is None else self.tie.memory.state)) is Tracer

    @property
    def is_scalar(self) -> bool:
        """Whether it is a number in a plain run, which nothing can change."""
        return isinstance(bare(self.last), np.generic)

    def as_array(self) -> TapeArray:
        """Itself, or for a scalar a new array without axes."""
        if not self.is_scalar:
            return self
        return self.recorder.array_type(rebase(self.state, duplicate(self.array)))

    # The attributes of the standard. No write changes a shape or a dtype.

    @property
    def shape(self) -> tuple[int, ...]:
        return bare(self.last).shape

    @property
    def dtype(self) -> Any:
        return bare(self.last).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Any:
        return array_api_compat.device(bare(self.last))

    @property
    def T(self) -> TapeArray:
        return self.xp.permute_dims(self, tuple(reversed(range(self.ndim))))

    mT = property(forwarded("matrix_transpose"))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return self.xp

    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        if device == self.device:
            return self
        if not self.traced:
            return self.recorder.lift(array_api_compat.to_device(self.array, device, stream=stream))
        if device == "cpu":  # for CuPy, that is another library
            self.require_constant("to_device('cpu')")
        return self.xp.memory.move(self, device, stream)

    # Operators and indexing.

    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator("floor_divide")
    __mod__, __rmod__, __imod__ = _operator("remainder")
    __pow__, __rpow__, __ipow__ = _operator("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operator("matmul")
    __and__, __rand__, __iand__ = _operator("bitwise_and")
    __or__, __ror__, __ior__ = _operator("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operator("bitwise_right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __neg__, __pos__ = forwarded("negative"), forwarded("positive")
    __abs__, __invert__ = forwarded("abs"), forwarded("bitwise_invert")

    def __getitem__(self, key: Any) -> TapeArray:
        return index(self, freeze("indexing", key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, (list, tuple)):
            value = self.xp.asarray(value, device=self.device)
        if isinstance(value, TapeArray) and value.traced:
            _require_room("indexed assignment", self.dtype, value.dtype)
        assign(self, freeze("indexed assignment", key), value, "indexed assignment")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[TapeArray]:
        return (self[i, ...] if self.ndim > 1 else self[i] for i in range(len(self)))

    # Copies. Their order in memory decides which of their reshapes are views.

    def copy(self, order: str = "C") -> TapeArray:
        if order in ("C", "A", "K") and is_row_major(self.array):
            return type(self)(self.lasting_state)
        array = self.array
        if hasattr(array, "copy"):
            array = array.copy(order)
        else:
            array = self.recorder.plain.reshape(array, (-1,), copy=True)
            array = self.recorder.plain.reshape(array, self.shape)
        return type(self)(rebase(self.state, array))

    def __copy__(self) -> TapeArray:
        if is_row_major(self.array):
            return self.copy()
        return type(self)(rebase(self.state, duplicate(self.array)))

    def __deepcopy__(self, memo: Any) -> TapeArray:
        return self.__copy__()


def _on_numbers(name: str) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        out = getattr(TapeArray, name)(self, *others)
        numbers = all(isinstance(x, (Number, int, float, complex, np.generic)) for x in others)
        return type(self)(out.state) if numbers and out is not NotImplemented else out

    return method


class Number(TapeArray):
    """What stands for a Python scalar. Arithmetic with other scalars gives one again."""

    __slots__ = ()
    is_scalar = True

    def __getitem__(self, key: Any) -> TapeArray:
        return self.as_array()[key]

    real = property(lambda self: type(self)(self.xp.real(self).state))
    imag = property(lambda self: type(self)(self.xp.imag(self).state))
    conj = conjugate = _on_numbers("conj")
    __neg__, __pos__, __abs__ = map(_on_numbers, ("__neg__", "__pos__", "__abs__"))
    __add__, __radd__ = map(_on_numbers, ("__add__", "__radd__"))
    __sub__, __rsub__ = map(_on_numbers, ("__sub__", "__rsub__"))
    __mul__, __rmul__ = map(_on_numbers, ("__mul__", "__rmul__"))
    __mod__, __rmod__ = map(_on_numbers, ("__mod__", "__rmod__"))
    __pow__, __rpow__ = map(_on_numbers, ("__pow__", "__rpow__"))
    __truediv__, __rtruediv__ = map(_on_numbers, ("__truediv__", "__rtruediv__"))
    __floordiv__, __rfloordiv__ = map(_on_numbers, ("__floordiv__", "__rfloordiv__"))
    __iadd__, __isub__, __imul__, __imod__ = __add__, __sub__, __mul__, __mod__
    __ipow__, __itruediv__, __ifloordiv__ = __pow__, __truediv__, __floordiv__
