"""What the formulas ask of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from diffqr.ops._op import Array, Arrays, Op, Options
from diffqr.ops.qr._routines import householder_qr, pivot_order, substitute


class Library(ABC):
    """An Array API namespace, a way to run ops, and the library's own dense routines.

    The routines serve the portable forms alone. They get operands with no empty axis and equal
    batch shapes, keep the working precision, and never raise because of a value. The defaults
    need only the standard and its linear algebra extension.
    """

    xp: Any

    @abstractmethod
    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        """Run `op` on the given route, as an operation that the library can transform."""

    def device(self, x: Array) -> Any:
        """The `device` argument that creates an array beside `x`."""
        return x.device

    def index_dtype(self, x: Array) -> Any:
        """The dtype of indices on the device of `x`."""
        info = self.xp.__array_namespace_info__()
        return info.default_dtypes(device=self.device(x))["indexing"]

    def cast(self, x: Array, dtype: Any) -> Array:
        """`x` in another dtype."""
        return self.xp.astype(x, dtype)

    def repeat(self, count: int, step: Callable[[Any, Arrays], Arrays], state: Arrays) -> Arrays:
        """Replace `state` by ``step(j, state)`` for j below `count`. Its shapes do not change."""
        for j in range(count):
            state = step(j, state)
        return state

    def shortcut(
        self, safe: Array, quick: Callable[[], Arrays], general: Callable[[], Arrays]
    ) -> Arrays:
        """``general()``, or ``quick()`` if `safe` is true and the library can branch on it."""
        return general()

    def stop_gradient(self, x: Array) -> Array:
        """The value of `x`, as a constant."""
        return x

    def matmul(self, a: Array, b: Array) -> Array:
        """``a @ b``."""
        return a @ b

    def uses_lapack(self, x: Array) -> bool:
        """Whether `qr` of `x` is LAPACK's, with results that can be read at once and at no cost."""
        return False

    def qr(self, x: Array, mode: str) -> Arrays:
        """``(q, r)``, or ``(r,)`` in mode "r"."""
        if mode == "r":
            return (self.xp.linalg.qr(x)[1],)
        return tuple(self.xp.linalg.qr(x, mode=mode))

    def geqrf(self, x: Array) -> Arrays:
        """``(h, tau)``, as LAPACK defines them."""
        return householder_qr(self.xp, x)

    def pivot_order(self, x: Array) -> Array:
        """The indices of the columns, in the order that LAPACK's geqp3 takes them."""
        return pivot_order(self, x)

    def solve_triangular(self, t: Array, b: Array, upper: bool, unit_diagonal: bool) -> Array:
        """The x of ``t @ x = b``, reading only the triangle of `t`."""
        return substitute(self.xp, t, b, upper, unit_diagonal)

    def solve_from_right(self, t: Array, b: Array, upper: bool, unit_diagonal: bool) -> Array:
        """The x of ``x @ t = b``, likewise."""
        transpose = self.xp.matrix_transpose
        x = self.solve_triangular(transpose(t), transpose(b), not upper, unit_diagonal)
        return transpose(x)
