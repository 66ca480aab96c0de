"""Each function's arguments, its check, and its rivals."""

import functools
from collections.abc import Sequence
from typing import Any

from array_api_compat import array_namespace, device

import diffqr
from diffqr.cli._frameworks import Framework, Function, to_numpy
from diffqr.cli.bench.works._factorisations import Random, Work
from diffqr.cli.bench.works.cholesky._accuracy import error, limit
from diffqr.cli.bench.works.qr._accuracy import FLOOR
from diffqr.cli.bench.works.qr._checks import WrongResult


def _definite(random: Random, batch: int, n: int) -> Sequence[Any]:
    u = random(batch, n, n)
    xp = array_namespace(u)
    gram = u @ xp.conj(u).mT / (2 * n)
    return [gram + xp.conj(gram).mT + xp.eye(n, dtype=u.dtype, device=device(u))]


def _check(arguments: Sequence[Any], results: Sequence[Any]) -> float:
    found = error(arguments[0], results[0])
    if not found <= FLOOR and not found <= (allowed := limit(to_numpy(arguments[0]))):
        raise WrongResult(f"{found:.3g} eps from its matrix (limit {allowed:.3g})")
    return found


def _own_cholesky(framework: Framework) -> Function:
    """The quickest form: it neither waits for a status nor symmetrises."""
    if framework.name == "torch":
        return framework.xp.linalg.cholesky_ex
    if framework.name == "jax":
        return functools.partial(framework.xp.linalg.cholesky, symmetrize_input=False)
    return framework.xp.linalg.cholesky


def _system(random: Random, batch: int, n: int) -> Sequence[Any]:
    return diffqr.cholesky(*_definite(random, batch, n)), random(batch, n, 1)


def _own_solve(framework: Framework) -> Function | None:
    if framework.name == "torch":
        return lambda c, b: framework.xp.cholesky_solve(b, c)
    if framework.name == "jax":
        from jax.scipy.linalg import cho_solve

        return lambda c, b: cho_solve((c, True), b)
    return None


FAMILY = (
    Work("cholesky", _definite, _own_cholesky, _check, on_cpu=True),
    Work("cholesky_solve", _system, _own_solve),
)
