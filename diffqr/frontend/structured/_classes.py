"""Diagonal, triangular and adjoint operands. Every nest of them is one base array and a `Form`."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from typing import Any, NoReturn

from diffqr.backends import declare_container, share_containers
from diffqr.frontend._form import (
    Form,
    Stored,
    backend_of,
    diagonal_of,
    is_complex,
    triangle,
)
from diffqr.frontend.checks._call import call
from diffqr.frontend.checks._operands import Operands
from diffqr.frontend.checks._options import flag
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.structured import _algebra
from diffqr.ops import Array
from diffqr.ops.blas._matmul import MATMUL

# The libraries' functions that their arrays' operators call, and the methods that answer them.
_OPERATORS = {
    "matmul": ("__matmul__", "__rmatmul__"),
    "add": ("__add__", "__radd__"),
    "sub": ("__sub__", "__rsub__"),
    "subtract": ("__sub__", "__rsub__"),
    "mul": ("__mul__", "__rmul__"),
    "multiply": ("__mul__", "__rmul__"),
    "__rsub__": ("__rsub__", "__sub__"),
}


class Structured(Stored):
    """A stack of matrices in normal form. By itself, a general one with flags."""

    def _flip(self, transpose: bool, conjugate: bool) -> Structured:
        form = self.form
        transposed = form.transposed != transpose and form.structure != "diagonal"
        conjugated = form.conjugated != conjugate and is_complex(self.base)
        return rebuild(self.base, Form(form.structure, form.unit_diagonal, transposed, conjugated))

    @property
    def H(self) -> Structured:
        """The conjugate transpose of each matrix."""
        return self._flip(True, True)

    @property
    def T(self) -> Structured:
        """The transpose of each matrix. Batch axes stay where they are."""
        return self._flip(True, False)

    mH = H
    mT = T

    def conj(self) -> Structured:
        """The complex conjugate."""
        return self._flip(False, True)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __add__(self, other: Any) -> Any:
        return _wrap(*_algebra.combine(operator.add, self, other))

    def __radd__(self, other: Any) -> Any:
        return _wrap(*_algebra.combine(operator.add, other, self))

    def __sub__(self, other: Any) -> Any:
        return _wrap(*_algebra.combine(operator.sub, self, other))

    def __rsub__(self, other: Any) -> Any:
        return _wrap(*_algebra.combine(operator.sub, other, self))

    def __neg__(self) -> Any:
        return _wrap(*_algebra.map_entries(self, operator.neg))

    def __mul__(self, scalar: Any) -> Any:
        return _wrap(*_algebra.scale(operator.mul, self, scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> Any:
        return _wrap(*_algebra.scale(operator.truediv, self, scalar))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _answer(name, inputs, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = f"{function.__name__}"
        if name == "matmul":
            # Dynamo reports ``self @ y`` as matmul(y, self), so the order cannot be trusted. The
            # operator of an eager tensor catches this error, and Python then calls __rmatmul__.
            raise TypeError(
                "torch cannot take a structured operand in torch.matmul, or in @ within one "
                "compiled graph. Call diffqr.matmul, or to_dense()."
            )
        if name in ("__rdiv__", "__rtruediv__") and isinstance(args[1], Structured):
            return args[1].__truediv__(args[0])
        return _answer(name, args, kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        _refuse("Conversion to an array")

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("Indexing")

    def __len__(self) -> NoReturn:
        _refuse("Conversion to a sequence or a truth value")

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.base, tuple(self.form))

    def __repr__(self) -> str:
        form, text = self.form, repr(self.base)
        if form.structure == "diagonal":
            text = f"Diagonal({text})"
        elif form.structure != "general":
            unit = ", unit_diagonal=True" if form.unit_diagonal else ""
            text = f"Triangular({text}, upper={form.structure == 'upper'}{unit})"
        else:
            text = f"Transpose({text})"
            form = Form(transposed=not form.transposed, conjugated=form.conjugated)
        return text + ("", ".T", ".conj()", ".H")[form.transposed + 2 * form.conjugated]


class Diagonal(Structured):
    """Diagonal matrices, stored as their diagonals.

    Parameters
    ----------
    v : array, shape (..., n)
        A square structured operand gives its own diagonal.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> np.ones((1, 2)) @ diffqr.Diagonal(np.array([1 + 2j, 3 - 1j])).H
    array([[1.-2.j, 3.+1.j]])
    """

    def __new__(cls, v: Array) -> Diagonal:
        if isinstance(v, Structured):
            return _diagonal_part("Diagonal", v, v.form.unit_diagonal)
        v = _checked("Diagonal", "v", v).arrays[0]
        if v.ndim == 0:
            raise ValueError("Diagonal: v must have shape (..., n), got (). Pass v[None].")
        return rebuild(v, Form("diagonal"))


class Triangular(Structured):
    """One triangle of each matrix. The rest is taken for zero, whatever it holds.

    Parameters
    ----------
    t : array or structured operand, shape (..., m, n)
        If only its diagonal lies in the triangle, the result is a `Diagonal`.
    upper : bool
        Which triangle.
    unit_diagonal : bool
        Take the diagonal for ones.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.Triangular(np.array([[1.0, 2.0], [3.0, 4.0]]), upper=True).T.to_dense()
    array([[1., 0.],
           [2., 4.]])
    """

    def __new__(cls, t: Array, *, upper: bool, unit_diagonal: bool = False) -> Triangular:
        side = "upper" if flag("Triangular", "upper", upper) else "lower"
        unit = flag("Triangular", "unit_diagonal", unit_diagonal)
        t = _structured("Triangular", "t", t)
        form = t.form
        unit = unit or form.unit_diagonal
        if form.structure == "general" or triangle(form) == side:
            stored = "upper" if upper != form.transposed else "lower"
            return rebuild(t.base, Form(stored, unit, form.transposed, form.conjugated))
        if t.shape[-2] == t.shape[-1]:
            return _diagonal_part("Triangular", t, unit)
        return rebuild(t.to_dense(), Form(side, unit))

    @property
    def upper(self) -> bool:
        """Whether the matrices, and so `data`, have their entries in the upper triangle."""
        return triangle(self.form) == "upper"

    @property
    def unit_diagonal(self) -> bool:
        """Whether the diagonal is taken for ones."""
        return self.form.unit_diagonal


def Adjoint(x: Array, /) -> Structured:
    """The conjugate transpose of each matrix of `x`, of shape (..., m, n), without a copy.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> x = np.array([[3j], [4]])
    >>> diffqr.Adjoint(x) @ x
    array([[25.+0.j]])
    """
    return _structured("Adjoint", "x", x).H


def Transpose(x: Array, /) -> Structured:
    """The transpose of each matrix of `x`, of shape (..., m, n), without a copy.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.Transpose(np.zeros((5, 3, 2))).shape
    (5, 2, 3)
    """
    return _structured("Transpose", "x", x).T


def matmul(a: Operand[A], b: Operand[A], /) -> A:
    """Multiply matrices in full working precision, whatever TF32 or autocast say.

    Parameters
    ----------
    a, b : arrays or structured operands, shapes (..., m, k) and (..., k, n)
        Either may be a vector of shape (k,), whose axis the result then lacks.

    Returns
    -------
    c : array, shape (..., m, n)
        A `Diagonal` for two diagonals, and a `Triangular` for two like triangles.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> d = diffqr.Diagonal(np.array([2.0, 3.0]))
    >>> diffqr.matmul(d, d)
    Diagonal(array([4., 9.]))
    """
    if isinstance(a, Stored) or isinstance(b, Stored):
        return _wrap(*_algebra.product(a, b))
    return call("matmul", MATMUL, (a, b), (False, False))[0]


def flatten(x: Structured) -> tuple[Array, Form]:
    """The one array that `x` holds, and its static, hashable form."""
    return x.base, x.form


def rebuild(base: Any, form: Form) -> Any:
    """The inverse of `flatten`. It checks nothing, since transforms put any object in `base`."""
    x: Structured = object.__new__(_CLASSES[tuple(form)])
    x.base = base
    return x


def _wrap(array: Array, form: Form | None) -> Any:
    return array if form is None else rebuild(array, form)


def _restore(base: Array, form: tuple[Any, ...]) -> Structured:
    """What pickles call, as ``diffqr._restore``."""
    share_containers(base)
    return rebuild(base, Form(*form))


def _checked(function: str, name: str, x: Any) -> Operands:
    operands = Operands(function, (name,), (x,), promote=False)
    operands.result_dtype()
    share_containers(operands.arrays[0])
    return operands


def _structured(function: str, name: str, x: Any) -> Structured:
    if isinstance(x, Structured):
        return x
    operands = _checked(function, name, x)
    operands.require_matrix(0)
    return rebuild(operands.arrays[0], Form())


def _diagonal_part(function: str, x: Structured, unit: bool) -> Any:
    if x.shape[-2] != x.shape[-1]:
        raise ValueError(f"{function}: a structured operand must be square, got {x.shape}.")
    xp, v = backend_of(x.base).xp, x.base
    if x.form.structure != "diagonal":
        v = diagonal_of(function, v)
    return rebuild(xp.ones_like(v) if unit else v, Form("diagonal", conjugated=x.form.conjugated))


def _answer(name: str, arguments: Any, options: Any) -> Any:
    """Serve a library's function if it is one of the operators."""
    if name not in _OPERATORS or len(arguments) != 2 or options:
        _refuse(f"This call of {name}")
    (a, b), (direct, reflected) = arguments, _OPERATORS[name]
    return getattr(a, direct)(b) if isinstance(a, Structured) else getattr(b, reflected)(a)


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"{what} needs a plain array, got a structured operand. Call to_dense().")


def _declare_class(form: Form) -> type:
    """The subclass for one form.

    torch's public pytrees are dataclasses without static fields, so the form lies in the class.
    """
    parent = {"general": Structured, "diagonal": Diagonal}.get(form.structure, Triangular)
    members = {"form": form, "__new__": lambda cls, base: rebuild(base, cls.form)}
    kind = dataclasses.make_dataclass(
        parent.__name__,
        ["base"],
        bases=(parent,),
        namespace=members,
        init=False,
        repr=False,
        eq=False,
    )
    kind.__module__, kind.__qualname__ = __name__, f"{parent.__name__}{list(form)}"
    declare_container(kind)
    return kind


_CLASSES = {
    (structure, *flags): _declare_class(Form(structure, *flags))
    for structure in ("general", "diagonal", "upper", "lower")
    for flags in itertools.product((False, True), repeat=3)
}
