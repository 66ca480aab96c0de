"""The search for cliffs: `qr` on awkward shapes, against the fastest framework."""

import functools
import itertools
import random
from collections.abc import Collection, Iterator

from diffqr.cli._frameworks import DTYPES
from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import check_qr

EDGES = (4, 8, 16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048)
"""The sizes at which the planner changes its kernel."""

_COUNT, _LARGEST, _MOST_MATRICES, _MOST_BYTES = 150, 3000, 10_000, 256_000_000
_BATCHED_SIZE = 128  # up to here JAX factors a whole stack at once; torch and CuPy always loop


def _most_matrices(one: Problem) -> int:
    """The largest batch that fits the memory limit and takes the fastest peer under 0.5 s."""
    most = min(_MOST_MATRICES, _MOST_BYTES // one.nbytes)
    if max(one.m, one.n) <= _BATCHED_SIZE:
        return most
    # A rough fit to a loop over cuSOLVER on an H100. Aiming at 250 ms leaves room for its error.
    loop_ms = 0.08 + 0.004 * one.k * (1 + max(one.m, one.n) / _LARGEST)
    return min(most, int(250 / loop_ms))


def problems() -> list[Problem]:
    """The sweep, the same on every run, in an order that makes any prefix a fair sample."""
    rng = random.Random(0)

    def up_to(most: int) -> int:
        return int((most + 1) ** rng.random())

    shapes = list(itertools.product((1, _LARGEST), repeat=2))
    for size in (edge + side for edge in EDGES for side in (-1, 1)):
        shapes += [(size, size), (size, up_to(_LARGEST)), (up_to(_LARGEST), size)]
    shapes += [(up_to(_LARGEST), up_to(_LARGEST)) for _ in range(_COUNT - len(shapes))]
    rng.shuffle(shapes)
    sweep = []
    for i, (m, n) in enumerate(shapes):
        one = Problem(1, m, n, DTYPES[i % 4], transposed=i % 3 == 0)
        most = _most_matrices(one)
        sweep.append(one._replace(batch=most if i % 11 == 0 else up_to(most)))
    return sweep


def contenders(problem: Problem, peers: Collection[str]) -> list[str]:
    """`peers`, without those that another of them is known to match or beat on an H100."""
    slower = set()
    if "torch" in peers:
        slower.add("cupy")  # the same cuSOLVER calls, with more work on the host
        if problem.batch <= 2 or problem.k > 256:
            slower.add("jax")
    if "jax" in peers and problem.batch >= 256 and max(problem.m, problem.n) <= _BATCHED_SIZE:
        slower |= {"torch", "cupy"}
    return [name for name in peers if name not in slower]


def _measure(harness: Harness, problem: Problem) -> Row:
    row: Row = {"error_eps": check_qr(harness.draw(problem))}
    row |= harness.whole_calls("qr", problem, contenders(problem, harness.peers))
    if "speedup" in row:
        row["verdict"] = verdict(row["speedup"] >= 1 / 1.1)
    return row


def cases(harness: Harness) -> Iterator[Case]:
    """One case for each problem. It may be at most 10% slower than the fastest peer."""
    for row, problem in enumerate(problems(), start=1):
        label = {"row": row, "problem": str(problem)}
        yield Case(label, functools.partial(_measure, harness, problem))
