"""``python -m diffqr demo``: a function of each family, with its gradient, on every backend."""

from typing import Any

import numpy as np

from diffqr import core, linalg
from diffqr.cli._frameworks import Framework, installed, settle, to_numpy
from diffqr.cli._table import Row, line

_SHAPE = (256, 16, 16)
# Each function, and the place of the matrix to check among its results. `inv` stands on LU.
_FUNCTIONS = {"qr": 0, "cholesky": 0, "inv": 0, "eigh": 1, "svd": 0}
_COLUMNS = {
    "backend": 7,
    "device": 6,
    "function": 8,
    "route": 8,
    "error": 8,
    "gradient_error": 14,
    "ms": 7,
    "own_ms": 7,
    "with_gradient_ms": 16,
}
_TOLERANCE = 1e-4  # a thousand times the eps of float32


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _problem() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Symmetric matrices with the eigenvalues 1, 2, ..., a direction, and the weights of a loss."""
    basis, dx, weights = np.random.default_rng(0).standard_normal((3, *_SHAPE))
    q = np.linalg.qr(basis).Q
    x = q * np.arange(1, _SHAPE[-1] + 1) @ q.mT
    return ((x + x.mT) / 2).astype(np.float32), dx + dx.mT, weights.astype(np.float32)


def _try(framework: Framework, name: str) -> Row:
    """Entries are compared by their squares, which do not depend on the signs of vectors."""
    function, place = getattr(linalg, name), _FUNCTIONS[name]

    def matrix(results: Any) -> np.ndarray:
        return to_numpy(results[place] if isinstance(results, tuple) else results)

    def lapacks(x: np.ndarray) -> np.ndarray:
        return matrix(getattr(np.linalg, name)(x.astype(np.float64))) ** 2

    x, dx, weights = _problem()
    placed, runs = framework.put(x), core.run_count()
    y = matrix(function(placed))
    route = "core" if core.run_count() > runs else "portable"

    args, step = [placed, framework.put(2 * y * weights)], 1e-6
    gradient = framework.with_gradient(function, [0], place)
    (x_bar,) = framework.prepare(gradient, args)(*args)
    slopes = np.sum(to_numpy(x_bar) * dx, axis=(1, 2))
    changes = np.sum(weights * (lapacks(x + step * dx) - lapacks(x - step * dx)), axis=(1, 2))
    error = _relative(y**2, lapacks(x))
    settle()
    return {
        "backend": framework.name,
        "device": "GPU" if framework.gpu else "CPU",
        "function": name,
        "route": route,
        "error": error,
        "gradient_error": _relative(slopes, changes / (2 * step)),
        "ms": framework.call_ms(function, [placed]),
        "with_gradient_ms": framework.call_ms(gradient, args),
        "own_ms": framework.call_ms(getattr(framework.xp.linalg, name), [placed]),
    }


def run() -> int:
    """Print a row for each backend, device and function. The status is 1 if any is wrong."""
    print(
        f"A function of each family, on float32 matrices of shape {_SHAPE}. Results are checked\n"
        "against LAPACK's in double precision, and gradients against its finite differences.\n"
        "Times are whole calls; 'own' is the backend's function of that name. The route 'core'\n"
        "is diffqr's kernels, which a GPU compiles on first use.\n"
    )
    print(line(_COLUMNS))
    status = 0
    for framework in (*installed(gpu=False), *installed(gpu=True)):
        for name in _FUNCTIONS:
            row = _try(framework, name)
            if not (row["error"] < _TOLERANCE and row["gradient_error"] < _TOLERANCE):
                row["failure"] = f"an error is above {_TOLERANCE}"
                status = 1
            print(line(_COLUMNS, row), flush=True)
    return status
