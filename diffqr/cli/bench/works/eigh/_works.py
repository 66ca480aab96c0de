"""Each function's arguments, its checks, and its rivals."""

import functools
from collections.abc import Sequence
from typing import Any

from array_api_compat import array_namespace

import diffqr
from diffqr.cli._frameworks import Framework, Function, to_numpy
from diffqr.cli.bench.works._factorisations import Random, Work
from diffqr.cli.bench.works.eigh._accuracy import errors, passes
from diffqr.cli.bench.works.qr._accuracy import FLOOR, widen
from diffqr.cli.bench.works.qr._checks import WrongResult, sample
from diffqr.frontend.checks._call import call
from diffqr.ops.eigh._rules import EIGH_PULLBACK
from diffqr.ops.qr._dead import threshold

_ON_CPU = {(100_000, 3): 10, (20_000, 8): 3, (5_000, 16): 1.5}


def _hermitian(random: Random, batch: int, n: int) -> Sequence[Any]:
    u = random(batch, n, n)
    return [u + array_namespace(u).conj(u).mT]


def _check(arguments: Sequence[Any], results: Sequence[Any]) -> float:
    found = max(errors(arguments[0], *results))
    if not found <= FLOOR and not passes(*map(to_numpy, (arguments[0], *results))):
        raise WrongResult(f"{found:.3g} eps from its matrix, or from orthogonal")
    return found


def _gradient(x: Any, y_bar: Any) -> Any:
    """By the portable rule in double, from the factors that the call itself finds."""
    v, w, y_bar = map(widen, sample([*diffqr.eigh(x)[::-1], y_bar]))
    rtol = threshold(None, x.shape[-1], float(array_namespace(x).finfo(x.dtype).eps))
    cotangents = (y_bar, None) if y_bar.ndim == v.ndim else (None, y_bar)
    with diffqr.use_core("never"):
        return call("eigh", EIGH_PULLBACK, (v, w, *cotangents), (rtol,))


def _own(name: str, framework: Framework) -> Function:
    """The quickest form, which does not symmetrise."""
    own = getattr(framework.xp.linalg, name)
    return functools.partial(own, symmetrize_input=False) if framework.name == "jax" else own


FAMILY = (
    Work(
        "eigh",
        _hermitian,
        functools.partial(_own, "eigh"),
        _check,
        output=1,
        on_cpu=True,
        cpu_musts=_ON_CPU,
        gradient=_gradient,
        free_phases=True,
    ),
    Work("eigvalsh", _hermitian, functools.partial(_own, "eigvalsh"), gradient=_gradient),
)
