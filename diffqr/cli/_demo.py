"""``python -m diffqr demo``: the same factorisation and gradient on every backend present."""

import numpy as np

import diffqr
from diffqr import core
from diffqr.cli._frameworks import Framework, installed, to_numpy
from diffqr.cli._table import Row, line

_SHAPE = (256, 32, 16)
_COLUMNS = {
    "backend": 7,
    "device": 6,
    "route": 8,
    "residual": 8,
    "orthogonality": 13,
    "gradient_error": 14,
    "qr_ms": 8,
    "own_qr_ms": 9,
    "with_gradient_ms": 16,
}
_TOLERANCE = 1e-4  # a thousand times the eps of float32


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _slopes(x: np.ndarray, dx: np.ndarray, q_bar: np.ndarray, r_bar: np.ndarray) -> np.ndarray:
    """Each matrix's derivative of the loss along `dx`, by central differences of LAPACK's QR."""

    def loss(x: np.ndarray) -> np.ndarray:
        q, r = np.linalg.qr(x)
        return np.sum(q * q_bar, axis=(1, 2)) + np.sum(r * r_bar, axis=(1, 2))

    step = 1e-7
    return (loss(x + step * dx) - loss(x - step * dx)) / (2 * step)


def _try(framework: Framework) -> Row:
    rng = np.random.default_rng(0)
    batch, _, n = _SHAPE
    x, q_bar, r_bar = (rng.standard_normal(s, np.float32) for s in (_SHAPE, _SHAPE, (batch, n, n)))
    dx = rng.standard_normal(_SHAPE)
    args = [framework.put(a) for a in (x, q_bar, r_bar)]
    gradient = framework.with_backward(diffqr.qr)

    runs = core.run_count()
    q, r = (to_numpy(factor).astype(np.float64) for factor in diffqr.qr(args[0]))
    x_bar = to_numpy(gradient(*args))
    return {
        "backend": framework.name,
        "device": "GPU" if framework.gpu else "CPU",
        "route": "core" if core.run_count() > runs else "portable",
        "residual": _relative(q @ r, x),
        "orthogonality": float(np.max(np.abs(q.mT @ q - np.eye(n)))),
        "gradient_error": _relative(np.sum(x_bar * dx, axis=(1, 2)), _slopes(x, dx, q_bar, r_bar)),
        "qr_ms": framework.call_ms(diffqr.qr, args[:1]),
        "own_qr_ms": framework.call_ms(framework.xp.linalg.qr, args[:1]),
        "with_gradient_ms": framework.call_ms(gradient, args),
    }


def run() -> int:
    """Print one row for each backend and device. The status is 1 if any result is wrong."""
    print(
        f"Q, R = diffqr.qr(x) for float32 x of shape {_SHAPE}, and the gradient of\n"
        "sum(Q * U) + sum(R * V), checked against finite differences. Times are whole calls;\n"
        "'own qr' is the backend's linalg.qr.\n"
    )
    print(line(_COLUMNS))
    status = 0
    for framework in (*installed(gpu=False), *installed(gpu=True)):
        row = _try(framework)
        if not all(row[e] < _TOLERANCE for e in ("residual", "orthogonality", "gradient_error")):
            row["failure"] = f"an error is above {_TOLERANCE}"
            status = 1
        print(line(_COLUMNS, row), flush=True)
    return status
