"""Each function's arguments, its checks, and its rivals."""

import functools
from collections.abc import Sequence
from typing import Any

import diffqr
from diffqr.cli._frameworks import Framework, Function, to_numpy
from diffqr.cli.bench.works._factorisations import Work
from diffqr.cli.bench.works._spectra import hard_spectra
from diffqr.cli.bench.works.eigh._works import ON_CPU, portable_pullback
from diffqr.cli.bench.works.qr._accuracy import FLOOR
from diffqr.cli.bench.works.qr._checks import WrongResult
from diffqr.cli.bench.works.svd import _extras
from diffqr.cli.bench.works.svd._accuracy import FAMILIES, errors, passes
from diffqr.ops.svd._rules import SVD_PULLBACK


def _check(arguments: Sequence[Any], results: Sequence[Any]) -> float:
    found = max(errors(arguments[0], *results))
    if not found <= FLOOR and not passes(*map(to_numpy, (arguments[0], *results))):
        raise WrongResult(f"{found:.3g} eps from its matrix, or from orthogonal")
    return found


def _gradient(x: Any, y_bar: Any) -> Any:
    u, s, vh = diffqr.svd(x, full_matrices=False)
    cotangents = (y_bar, None, None) if y_bar.ndim == u.ndim else (None, None, y_bar)
    x_bar = portable_pullback(SVD_PULLBACK, x, (u, vh, s, *cotangents))
    # The U of a single row is 1, so all that the formula leaves is rounding.
    return 0 * x_bar[0] if y_bar.shape[1:] == (1, 1) else x_bar


def _own_svd(framework: Framework) -> Function:
    return functools.partial(framework.xp.linalg.svd, full_matrices=False)


def _own_values(framework: Framework) -> Function:
    linalg = framework.xp.linalg
    return getattr(linalg, "svdvals", None) or functools.partial(linalg.svd, compute_uv=False)


FAMILY = (
    Work(
        "svd",
        _extras.gaussian,
        _own_svd,
        _check,
        on_cpu=True,
        cpu_musts=ON_CPU,
        gradient=_gradient,
        free_phases=True,
        any_shape=True,
        options={"full_matrices": False},
        extras={
            "device": _extras.rotations,
            "calls": _extras.beside_gesvda,
            "scaling": _extras.workspaces,
            "spectra": hard_spectra(lambda name, *arguments: FAMILIES[name](*arguments)),
        },
    ),
    Work("svdvals", _extras.gaussian, _own_values, gradient=_gradient, any_shape=True),
)
