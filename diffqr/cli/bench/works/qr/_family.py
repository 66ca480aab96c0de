"""The solvers, pivoting, updates and mixed shapes, each beside what one would call instead."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from array_api_compat import array_namespace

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
    rival: Function | None = None
    """Another function of diffqr, in place of that `qr`."""
    must_ms: float | None = None
    """The longest call on an H100, through torch."""
    through: Caller | None = None
    """`ours` as each framework runs it, if they differ."""


def sample(*arrays: Any) -> list[Any]:
    """The last matrices of each, on the host and in double precision."""
    return [to_numpy(x[-_SAMPLE:]).astype(np.float64) for x in arrays]


def _system(random: Random, batch: int, m: int, n: int) -> Sequence[Any]:
    return random(batch, m, n), random(batch, m, 1)


def checked(found: Any, expected: Any, dtype: str) -> float:
    """The error in units of eps, which must be small."""
    error = float(np.abs(found - expected).max() / np.abs(expected).max() / np.finfo(dtype).eps)
    if not error <= _LIMIT:
        raise WrongResult(f"{error:.3g} eps from the host's result (limit {_LIMIT:.0f})")
    return error


def compare_fits(x: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    x, a, b = sample(x, *arguments)
    q, r = np.linalg.qr(a if (tall := a.shape[-2] >= a.shape[-1]) else a.mT)
    return x, np.linalg.solve(r, q.mT @ b) if tall else q @ np.linalg.solve(r.mT, b)


def _compare_gradients(bars: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    a_bar, b_bar, a, b, x_bar = sample(*bars, *arguments)
    g = np.linalg.pinv(a)
    x, f = g @ b, g.mT @ x_bar
    expected = (b - a @ x) @ (g @ f).mT - f @ x.mT + g.mT @ x @ (x_bar - a.mT @ f).mT
    return np.concatenate([a_bar, b_bar], axis=-1), np.concatenate([expected, f], axis=-1)


def _compare_solutions(x: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    x, t, b = sample(x, *arguments)
    return x, scipy.linalg.solve_triangular(t, b)


def _dominant(random: Random, batch: int, m: int, n: int) -> Any:
    """Matrices whose leading columns are well conditioned."""
    x = random(batch, m, n)
    return x + 4 * m**0.5 * array_namespace(x).eye(m, n, dtype=x.dtype, device=x.device)


def _large_triangles(random: Random, batch: int, n: int, sides: int) -> Sequence[Any]:
    t = _dominant(random, batch, n, n)
    return array_namespace(t).triu(t), random(batch, n, sides)


def _factors(random: Random, batch: int, m: int, n: int) -> Sequence[Any]:
    q, r = diffqr.qr(_dominant(random, batch, m, n))
    return q, r, random(batch, m, n), random(*q.shape), random(*r.shape)


def _compare_tangents(tangents: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    dq, dr, q, r, dx = sample(*tangents, *arguments[:3])
    return dq @ r + q @ np.triu(dr), dx


def _compare_products(product: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    product, a, b = sample(product, *arguments)
    return product, a @ b


def _own_lstsq(peer: Framework) -> Function | None:
    # CuPy's takes no batch, and JAX's is an SVD of one matrix after another, which takes seconds.
    return peer.xp.linalg.lstsq if peer.name == "torch" else None


def compare_pivoted(result: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    q, r, order, x = sample(*result, *arguments)
    pivots = np.abs(np.linalg.diagonal(r))
    if (np.diff(pivots) > 2e-6 * pivots[:, :1]).any():
        raise WrongResult("the pivots do not fall")
    return q @ r, np.take_along_axis(x, order.astype(int)[:, None], axis=-1)


def mixed(random: Random, count: int, least: int, most: int) -> Sequence[Any]:
    shapes = np.random.default_rng(0).integers(least, most + 1, (count, 2))
    return [random(*shape) for shape in shapes.tolist()]


def compare_many(results: Any, xs: Sequence[Any]) -> tuple[Any, Any]:
    products = [(to_numpy(q) @ to_numpy(r)).ravel() for q, r in results]
    return np.concatenate(products), np.concatenate([to_numpy(x).ravel() for x in xs])


def _triangles(random: Random, batch: int, n: int, rows: int) -> Sequence[Any]:
    return diffqr.qr(random(batch, 4 * n, n), mode="r"), random(batch, rows, n)


def _compare_grams(new: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    new, r, u = sample(new, *arguments)
    return np.triu(new).mT @ new, r.mT @ r + u.mT @ u


def _own_substitution(peer: Framework) -> Function:
    if peer.name == "torch":
        return functools.partial(peer.xp.linalg.solve_triangular, upper=True)
    if peer.name == "jax":
        from jax.scipy.linalg import solve_triangular
    else:
        from cupyx.scipy.linalg import solve_triangular  # type: ignore[no-redef]
    return solve_triangular


def _lstsq(name: str, must: float, sizes: tuple[int, ...] = (4096, 64, 16), **options: Any) -> Work:
    def ours(a: Any, b: Any) -> Any:
        return diffqr.lstsq(a, b, **options).solution

    return Work(name, sizes, must, _system, ours, compare_fits, _own_lstsq)


def _pivoted(sizes: tuple[int, ...], must: float) -> Work:
    def draw(random: Random, *shape: int) -> Sequence[Any]:
        return [random(*shape)]

    return Work("qr_pivoted", sizes, must, draw, diffqr.qr_pivoted, compare_pivoted)


def _pushforward(*sizes: int) -> Work:
    return Work(
        "qr_pushforward",
        sizes,
        1 / 1.5,
        _factors,
        lambda q, r, dx, *_: diffqr.qr_pushforward(q, r, dx),
        _compare_tangents,
        rival=lambda q, r, _, *bars: diffqr.qr_pullback(q, r, *bars),
    )


def _substitution(sizes: tuple[int, ...], must: float, draw: Callable[..., Any]) -> Work:
    ours = functools.partial(diffqr.solve_triangular, upper=True)
    return Work("solve_triangular", sizes, must, draw, ours, _compare_solutions, _own_substitution)


def _product(batch: int, n: int, must: float = 1 / 1.3) -> Work:
    return Work(
        "matmul",
        (batch, n, n),
        must,
        lambda random, batch, m, k: [random(batch, m, k), random(batch, k, m)],
        diffqr.matmul,
        _compare_products,
        lambda peer: peer.xp.matmul if peer.name == "torch" else None,
    )


WORKS = (
    _lstsq("lstsq", 1),
    _lstsq("lstsq, full rank", 3, assume_full_rank=True),
    _pivoted((4096, 32, 32), 1 / 3),
    Work(
        "qr_many",
        (500, 4, 96),
        5,
        mixed,
        lambda *xs: diffqr.qr_many(xs),
        compare_many,
        lambda peer: lambda *xs: [peer.xp.linalg.qr(x) for x in xs],
        must_ms=3,
    ),
    Work(
        "qr_insert",
        (256, 256, 4),
        3,
        _triangles,
        lambda r, u: diffqr.qr_insert(None, r, u, 0).R,
        _compare_grams,
    ),
    _substitution((16384, 16, 16), 2, _triangles),
    *(_pushforward(batch, n, n) for batch, n in ((1, 16), (4096, 32), (64, 512))),
    Work(
        "lstsq, gradient",
        (4096, 64, 16),
        0,
        lambda random, batch, m, n: [
            _dominant(random, batch, m, n),
            random(batch, m, 1),
            random(batch, n, 1),
        ],
        diffqr.lstsq,
        _compare_gradients,
        rival=lambda a, b, _: diffqr.lstsq(a, b),
        must_ms=0.6,
        through=lambda framework: framework.with_gradient(diffqr.lstsq, (0, 1), 0),
    ),
    *(_lstsq("lstsq", 1 / 1.1, sizes) for sizes in ((1, 4096, 1024), (1, 512, 2048))),
    *(_pivoted(sizes, 1 / 4) for sizes in ((16, 1024, 256), (1, 4096, 1024), (1, 512, 2048))),
    *(_substitution((1, n, 4), 1 / 1.1, _large_triangles) for n in (1024, 4096)),
    *(_product(batch, n) for batch, n in ((1, 16), (4096, 32), (256, 128))),
    _product(65536, 4, must=1),
)


def _measure(harness: Harness, work: Work) -> Row:
    device = harness.device
    arguments = work.draw(lambda *shape: device.random(shape, "float32"), *work.sizes)
    through = work.through or (lambda _: work.ours)
    ours = through(device)
    error = checked(*work.compare(ours(*arguments), arguments), "float32")
    if work.peer is None:
        rival, given = work.rival, arguments
        if rival is None:
            # New rows join R alone, so their rival forms no Q either.
            rival = functools.partial(diffqr.qr, mode="r" if len(arguments) > 1 else "reduced")
            given = [device.xp.concatenate(arguments, axis=1)]
        call_ms, qr_ms = device.call_ms(ours, arguments), device.call_ms(rival, given)
        row: Row = {"call_ms": call_ms, "qr_ms": qr_ms, "speedup": qr_ms / call_ms}
    else:
        row = harness.race(through, work.peer, arguments, harness.peers)
    if work.must_ms:
        row["must_ms"] = float(work.must_ms)
    if "speedup" in row:
        gain = row.pop("speedup")
        met = gain >= work.must and row["call_ms"] <= (work.must_ms or np.inf)
        row |= {"gain": gain, "must": float(work.must), "verdict": verdict(met)}
    return {"error_eps": error, **row}


def cases(harness: Harness) -> Iterator[Case]:
    """Whole calls in float32. The gain is the time of the fastest rival over diffqr's."""
    for row, work in enumerate(WORKS, 1):
        label = {"row": row, "op": work.name, "problem": ", ".join(map(str, work.sizes))}
        yield Case(label, functools.partial(_measure, harness, work))
