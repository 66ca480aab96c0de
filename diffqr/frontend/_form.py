"""The normal form of a structured operand, and the matrix that it stands for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from diffqr.backends import find_backend
from diffqr.ops import Array, Arrays, Scope, Shape


class Form(NamedTuple):
    """How to read a base array as matrices: take the structure, then apply the flags.

    The `structure` is "general", "diagonal" (the base holds vectors), or the triangle of the base
    that is read, "upper" or "lower". A diagonal is never `transposed`, and a real base is never
    `conjugated`.
    """

    structure: str = "general"
    unit_diagonal: bool = False
    transposed: bool = False
    conjugated: bool = False

    def tangent(self) -> "Form":
        """The form in which a derivative of the base stands for that of the matrix."""
        return Form(self.structure, False, self.transposed, self.conjugated)


class Stored:
    """A `base` array and its `form`. Neither is changed after construction."""

    base: Array
    form: Form

    @property
    def shape(self) -> Shape:
        """The shape ``(..., m, n)`` of the matrices."""
        return matrix_shape(self.base, self.form)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """That of the base array."""
        return self.base.dtype

    @property
    def device(self) -> Any:
        """That of the base array."""
        return self.base.device

    @property
    def data(self) -> Array:
        """The base array, transposed and conjugated as the form says, but not masked."""
        return apply_flags(self.base, self.form)

    def to_dense(self) -> Array:
        """The matrices as a plain array, which may be a view of the base."""
        return dense(self.base, self.form)


def backend_of(base: Array) -> Any:
    """The adapter of a base array."""
    backend = find_backend(base)
    if backend is None:
        raise TypeError(f"A structured operand must hold an array, got {type(base).__name__}.")
    return backend


def is_complex(base: Array) -> bool:
    """Whether conjugation changes anything."""
    return backend_of(base).dtype_name(base.dtype).startswith("complex")


def matrix_shape(base: Array, form: Form) -> Shape:
    """The shape of ``dense(base, form)``."""
    shape = tuple(base.shape)
    if form.structure == "diagonal":
        return (*shape, shape[-1])
    return (*shape[:-2], shape[-1], shape[-2]) if form.transposed else shape


def triangle(form: Form) -> str | None:
    """Which triangle is filled after the transposition: "upper", "lower" or None."""
    if form.structure not in ("upper", "lower"):
        return None
    return "upper" if (form.structure == "upper") != form.transposed else "lower"


def transpose(x: Any) -> Any:
    """``x.mT``, which Dask's arrays lack."""
    try:
        return x.mT
    except AttributeError:
        return backend_of(x).xp.matrix_transpose(x)


def apply_flags(base: Array, form: Form) -> Array:
    """`base`, conjugated and transposed as `form` says."""
    if form.conjugated:
        base = backend_of(base).xp.conj(base)
    return transpose(base) if form.transposed else base


def apply_structure(base: Array, form: Form) -> Array:
    """The matrices before the flags. Entries are selected, so that no NaN spreads."""
    if form.structure == "general":
        return base
    shape = matrix_shape(base, Form(form.structure))[-2:]
    x = base[..., None, :] if form.structure == "diagonal" else base
    return on_whole_matrices("to_dense", _select, x, shape, form)


def _select(scope: Scope, x: Array, form: Form) -> Arrays:
    xp, device, n = scope.xp, scope.library.device(x), x.shape[-1]
    if form.structure == "diagonal":
        on_diagonal = xp.eye(n, n, dtype=xp.bool, device=device)
        return (xp.where(on_diagonal, x, xp.zeros((), dtype=x.dtype, device=device)),)
    matrices = xp.triu(x) if form.structure == "upper" else xp.tril(x)
    return with_unit_diagonal(scope, matrices) if form.unit_diagonal else (matrices,)


def with_unit_diagonal(scope: Scope, x: Array) -> Arrays:
    """`x`, with ones in the place of its diagonals."""
    xp, device = scope.xp, scope.library.device(x)
    on_diagonal = xp.eye(x.shape[-2], x.shape[-1], dtype=xp.bool, device=device)
    return (xp.where(on_diagonal, xp.ones((), dtype=x.dtype, device=device), x),)


def on_whole_matrices(
    name: str, function: Callable[..., Arrays], x: Array, shape: Shape, *arguments: Any
) -> Array:
    """The one result of `Backend.locally`, for a function that runs no op."""
    backend = backend_of(x).for_call(name, ("the base array",), [x])
    return backend.locally(function, (x,), [(shape, "working")], arguments, "never")[0]


def _diagonal(scope: Scope, x: Array) -> Arrays:
    return (scope.xp.linalg.diagonal(x),)


def diagonal_of(name: str, x: Array) -> Array:
    """The diagonals of square matrices, taken where they lie."""
    return on_whole_matrices(name, _diagonal, x, (x.shape[-1],))


def dense(base: Array, form: Form) -> Array:
    """The matrices that `base` and `form` stand for."""
    return apply_flags(apply_structure(base, form), form)


def as_adjoint(base: Array, form: Form) -> tuple[Array, bool]:
    """A view of `base` and whether to take its adjoint, which together apply the flags."""
    return (transpose(base) if form.transposed != form.conjugated else base), form.conjugated
