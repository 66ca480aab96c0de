"""Operands of which one triangle is read."""

from typing import Any

from diffqr.frontend._form import Stored, on_whole_matrices, triangle, with_unit_diagonal
from diffqr.frontend.checks._options import flag
from diffqr.ops import Array


def side(function: str, name: str, x: Any, upper: bool | None) -> bool:
    """Whether the upper triangle of `x` is the one to read."""
    own = triangle(x.form) if isinstance(x, Stored) else None
    upper = own == "upper" if upper is None else flag(function, "upper", upper)
    if own is not None and upper != (own == "upper"):
        raise ValueError(
            f"{function}: {name} is a Triangular with upper={not upper}, which upper={upper} "
            "contradicts. Leave it out."
        )
    return upper


def unmasked(x: Stored) -> Array:
    """The base of `x`, with any unit diagonal. A mask would drop half of a Hermitian gradient."""
    if not x.form.unit_diagonal:
        return x.base
    return on_whole_matrices("to_dense", with_unit_diagonal, x.base, tuple(x.base.shape[-2:]))
