"""What the short cuts for structured matrices share."""

from collections.abc import Callable, Sequence
from typing import Any

from diffqr.frontend._form import Stored, dense
from diffqr.frontend.checks._call import call
from diffqr.frontend.checks._operands import Operands
from diffqr.frontend.structured._classes import Diagonal, Triangular
from diffqr.ops import Array, Arrays, Element, Op, Shape


def is_triangular(x: Any) -> bool:
    """Whether `x` is a square `Diagonal` or `Triangular`."""
    # torch 2.9 cannot compile isinstance of a union.
    return isinstance(x, (Diagonal, Triangular)) and x.shape[-2] == x.shape[-1]


def diagonal_column(function: str, x: Any) -> Operands:
    """The diagonal of a triangular `x`, as the one operand, with shape (..., n, 1)."""
    return Operands(function, ("x",), (Diagonal(x).data[..., None],))


def locally(
    operands: Operands,
    function: Callable[..., Arrays],
    results: Sequence[tuple[Shape, Element]],
    *arguments: Any,
) -> Arrays:
    """`Operands.locally` on all the operands, with the results as the caller gets them."""
    pairs = zip(
        operands.locally(function, operands.arrays, results, *arguments), results, strict=True
    )
    return tuple([y if element == "index" else operands.result(y) for y, (_, element) in pairs])


def call_unconjugated(function: str, op: Op, values: Arrays, remedy: str = "") -> Arrays:
    """`call` for an op that commutes with conjugation, with no copy of a conjugated matrix."""
    x = values[0]
    if not isinstance(x, Stored) or not x.form.conjugated:
        return call(function, op, values, remedy=remedy)
    view: Array = dense(x.base, x.form._replace(conjugated=False))
    operands = Operands(function, tuple([s.name for s in op.inputs]), (view, *values[1:]))
    conj = operands.backend.xp.conj
    operands.arrays[1:] = [conj(y) for y in operands.arrays[1:]]
    # Without an axis, NumPy would give a scalar.
    return tuple([conj(y[..., None])[..., 0] for y in operands.apply(op, (), remedy)])
