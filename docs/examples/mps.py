"""Find the ground state of a spin chain as a complex matrix product state.

QR makes each site's tensor an isometry, so the state has norm 1 whatever the parameters are, and
plain gradient descent through the QR minimises the energy.
"""

from typing import Any

import numpy as np
import runner
from array_api_compat import device

import diffqr

SPINS, BOND, STEPS = 8, 8, 80

X, Y, Z = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])
ONE = np.eye(2)
# An Ising coupling, a field across it, and a Dzyaloshinskii-Moriya term, which is imaginary.
PAIR = -np.kron(Z, Z) - np.kron(X, ONE) - np.kron(ONE, X) + 0.5 * (np.kron(X, Y) - np.kron(Y, X))


def problem() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    bonds = [min(2**i, 2 ** (SPINS - i), BOND) for i in range(SPINS + 1)]
    # A site's rows are its left bond and its spin, and its columns are its right bond.
    shapes = [(2 * bonds[i], bonds[i + 1]) for i in range(SPINS)]
    sites = [rng.standard_normal(shape) + 1j * rng.standard_normal(shape) for shape in shapes]
    return {"sites": sites, "velocity": [np.zeros_like(x) for x in sites]}, PAIR


def energy(sites: list[Any], pair: Any) -> tuple[Any, list[Any]]:
    """The sum of `pair` over all neighbours, and the isometries."""
    xp = diffqr.array_namespace(sites)
    isometries = [q for q, _ in diffqr.qr_many(sites, positive=True)]
    tensors = [xp.reshape(q, (-1, 2, q.shape[1])) for q in isometries]
    # All that lies left of a site contracts to the identity, and all to its right to `density`.
    density, total = xp.ones((1, 1), dtype=pair.dtype, device=device(pair)), 0.0
    for left, right in zip(tensors[-2::-1], tensors[:0:-1], strict=True):
        both = xp.reshape(diffqr.einsum("asb,btc->astc", left, right), (left.shape[0], 4, -1))
        total = total + xp.sum(xp.conj(both) * (pair @ both @ density))
        density = diffqr.einsum("asb,bc,dsc->ad", right, density, xp.conj(right))
    return xp.real(total), isometries


def step(state: Any, pair: Any) -> tuple[Any, Any]:
    """Descent with momentum. diffqr's complex gradient points uphill on every backend."""
    (loss, sites), gradient = diffqr.value_and_grad(energy, has_aux=True)(state["sites"], pair)
    velocity = [0.8 * v - 0.05 * g for v, g in zip(state["velocity"], gradient, strict=True)]
    sites = [x + v for x, v in zip(sites, velocity, strict=True)]
    return {"sites": sites, "velocity": velocity}, loss


def exact_energy() -> float:
    """The lowest eigenvalue of the whole Hamiltonian."""
    terms = [
        np.kron(np.eye(2**i), np.kron(PAIR, np.eye(2 ** (SPINS - 2 - i)))) for i in range(SPINS - 1)
    ]
    return np.linalg.eigvalsh(sum(terms))[0]


def verify(run: runner.Run) -> None:
    runner.check("energy, by exact diagonalisation", run.losses[-1], exact_energy(), 1e-4)


def draw(run: runner.Run, figure: Any) -> None:
    axes = figure.subplots()
    axes.semilogy(np.array(run.losses) - exact_energy())
    axes.set(xlabel="step", ylabel="energy above the ground state")
    axes.set(title=f"{SPINS} spins, bond dimension {BOND}")


if __name__ == "__main__":
    runner.main(__doc__, problem, step, STEPS, verify, draw)
