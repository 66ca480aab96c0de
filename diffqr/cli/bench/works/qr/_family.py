"""The solvers, pivoting, updates and mixed shapes, each beside what one would call instead."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import diffqr
from diffqr.cli._frameworks import Framework, Function, to_numpy
from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Caller, Harness
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import WrongResult

Random = Callable[..., Any]
"""Gaussian float32 entries on the device, given the sizes of the axes."""

_LIMIT = 64.0  # eps; every problem here is well conditioned
_SAMPLE = 8  # matrices of a batch that are checked


class Work(NamedTuple):
    """A call of diffqr, and what it must beat."""

    name: str
    sizes: tuple[int, ...]
    must: float
    """The least speedup."""
    draw: Callable[..., Sequence[Any]]
    """``(random, *sizes)``, giving the arguments."""
    ours: Function
    compare: Callable[[Any, Sequence[Any]], tuple[Any, Any]]
    """From the result and the arguments, two host arrays that should be equal."""
    peer: Caller | None = None
    """Each framework's own way. With none, the rival is `diffqr.qr` of the stacked arguments."""


def _host(*arrays: Any) -> list[Any]:
    return [to_numpy(x[-_SAMPLE:]).astype(np.float64) for x in arrays]


def _system(random: Random, batch: int, m: int, n: int) -> Sequence[Any]:
    return random(batch, m, n), random(batch, m, 1)


def _compare_solutions(x: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    x, a, b = _host(x, *arguments)
    return x, np.linalg.pinv(a) @ b


def _own_lstsq(peer: Framework) -> Function | None:
    # CuPy's takes no batch, and JAX's is an SVD of one matrix after another, which takes seconds.
    return peer.xp.linalg.lstsq if peer.name == "torch" else None


def _compare_pivoted(result: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    q, r, order, x = _host(*result, *arguments)
    if (np.diff(np.abs(np.linalg.diagonal(r))) > 1e-5).any():
        raise WrongResult("the pivots do not fall")
    return q @ r, np.take_along_axis(x, order.astype(int)[:, None], axis=-1)


def _mixed(random: Random, count: int, least: int, most: int) -> Sequence[Any]:
    shapes = np.random.default_rng(0).integers(least, most + 1, (count, 2))
    return [random(*shape) for shape in shapes.tolist()]


def _compare_many(results: Any, xs: Sequence[Any]) -> tuple[Any, Any]:
    products = [(to_numpy(q) @ to_numpy(r)).ravel() for q, r in results]
    return np.concatenate(products), np.concatenate([to_numpy(x).ravel() for x in xs])


def _triangles(random: Random, batch: int, n: int, rows: int) -> Sequence[Any]:
    return diffqr.qr(random(batch, 4 * n, n), mode="r"), random(batch, rows, n)


def _compare_grams(new: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    new, r, u = _host(new, *arguments)
    return np.triu(new).mT @ new, r.mT @ r + u.mT @ u


def _own_substitution(peer: Framework) -> Function:
    if peer.name == "torch":
        return functools.partial(peer.xp.linalg.solve_triangular, upper=True)
    if peer.name == "jax":
        from jax.scipy.linalg import solve_triangular
    else:
        from cupyx.scipy.linalg import solve_triangular  # type: ignore[no-redef]
    return solve_triangular


def _lstsq(name: str, must: float, **options: Any) -> Work:
    def ours(a: Any, b: Any) -> Any:
        return diffqr.lstsq(a, b, **options).solution

    return Work(name, (4096, 64, 16), must, _system, ours, _compare_solutions, _own_lstsq)


WORKS = (
    _lstsq("lstsq", 1),
    _lstsq("lstsq, full rank", 3, assume_full_rank=True),
    Work(
        "qr_pivoted",
        (4096, 32, 32),
        1 / 3,
        lambda random, *sizes: [random(*sizes)],
        diffqr.qr_pivoted,
        _compare_pivoted,
    ),
    Work(
        "qr_many",
        (500, 4, 96),
        5,
        _mixed,
        lambda *xs: diffqr.qr_many(xs),
        _compare_many,
        lambda peer: lambda *xs: [peer.xp.linalg.qr(x) for x in xs],
    ),
    Work(
        "qr_insert",
        (256, 256, 4),
        3,
        _triangles,
        lambda r, u: diffqr.qr_insert(None, r, u, 0).R,
        _compare_grams,
    ),
    Work(
        "solve_triangular",
        (16384, 16, 16),
        2,
        _triangles,
        functools.partial(diffqr.solve_triangular, upper=True),
        _compare_solutions,
        _own_substitution,
    ),
)


def _measure(harness: Harness, work: Work) -> Row:
    device = harness.device
    arguments = work.draw(lambda *shape: device.random(shape, "float32"), *work.sizes)
    found, expected = work.compare(work.ours(*arguments), arguments)
    error = float(np.abs(found - expected).max() / np.abs(expected).max()) * 2**23
    if not error <= _LIMIT:
        raise WrongResult(f"{error:.3g} eps from the host's result (limit {_LIMIT:.0f})")
    if work.peer is None:
        # New rows join R alone, so their rival forms no Q either.
        mode = "r" if len(arguments) > 1 else "reduced"
        stack = device.xp.concatenate(arguments, axis=1)
        call_ms = device.call_ms(work.ours, arguments)
        qr_ms = device.call_ms(functools.partial(diffqr.qr, mode=mode), [stack])
        row: Row = {"call_ms": call_ms, "qr_ms": qr_ms, "speedup": qr_ms / call_ms}
    else:
        row = harness.race(lambda _: work.ours, work.peer, arguments, harness.peers)
    if "speedup" in row:
        gain = row.pop("speedup")
        row |= {"gain": gain, "must": float(work.must), "verdict": verdict(gain >= work.must)}
    return {"error_eps": error, **row}


def cases(harness: Harness) -> Iterator[Case]:
    """Whole calls in float32. The gain is the time of the fastest rival over diffqr's."""
    for row, work in enumerate(WORKS, 1):
        label = {"row": row, "op": work.name, "problem": ", ".join(map(str, work.sizes))}
        yield Case(label, functools.partial(_measure, harness, work))
