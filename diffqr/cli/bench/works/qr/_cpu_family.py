"""QR's relatives on the CPU: batches of small matrices, beside the frameworks' own functions."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

import diffqr
from diffqr.cli._frameworks import Framework, Function
from diffqr.cli._table import Row
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr import _family
from diffqr.cli.bench.works.qr._cpu import Setting, in_rounds

SHAPE = 20_000, 12, 4
MANY = 500, 4, 96  # matrices, and their least and most rows and columns
_FIRST_ROW = 10  # after those of qr


class Work(NamedTuple):
    """A call of diffqr, what checks it, and its rivals."""

    name: str
    draw: Callable[[Any, Any], Sequence[Any]]
    """The arguments, from a stack of matrices and one of right-hand sides."""
    compare: Callable[[Any, Sequence[Any]], tuple[Any, Any]]
    rivals: Mapping[str, Callable[[Any], Function]]
    """By framework, given its namespace."""
    must: float = 1.0


def _jax(module: str) -> Any:
    import jax.scipy.linalg

    return {"jax": jax, "lax": jax.lax.linalg, "scipy": jax.scipy.linalg}[module]


def _compare_product(factors: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    left, right, x = _family.sample(*factors, *arguments)
    return left @ right, x


def _compare_reflected(found: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    found, h, tau, *c = _family.sample(found, *arguments)
    m, n = h.shape[-2:]
    expected, v = c[0] if c else np.eye(m, n), np.tril(h, -1) + np.eye(m, n)
    for j in reversed(range(n)):
        column = v[..., j : j + 1]
        expected = expected - tau[:, j, None, None] * column * (column.mT @ expected)
    return found, expected


_SCIPY: dict[str, Any] = {"mode": "economic", "check_finite": False}
WORKS = (
    Work(
        "lstsq",
        lambda a, b: (a, b),
        lambda result, arguments: _family.compare_fits(result[0], arguments),
        {
            "torch": lambda xp: functools.partial(xp.linalg.lstsq, driver="gels"),  # its fastest
            "jax": lambda xp: _jax("jax").vmap(xp.linalg.lstsq),
        },
        must=5,
    ),
    Work(
        "qr_pivoted",
        lambda a, b: (a,),
        _family.compare_pivoted,
        {"jax": lambda xp: functools.partial(_jax("scipy").qr, pivoting=True, **_SCIPY)},
    ),
    Work(
        "rq",
        lambda a, b: (a.mT.copy(),),
        _compare_product,
        {"numpy": lambda xp: functools.partial(scipy.linalg.rq, **_SCIPY)},
    ),
    Work(
        "ql",
        lambda a, b: (a,),
        _compare_product,
        {"torch": lambda xp: lambda x: [y.flip(1, 2) for y in xp.linalg.qr(x.flip(1, 2))]},
    ),
    Work(
        "apply_q",
        lambda a, b: (*diffqr.geqrf(a), b),
        _compare_reflected,
        {"torch": lambda xp: xp.ormqr},
    ),
    Work(
        "householder_product",
        lambda a, b: diffqr.geqrf(a),
        _compare_reflected,
        {
            "torch": lambda xp: xp.linalg.householder_product,
            "jax": lambda xp: _jax("lax").householder_product,
        },
    ),
)


def _judged(ours: Mapping[str, float], theirs: Mapping[str, float], must: float) -> Row:
    """The slowest backend of diffqr against the fastest rival."""
    row: Row = {f"diffqr_{name}_ms": time for name, time in ours.items()}
    row |= {f"{name}_ms": time for name, time in theirs.items()}
    if theirs:
        ratio = min(theirs.values()) / max(ours.values())
        row |= {"ratio": ratio, "must": float(must), "verdict": verdict(ratio >= must)}
    return row


def _measure(frameworks: Sequence[Framework], work: Work, dtype: str) -> Row:
    rng, function = np.random.default_rng(0), getattr(diffqr, work.name)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in (SHAPE, (*SHAPE[:2], 1)))
    arguments = work.draw(a, b)
    error = _family.checked(*work.compare(function(*arguments), arguments), dtype)
    contests = []
    for f in frameworks:
        rival = [work.rivals[f.name](f.xp)] if f.name in work.rivals else []
        contests.append((f, [function, *rival], [f.put(x) for x in arguments]))
    times = dict(zip([f.name for f in frameworks], in_rounds(contests), strict=True))
    ours = {name: ms[0] for name, ms in times.items()}
    theirs = {name.replace("numpy", "scipy"): ms[1] for name, ms in times.items() if len(ms) > 1}
    return {"error_eps": error, **_judged(ours, theirs, work.must)}


def _measure_many(torch: Framework) -> Row:
    rng = np.random.default_rng(0)
    xs = _family.mixed(lambda *shape: torch.put(rng.standard_normal(shape, np.float32)), *MANY)
    error = _family.checked(*_family.compare_many(diffqr.qr_many(xs), xs), "float32")
    many, loop = torch.in_turns_ms([diffqr.qr_many, lambda xs: [diffqr.qr(x) for x in xs]], [xs])
    return {"error_eps": error, **_judged({"torch": many}, {"torch": loop}, 1)}


def cases(setting: Setting) -> Iterator[Case]:
    """The rival of `qr_many` is a loop over `diffqr.qr`."""
    frameworks, shape = list(setting.peers.values()), "x".join(map(str, SHAPE))
    for row, work in enumerate(WORKS, _FIRST_ROW):
        for dtype in "float32", "float64":
            label = {"row": row, "problem": f"{shape} {dtype}", "op": work.name}
            yield Case(label, functools.partial(_measure, frameworks, work, dtype))
    if torch := setting.peers.get("torch"):
        label = {"row": row + 1, "problem": ", ".join(map(str, MANY)), "op": "qr_many"}
        yield Case(label, functools.partial(_measure_many, torch))
