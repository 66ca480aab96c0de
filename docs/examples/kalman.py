"""Fit the noise of a square-root Kalman filter whose covariance is singular at every step.

Carts roll down a known slope, jolted at random. Two sensors, which often drop out, read position
and speed. The filter keeps only a root U of each covariance U^T U, and one QR makes a whole step.
"""

from typing import Any

import numpy as np
import runner
import scipy.optimize
from array_api_compat import device

import diffqr

CARTS, TIMES, STEPS, RATE = 256, 12, 30, 0.6
NOISE = np.array([0.5, 0.8, 0.3])  # of the jolts, and of the two sensors

# The state is (slope, position, speed). It starts out known, and no noise ever reaches the slope.
START = np.array([0.1, 0.0, 0.0])
MOTION = np.array([[1.0, 0.0, 0.0], [0.5, 1.0, 1.0], [1.0, 0.0, 1.0]])
JOLT = np.array([[0.0, 0.5, 1.0]])
SENSORS = np.array([[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]])


def problem() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    x, readings = START, []
    for _ in range(TIMES):
        x = x @ MOTION.T + NOISE[0] * rng.standard_normal((CARTS, 1)) * JOLT
        readings.append(x @ SENSORS.T + NOISE[1:] * rng.standard_normal((CARTS, 2)))
    seen = (rng.random((TIMES, CARTS, 2)) < 0.8).astype(float)
    data = {"readings": seen * readings, "seen": seen}
    data |= {"start": START, "motion": MOTION, "jolt": JOLT, "sensors": SENSORS}
    return {"log_noise": np.zeros(3), "velocity": np.zeros(3)}, data


def surprise(log_noise: Any, data: Any) -> Any:
    """The negative log-likelihood for each cart and time, up to a constant."""
    xp = diffqr.array_namespace(log_noise)
    noise, motion = xp.exp(log_noise), data["motion"]
    sensor_rows = xp.eye(2, 5, dtype=noise.dtype, device=device(noise))
    jolt = xp.broadcast_to(noise[0] * data["jolt"], (CARTS, 1, 3))
    mean = xp.broadcast_to(data["start"], (CARTS, 1, 3))
    root, total = xp.zeros((CARTS, 3, 3), dtype=noise.dtype, device=device(noise)), 0.0
    for t in range(TIMES):
        seen = data["seen"][t, :, :, None]
        read = (seen * data["sensors"]).mT
        mean, spread = mean @ motion.mT, xp.concat([root @ motion.mT, jolt], axis=-2)
        # A missing reading is a zero with unit noise, which adds nothing to the loss.
        top = (seen * noise[1:, None] + (1 - seen)) * sensor_rows
        stack = xp.concat([top, xp.concat([spread @ read, spread], axis=-1)], axis=-2)
        r = diffqr.qr(stack, mode="r", positive=True)
        innovation_root, gain, root = r[:, :2, :2], r[:, :2, 2:], r[:, 2:, 2:]
        innovation = data["readings"][t, :, None, :] - mean @ read
        white = diffqr.solve_triangular(innovation_root, innovation, upper=True, left=False)
        mean = mean + white @ gain
        total = total + xp.sum(white**2) / 2 + xp.sum(xp.log(xp.linalg.diagonal(innovation_root)))
    return total / (CARTS * TIMES)


def step(state: Any, data: Any) -> tuple[Any, Any]:
    """Gradient descent with momentum."""
    loss, gradient = diffqr.value_and_grad(surprise)(state["log_noise"], data)
    velocity = 0.4 * state["velocity"] - RATE * gradient
    return {"log_noise": state["log_noise"] + velocity, "velocity": velocity}, loss


def textbook_surprise(log_noise: np.ndarray, data: Any) -> float:
    """The same by the usual filter, which keeps the covariance and needs no QR."""
    variance, total = np.exp(2 * log_noise), 0.0
    mean, covariance = START[:, None], np.zeros((3, 3))
    for reading, seen in zip(data["readings"][..., None], data["seen"][..., None], strict=True):
        mean = MOTION @ mean
        covariance = MOTION @ covariance @ MOTION.T + variance[0] * JOLT.T @ JOLT
        h = seen * SENSORS
        s = h @ covariance @ h.mT + np.where(seen, variance[1:, None], 1) * np.eye(2)
        innovation, inverse = reading - h @ mean, np.linalg.inv(s)
        gain = covariance @ h.mT @ inverse
        mean, covariance = mean + gain @ innovation, covariance - gain @ h @ covariance
        total += np.sum(innovation.mT @ inverse @ innovation) + np.sum(np.log(np.linalg.det(s)))
    return total / (2 * CARTS * TIMES)


def verify(run: runner.Run) -> None:
    data, fitted = run.data, np.exp(run.states[-1]["log_noise"])
    differences = [
        (textbook_surprise(h, data) - textbook_surprise(-h, data)) / 2e-5 for h in 1e-5 * np.eye(3)
    ]
    best = scipy.optimize.minimize(textbook_surprise, np.log(NOISE), args=(data,))
    runner.check("gradient, by differences", run.states[1]["velocity"] / -RATE, differences, 1e-7)
    runner.check("noise, by the textbook filter", fitted, np.exp(best.x), 1e-3)


def draw(run: runner.Run, figure: Any) -> None:
    axes, path = figure.subplots(), np.exp([state["log_noise"] for state in run.states])
    names = ["jolts", "position sensor", "speed sensor"]
    for values, truth, name in zip(path.T, NOISE, names, strict=True):
        (line,) = axes.plot(values, label=name)
        axes.axhline(truth, color=line.get_color(), linestyle=":")
    axes.set(xlabel="step", ylabel="standard deviation", title="Fitted noise; the truth is dotted")
    axes.legend(ncols=3, frameon=False)


if __name__ == "__main__":
    runner.main(__doc__, problem, step, STEPS, verify, draw)
