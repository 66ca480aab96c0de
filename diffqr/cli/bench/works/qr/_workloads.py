"""The standard workloads, against their targets.

The targets are device times on an H100, in ms. "must" is the slowest that is acceptable, and "aim"
is an estimate of what a tuned kernel can reach.
"""

import csv
import functools
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._problem import OPS, Problem
from diffqr.cli.bench._report import Case
from diffqr.cli.bench.works.qr._checks import CHECKS

CLASSES = ("chip", "blocked", "few", "tall")


class Workload(NamedTuple):
    row: int
    kind: str
    problem: Problem
    use: str
    targets: dict[str, tuple[float, float]]
    """Op -> (must, aim)."""


def load() -> list[Workload]:
    """The workloads, numbered from 1."""
    text = resources.files("diffqr.cli.bench.works.qr").joinpath("workloads.csv").read_text()
    return [
        Workload(
            row,
            w["class"],
            Problem(int(w["batch"]), int(w["m"]), int(w["n"]), w["dtype"]),
            w["use"],
            {op: (float(w[f"{op}_must"]), float(w[f"{op}_aim"])) for op in OPS if w[f"{op}_aim"]},
        )
        for row, w in enumerate(csv.DictReader(text.splitlines()), start=1)
    ]


def judge(device_ms: float, must: float, aim: float) -> Row:
    """The targets, and the better of them that `device_ms` meets."""
    met = "aim" if device_ms <= aim else "must" if device_ms <= must else "MISS"
    return {"must_ms": must, "aim_ms": aim, "over_aim": device_ms / aim, "verdict": met}


def _measure(harness: Harness, workload: Workload, op: str) -> Row:
    arguments = harness.arguments(op, workload.problem)
    row = {"error_eps": CHECKS[op](*arguments[0]), "device_ms": harness.device_ms(op, arguments)}
    del arguments
    row["roofline_ms"] = harness.roofline_ms(op, workload.problem)
    if op in workload.targets:
        row |= judge(row["device_ms"], *workload.targets[op])
    return row | harness.whole_calls(op, workload.problem, list(harness.peers))


def cases(harness: Harness, workloads: Iterable[Workload], ops: Sequence[str]) -> Iterator[Case]:
    """One case for each workload and op."""
    for w in workloads:
        for op in ops:
            label = {"row": w.row, "class": w.kind, "problem": str(w.problem), "use": w.use}
            yield Case(label | {"op": op}, functools.partial(_measure, harness, w, op))
