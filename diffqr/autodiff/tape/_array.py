"""The array that a function sees while the tape differentiates it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import array_api_compat
import numpy as np

from diffqr.autodiff.tape._graph import Tracer, bare, live
from diffqr.autodiff.tape._views import View, link
from diffqr.autodiff.tape.rules import is_basic, kind
from diffqr.ops import Array

# NumPy evaluates ``plain * traced`` by these ufuncs. The values are the standard's names.
_OPERATORS = {
    **{name: name for name in ("add", "subtract", "multiply", "divide", "matmul", "remainder")},
    **{name: name for name in ("less", "less_equal", "greater", "greater_equal", "equal")},
    **{name: name for name in ("not_equal", "floor_divide")},
    "power": "pow",
}


def _unary(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.xp, name)(self, *args, **kwargs)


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
        if new is NotImplemented or isinstance(self.array, np.generic):  # scalars are immutable
            return new
        if new.shape != self.shape:
            raise ValueError(f"{name}: cannot write shape {new.shape} in place of {self.shape}.")
        _require_room(name, self.dtype, new.dtype)
        self.overwrite(self.xp.astype(new, self.dtype, copy=False))
        return self

    return method, _binary(name, reflected=True), in_place


def _require_room(function: str, target: Any, source: Any) -> None:
    if kind(source) > kind(target):
        raise TypeError(
            f"{function}: cannot write {source} values into an array of {target}. "
            "Create that array with the dtype of the values."
        )


class _OnClassOnly:
    """A method that is None on instances.

    NumPy finds ``__array_ufunc__`` on the class. CuPy's operators look on the instance, and leave
    the operation to it only if they find None.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.method if instance is None else None


class TapeArray:
    """An Array API array that records what is done to it. Each library has a subclass.

    One that does not depend on the inputs being differentiated is a constant, and passes for the
    library's own array. No write ever reaches the memory that it was made from.
    """

    __slots__ = ("_state", "view_of")
    recorder: ClassVar[Any]
    xp: ClassVar[Any]

    def __init__(self, state: Any) -> None:
        self._state = state
        self.view_of: View | None = None

    @property
    def state(self) -> Any:
        """A plain array, or a tracer."""
        view = self.view_of
        if view is not None and view.seen is not view.root._state:
            self._state = view.read()
        return self._state

    @property
    def array(self) -> Array:
        """The plain array, whether traced or not."""
        state = self.state
        return state.array if type(state) is Tracer else state

    @property
    def traced(self) -> bool:
        """Whether a derivative is being taken through it."""
        return type(live(self.state)) is Tracer

    def overwrite(self, new: TapeArray) -> None:
        """Take the values of `new`, which has this shape and dtype."""
        if self.view_of is None:
            self._state = new.state
        else:
            self.view_of.write(new)

    def constant(self, function: str) -> Array:
        """The plain array, for a `function` that the tape cannot follow."""
        if self.traced:
            raise TypeError(
                f"{function} has no derivative rule, and would drop the gradient of a traced "
                "array. Use the Array API functions of xp = diffqr.array_namespace(x), and write "
                "only into arrays that xp made. For a constant, pass diffqr.stop_gradient(x)."
            )
        array = self.array
        if isinstance(array, np.ndarray):  # the tape, or the caller, may hold it too
            array = array.view()
            array.flags.writeable = False
        return array

    # The attributes of the standard. No write changes a shape or a dtype.

    @property
    def shape(self) -> tuple[int, ...]:
        return bare(self._state).shape

    @property
    def dtype(self) -> Any:
        return bare(self._state).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Any:
        return array_api_compat.device(bare(self._state))

    @property
    def T(self) -> TapeArray:
        return self.xp.permute_dims(self, tuple(reversed(range(self.ndim))))

    mT = property(_unary("matrix_transpose"))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return self.xp

    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        if not self.traced:
            return self.recorder.lift(array_api_compat.to_device(self.array, device, stream=stream))
        if device == self.device:
            return self
        if device == "cpu":  # for CuPy, that is another library
            self.constant("to_device('cpu')")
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
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")

    def __getitem__(self, key: Any) -> TapeArray:
        indexing = self.recorder.indexing
        out = indexing.look(self, key)
        if is_basic(key):
            link(out, self, indexing, (key,), {})
        return out

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, (list, tuple)):
            value = self.xp.asarray(value, device=self.device)
        if isinstance(value, TapeArray) and value.traced:
            _require_room("indexed assignment", self.dtype, value.dtype)
        self.overwrite(self.xp.memory.write(self, value, key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[TapeArray]:
        return (self[i, ...] if self.ndim > 1 else self[i] for i in range(len(self)))

    # The methods that NumPy, CuPy, torch and JAX have beyond the standard.

    sum, mean, prod = _unary("sum"), _unary("mean"), _unary("prod")
    max, min, std, var = _unary("max"), _unary("min"), _unary("std"), _unary("var")
    astype, clip, conj = _unary("astype"), _unary("clip"), _unary("conj")
    real, imag = property(_unary("real")), property(_unary("imag"))

    def reshape(self, *shape: Any) -> TapeArray:
        whole = len(shape) == 1 and isinstance(shape[0], (tuple, list))
        return self.xp.reshape(self, tuple(shape[0]) if whole else shape)

    def copy(self) -> TapeArray:
        return type(self)(self.state)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> TapeArray:
        return self.copy()

    # The ways out. Those that would drop a gradient are for constants alone.

    def __repr__(self) -> str:
        return f"{'Traced' if self.traced else 'Constant'}({self.array!r})"

    def __format__(self, spec: str) -> str:
        return format(self.array, spec)

    def __bool__(self) -> bool:
        return bool(self.array)

    def __int__(self) -> int:
        return int(self.array)

    def __index__(self) -> int:
        return self.array.__index__()

    def __float__(self) -> float:
        return float(self.constant("float()"))

    def __complex__(self) -> complex:
        return complex(self.constant("complex()"))

    def __reduce__(self) -> Any:
        return self.constant("pickle").__reduce__()

    def __dlpack__(self, **options: Any) -> Any:
        copy = self.recorder.base.xp.asarray(self.constant("DLPack export"), copy=True)
        return copy.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.recorder.base.xp.asarray(self.array).__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.constant("Conversion to a plain array"), dtype=dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return self.recorder.call_plain(name, function, args, kwargs)

    @_OnClassOnly
    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        is_operator = method == "__call__" and name in _OPERATORS and not kwargs
        if is_operator and not isinstance(args[0], TapeArray):
            # A NumPy scalar, which goes with any library, can arrive as an array without axes.
            left = args[0][()] if type(args[0]) is np.ndarray and not args[0].ndim else args[0]
            return getattr(self.xp, _OPERATORS[name])(left, args[1])
        name = f"numpy.{name}" if method == "__call__" else f"numpy.{name}.{method}"
        if "out" in kwargs:
            name += " into a plain array"
        return self.recorder.call_plain(name, getattr(ufunc, method), args, kwargs)

    # CuPy asks foreign operands for these.

    @property
    def __cupy_get_ndarray__(self) -> Callable[[], Array]:
        # Without it, CuPy leaves NumPy's ufuncs to us, and converts by `__array__`, which explains.
        if self.traced or self.recorder.base.name != "cupy":
            raise AttributeError
        return lambda: self.array

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.name.replace("cupy_", "cupy.", 1)
        return self.recorder.call_plain(name, kernel, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            return getattr(self.constant(f"The array attribute {name!r}"), name)
        except TypeError as error:
            raise AttributeError(*error.args) from None
