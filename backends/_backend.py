"""The adapters' base class, which by itself serves any Array API library."""

from typing import Any

import numpy as np

from diffqr.backends._launch import refuse_core
from diffqr.ops import Array, Arrays, Library, Op, Options, Scope

_PRECISIONS = ("float32", "float64", "complex64", "complex128")


class Backend(Library):
    """One array library: what the frontend needs to check its arrays, and how it runs ops.

    Attributes
    ----------
    name
        As error messages give it.
    precisions
        The name of each dtype that ops compute in.
    """

    def __init__(self, name: str, xp: Any) -> None:
        self.name = name
        self.xp = xp
        self.precisions = {self.dtype(p): p for p in _PRECISIONS if hasattr(xp, p)}

    def absorbs(self, other: "Backend") -> bool:
        """Whether this adapter takes the arrays of `other` beside its own."""
        return False

    def dtype(self, name: str) -> Any:
        """The dtype object that arrays carry."""
        return getattr(self.xp, name)

    def dtype_name(self, dtype: Any) -> str:
        """Such as "float32", without the library's prefix."""
        return str(dtype).rpartition(".")[2]

    def default_float(self, x: Array) -> Any:
        """What integers and booleans on the device of `x` become."""
        info = self.xp.__array_namespace_info__()
        return info.default_dtypes(device=self.device(x))["real floating"]

    def promote_types(self, a: Any, b: Any) -> Any:
        """The library's common dtype; TypeError if it has none."""
        return self.xp.result_type(a, b)

    def broadcast(self, x: Array, shape: tuple[int, ...]) -> Array:
        """`x` with more or longer batch axes."""
        return self.xp.broadcast_to(x, shape)

    def divide(self, a: Array, b: Array) -> Array:
        """``a / b``, with no warning where `b` is zero."""
        with np.errstate(all="ignore"):
            return a / b

    def storage(self, x: Array) -> str:
        """One of "dense", "foreign" (NumPy must convert it), or a word for what is refused."""
        return "sparse" if hasattr(x, "nnz") else "dense"

    def location(self, x: Array) -> Any:
        """The device that `x` is tied to, or None if it may meet any array."""
        return x.device

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        refuse_core(op, self.name, route)
        return self.run_portable(op, inputs, options, "never")

    def run_portable(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        """Run the portable form, with the ops within it on `route`."""
        # Libraries built on NumPy would warn of the infinities and NaNs that are valid results.
        with np.errstate(all="ignore"):
            return op.portable(Scope(self, route), *inputs, *options)
