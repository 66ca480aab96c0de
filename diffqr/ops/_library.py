"""What the formulas ask of an array library."""

from abc import ABC, abstractmethod
from typing import Any

from diffqr.ops._fallbacks import householder_qr, substitute
from diffqr.ops._op import Array, Arrays, Op, Options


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

    def stop_gradient(self, x: Array) -> Array:
        """The value of `x`, as a constant."""
        return x

    def matmul(self, a: Array, b: Array) -> Array:
        """``a @ b``."""
        return a @ b

    def qr(self, x: Array, mode: str) -> Arrays:
        """``(q, r)``, or ``(r,)`` in mode "r"."""
        if mode == "r":
            return (self.xp.linalg.qr(x)[1],)
        return tuple(self.xp.linalg.qr(x, mode=mode))

    def geqrf(self, x: Array) -> Arrays:
        """``(h, tau)``, as LAPACK defines them."""
        return householder_qr(self.xp, x)

    def solve_triangular(self, t: Array, b: Array, upper: bool, unit_diagonal: bool) -> Array:
        """The x of ``t @ x = b``, reading only the triangle of `t`."""
        return substitute(self.xp, t, b, upper, unit_diagonal)
