"""A cotangent whose entries all equal a number that the host knows."""

from __future__ import annotations

from typing import Any

from diffqr.ops import Array, Library


class Uniform:
    """The seed of `grad`, for as long as it only meets sums and constant factors.

    It spares the passes over memory that would multiply a loss's first derivatives by one.
    """

    __slots__ = ("dtype", "library", "loss", "shape", "value")

    def __init__(self, library: Library, value: float, shape: Any, loss: Array) -> None:
        self.library, self.value, self.shape, self.loss = library, value, shape, loss
        self.dtype = loss.dtype

    @property
    def device(self) -> Any:
        return self.library.device(self.loss)

    def filling(self, value: float, shape: tuple[int, ...]) -> Uniform:
        """Another with the dtype and device of the loss."""
        return Uniform(self.library, value, shape, self.loss)

    def dense(self) -> Array:
        """The same as an array."""
        xp = self.library.xp
        entry = xp.full((), self.value, dtype=self.dtype, device=self.device)
        return xp.broadcast_to(entry, self.shape) if self.shape else entry

    def __neg__(self) -> Uniform:
        return self.filling(-self.value, self.shape)

    def __mul__(self, other: Any) -> Any:
        """The result may be `other` itself."""
        if type(other) in (int, float):
            return self.filling(self.value * other, self.shape)
        if getattr(other, "shape", None) != self.shape or other.dtype != self.dtype:
            return self.dense() * other
        return other if self.value == 1 else self.value * other

    def __truediv__(self, other: Any) -> Any:
        if type(other) in (int, float) and other:
            return self.filling(self.value / other, self.shape)
        return self.dense() / other
