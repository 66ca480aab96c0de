"""How time and memory grow when the batch, or the rows of a tall matrix, grow tenfold."""

import functools
from collections.abc import Iterator, Sequence

from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness, function
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import CHECKS

# Each starts at 64 MiB, beyond the L2 of an H100 or H200.
PROBLEMS = (
    (Problem(65536, 16, 16), "batch"),
    (Problem(4096, 64, 64), "batch"),
    (Problem(64, 512, 512), "batch"),
    (Problem(1, 524288, 32), "m"),
    (Problem(4, 16384, 128, "float64"), "m"),
)
_MIB = 2**20


def _cost(harness: Harness, problem: Problem, op: str) -> tuple[float, int, int]:
    """Device time, peak memory and workspace."""
    arguments = harness.arguments(op, problem)
    CHECKS[op](*arguments[0])
    peak = harness.device.peak_bytes(lambda: function(op)(*arguments[0]))
    results = problem.traffic(op) - sum(x.nbytes for x in arguments[0])
    return harness.device_ms(op, arguments), peak, peak - results


def _measure(harness: Harness, small: Problem, axis: str, op: str) -> Row:
    large = small._replace(**{axis: 10 * getattr(small, axis)})
    (small_ms, small_peak, small_workspace), (ms, peak, workspace) = (
        _cost(harness, problem, op) for problem in (small, large)
    )
    allowed = large.nbytes + 64 * _MIB
    fits = workspace <= allowed and small_workspace <= small.nbytes + 64 * _MIB
    return {
        "device_ms": ms,
        "time_growth": ms / small_ms,
        "peak_MiB": peak / _MIB,
        "memory_growth": peak / small_peak,
        "workspace_MiB": workspace / _MIB,
        "allowed_MiB": allowed / _MIB,
        "verdict": verdict(fits and ms <= 11 * small_ms and peak <= 11 * small_peak),
    }


def cases(harness: Harness, ops: Sequence[str]) -> Iterator[Case]:
    """Growth must be at most elevenfold, and workspace at most the input's size plus 64 MiB.

    A row names the smaller problem, and gives the time and memory of the larger.
    """
    for problem, axis in PROBLEMS:
        for op in ops:
            label = {"problem": str(problem), "tenfold": axis, "op": op}
            yield Case(label, functools.partial(_measure, harness, problem, axis, op))
