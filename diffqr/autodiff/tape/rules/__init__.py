"""The derivative of every function of the Array API standard, as tables.

A function is in one of these, or is ``concat``, ``stack`` or ``linalg.qr``:

RULES
    One rule for each operand, None for one with no derivative. A rule is
    ``(xp, g, *reads, /, *options)``, giving the operand's cotangent from the result's, `g`, or None
    for zero. Cotangents are dL/dRe + i dL/dIm. The tape undoes broadcasting and promotion. It
    keeps only the reads that a rule names: the operands `x` and `y`, the result `out`, and `like`,
    which has the shape and dtype of the rule's own operand. The options are the function's.
COMPOSITES
    ``(xp, *arguments)``, giving the result by other functions of the namespace.
CONSTANT
    The result is piecewise constant, or is not a floating array.
REFUSED
    A traced argument is an error, as it is for any function that is in no table.

VIEWING and COMPUTING hold formulas for some functions and methods outside the standard.
"""

from diffqr.autodiff.tape.rules import _composites, _elementwise, _linalg, _memory, _reductions
from diffqr.autodiff.tape.rules._composites import ALIASING
from diffqr.autodiff.tape.rules._declarations import ALSO_IN_LINALG, CONSTANT, REFUSED
from diffqr.autodiff.tape.rules._extras import COMPUTING, VIEWING
from diffqr.autodiff.tape.rules._memory import MEMORY, READ_ONLY, VIEWS, add_at, numbered
from diffqr.autodiff.tape.rules._parts import Part, Path, Total, follow, writable
from diffqr.autodiff.tape.rules._terms import Rule, along, fit, is_complex, kind
from diffqr.autodiff.tape.rules._uniform import Uniform

RULES = _elementwise.RULES | _reductions.RULES | _memory.RULES | _linalg.RULES
COMPOSITES = _composites.COMPOSITES | _linalg.COMPOSITES
TAKE_UNIFORM = frozenset(
    rule
    for row in (*_elementwise.SCALINGS.values(), RULES["sum"], RULES["mean"])
    for rule in (row if isinstance(row, tuple) else (row,))
)
"""The rules whose cotangent may be a `Uniform`."""

__all__ = [
    "ALIASING",
    "ALSO_IN_LINALG",
    "COMPOSITES",
    "COMPUTING",
    "CONSTANT",
    "MEMORY",
    "READ_ONLY",
    "REFUSED",
    "RULES",
    "TAKE_UNIFORM",
    "VIEWING",
    "VIEWS",
    "Part",
    "Path",
    "Rule",
    "Total",
    "Uniform",
    "add_at",
    "along",
    "fit",
    "follow",
    "is_complex",
    "kind",
    "numbered",
    "writable",
]
