"""An op that diffqr knows nothing of, added as docs/architecture.md says. It quotes this file."""

from collections import namedtuple
from pathlib import Path

from diffqr.core import Recipe
from diffqr.core.runtime._kernel import Kernel, instance
from diffqr.core.runtime._program import ceil_div
from diffqr.frontend.checks._call import call
from diffqr.ops import Op, Rules, Spec, zeros

HEADER = str(Path(__file__).with_name("peak.cuh"))
PeakResult = namedtuple("PeakResult", ["norm", "column", "unit"])


def portable(scope, x):
    xp = scope.xp
    norms = xp.sqrt(xp.sum(xp.real(x * xp.conj(x)), axis=-2))
    norm = xp.max(norms, axis=-1)
    return norm, xp.argmax(norms, axis=-1), x / norm[..., None, None]


def longest(scope, unit, column):
    """`unit`, with zeros in place of all other columns."""
    numbers = scope.xp.arange(unit.shape[-1], device=scope.library.device(unit))
    numbers = numbers[(None,) * (unit.ndim - 1) + (...,)]
    return scope.xp.where(numbers == column[..., None, None], unit, zeros(scope, (), unit))


def inner(xp, a, b):
    return xp.sum(xp.real(xp.conj(a) * b), axis=(-2, -1))


def pushforward(scope, saved, tangents):
    (norm, column, unit), (dx,) = saved, tangents
    dnorm = inner(scope.xp, longest(scope, unit, column), dx)
    return dnorm, None, (dx - unit * dnorm[..., None, None]) / norm[..., None, None]


def pullback(scope, saved, cotangents, wanted):
    xp, (norm, column, unit), (norm_bar, _, unit_bar) = scope.xp, saved, cotangents
    direct = xp.zeros_like(unit) if unit_bar is None else unit_bar / norm[..., None, None]
    weight = (0 if norm_bar is None else norm_bar) - inner(xp, unit, direct)
    return (direct + longest(scope, unit, column) * weight[..., None, None],)


def kernels(limits, dtype):
    return [Kernel(HEADER, instance("Peak", dtype), threads=64)]


def write(program, x, norm, column, unit):
    (kernel,) = kernels(program.limits, program.dtype)
    blocks = ceil_div(program.batch, kernel.threads)
    program.launch(kernel, blocks, x, norm, column, unit, program.batch, x.rows, x.columns)


PEAK = Op(
    name="peak",
    inputs=(Spec("x", "mn"),),
    outputs=(Spec("norm", "", "real"), Spec("column", "", "index"), Spec("unit", "mn")),
    requires=("n > 0", lambda m, n: n > 0),
    portable=portable,
    rules=Rules(("norm", "column", "unit"), pushforward, pullback),
    recipes={"cuda": Recipe(write, (kernels,))},
)


def peak(x, /):
    """The norm and the number of each longest column, and `x` divided by that norm."""
    return PeakResult(*call("peak", PEAK, (x,)))
