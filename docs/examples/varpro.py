"""Fit two decays and an offset to each of many curves, by variable projection.

For given decay rates, the best amplitudes are a linear least-squares solution. That leaves a
problem in the rates alone, and Levenberg-Marquardt solves it with derivatives taken through lstsq.
"""

from typing import Any

import numpy as np
import runner
import scipy.optimize
from array_api_compat import device

import diffqr

CURVES, POINTS, STEPS = 512, 64, 15


def model(t: np.ndarray, slow: Any, fast: Any, a: Any, b: Any, offset: Any) -> np.ndarray:
    return a * np.exp(-slow * t) + b * np.exp(-fast * t) + offset


def truth() -> np.ndarray:
    """The parameters of `model`, one row for each curve."""
    return np.random.default_rng(0).uniform([0.5, 4, 1, 1, -1], [1, 8, 2, 2, 1], (CURVES, 5))


def problem() -> tuple[Any, Any]:
    t, noise = np.linspace(0, 5, POINTS), np.random.default_rng(1).normal(0, 0.02, (CURVES, POINTS))
    state = {"log_rates": np.log(np.tile([0.3, 2.0], (CURVES, 1))), "damp": np.full(CURVES, 0.1)}
    return state, {"t": t[:, None], "y": (model(t, *truth().T[..., None]) + noise)[..., None]}


def misfit(log_rates: Any, data: Any) -> Any:
    """What the best amplitudes leave of each curve, with shape (curves, points, 1)."""
    xp = diffqr.array_namespace(log_rates)
    decays = xp.exp(-data["t"] * xp.exp(log_rates[:, None, :]))
    basis = xp.concat([decays, xp.ones_like(data["y"])], axis=-1)
    return data["y"] - basis @ diffqr.lstsq(basis, data["y"]).solution


def step(state: Any, data: Any) -> tuple[Any, Any]:
    """One trial for each curve, which is kept if it fits better."""
    log_rates, damp = state["log_rates"], state["damp"]
    xp = diffqr.array_namespace(log_rates)
    # The curves are independent, so one tangent gives a column of all their Jacobians.
    columns = []
    for unit in xp.unstack(xp.eye(2, dtype=damp.dtype, device=device(damp))):
        tangent = xp.broadcast_to(unit, log_rates.shape)
        now, column = diffqr.jvp(lambda x: misfit(x, data), (log_rates,), (tangent,))
        columns.append(column)
    move = diffqr.lstsq(xp.concat(columns, axis=-1), now, damp=damp, assume_full_rank=True).solution
    trial = log_rates - move[..., 0]
    before, after = (xp.sum(e**2, axis=(1, 2)) for e in (now, misfit(trial, data)))
    better = after < before
    state = {
        "log_rates": xp.where(better[:, None], trial, log_rates),
        "damp": xp.where(better, damp / 3, damp * 3),
    }
    return state, xp.mean(xp.minimum(before, after))


def verify(run: runner.Run) -> None:
    t, y = run.data["t"][:, 0], run.data["y"][..., 0]
    rates = np.sort(np.exp(run.states[-1]["log_rates"]))
    full_fits = [
        scipy.optimize.curve_fit(model, t, curve, start, xtol=1e-13, ftol=1e-13)[0][:2]
        for curve, start in zip(y, truth(), strict=True)
    ]
    runner.check("rates, by SciPy's fit of all five parameters", rates, full_fits, 1e-5)


def draw(run: runner.Run, figure: Any) -> None:
    log_rates, t, y = run.states[-1]["log_rates"], run.data["t"], run.data["y"]
    left, right = figure.subplots(1, 2)
    left.plot(t, y[:4, :, 0].T, ".", markersize=3)
    left.plot(t, (y - misfit(log_rates, run.data))[:4, :, 0].T, "k", linewidth=0.7)
    left.set(xlabel="time", title="Four of the fits")
    right.plot(truth()[:, :2], np.sort(np.exp(log_rates)), ".", markersize=2)
    right.set(xlabel="true rate", ylabel="fitted rate", title=f"All {CURVES} curves")


if __name__ == "__main__":
    runner.main(__doc__, problem, step, STEPS, verify, draw)
