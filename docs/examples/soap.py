"""Train a network by Adam in the eigenbases of its gradients, as the SOAP optimiser does.

Each weight matrix has two preconditioners, the running means of G G^T and G^T G. One step of
orthogonal iteration keeps their eigenbases fresh, and qr_many takes it for all sizes together.
"""

import itertools
from typing import Any

import numpy as np
import runner
import scipy.linalg

import diffqr

WIDTHS = (12, 48, 30, 64, 21, 40, 9, 4)
SAMPLES, STEPS, RATE, MEMORY = 256, 60, 0.01, 0.9


def predict(weights: list[Any], x: Any) -> Any:
    xp = diffqr.array_namespace(x)
    for w in weights[:-1]:
        x = xp.tanh(x @ w)
    return x @ weights[-1]


def error(weights: list[Any], data: Any) -> Any:
    return diffqr.array_namespace(weights).mean((predict(weights, data["x"]) - data["y"]) ** 2)


def problem() -> tuple[Any, Any]:
    rng, shapes = np.random.default_rng(0), list(itertools.pairwise(WIDTHS))
    teacher, student = ([rng.normal(0, s[0] ** -0.5, s) for s in shapes] for _ in range(2))
    x, sides = rng.standard_normal((SAMPLES, WIDTHS[0])), [n for shape in shapes for n in shape]
    state = {
        "weights": student,
        "mean": [np.zeros(shape) for shape in shapes],
        "square": [np.zeros(shape) for shape in shapes],
        # These two hold the left and the right matrix of each layer in turn.
        "preconditioners": [1e-6 * np.eye(n) for n in sides],
        "bases": [np.eye(n) for n in sides],
    }
    return state, {"x": x, "y": predict(teacher, x)}


def blend(old: Any, new: Any) -> Any:
    return MEMORY * old + (1 - MEMORY) * new


def step(state: Any, data: Any) -> tuple[Any, Any]:
    loss, gradients = diffqr.value_and_grad(error)(state["weights"], data)
    grams = [gram for g in gradients for gram in (g @ g.mT, g.mT @ g)]
    preconditioners = list(map(blend, state["preconditioners"], grams))
    products = [p @ q for p, q in zip(preconditioners, state["bases"], strict=True)]
    bases = [q for q, _ in diffqr.qr_many(products, positive=True)]

    mean, square, weights = list(map(blend, state["mean"], gradients)), [], []
    for i, g in enumerate(gradients):
        left, right = bases[2 * i : 2 * i + 2]
        square.append(blend(state["square"][i], (left.mT @ g @ right) ** 2))
        move = (left.mT @ mean[i] @ right) / (square[i] ** 0.5 + 1e-8)
        weights.append(state["weights"][i] - RATE * left @ move @ right.mT)
    new = {"weights": weights, "mean": mean, "square": square}
    return new | {"preconditioners": preconditioners, "bases": bases}, loss


def spectra(state: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each preconditioner's sorted diagonal in its basis, and its eigenvalues."""
    pairs = zip(state["preconditioners"], state["bases"], strict=True)
    return [(np.sort(np.diagonal(q.T @ p @ q)), scipy.linalg.eigvalsh(p)) for p, q in pairs]


def verify(run: runner.Run) -> None:
    before, last = run.states[-2:]
    found, lapacks = [], []
    for p, old, new in zip(last["preconditioners"], before["bases"], last["bases"], strict=True):
        q, r = scipy.linalg.qr(p @ old)
        found.append(new.ravel())
        lapacks.append((q * np.sign(r.diagonal())).ravel())
    runner.check("bases, by LAPACK's QR", np.concatenate(found), np.concatenate(lapacks), 1e-8)
    ratios = [tracked[-1] / exact[-1] for tracked, exact in spectra(last)]
    runner.check("largest eigenvalues, by LAPACK's", ratios, 1, 1e-2)


def draw(run: runner.Run, figure: Any) -> None:
    left, right = figure.subplots(1, 2)
    left.semilogy(run.losses)
    left.set(xlabel="step", ylabel="mean squared error", title="Training")
    for tracked, exact in spectra(run.states[-1]):
        right.loglog(exact, tracked, ".", markersize=3)
    right.set(xlabel="eigenvalue", ylabel="diagonal entry in the basis")
    right.set(title="All preconditioners, at the end")


if __name__ == "__main__":
    runner.main(__doc__, problem, step, STEPS, verify, draw)
