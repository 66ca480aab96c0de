"""The CPU's table: whole calls on every backend, beside the frameworks' own."""

import functools
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg

import diffqr
from diffqr import core
from diffqr.cli._frameworks import Framework, Function, installed, settle
from diffqr.cli._table import Row
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import check_pullback, check_qr

# Shapes, and how many times as fast as the fastest framework each must be. Those without a figure
# must be within 10% of the same backend's own call.
_WORKLOADS = {
    (100_000, 4, 4): 10,
    (50_000, 8, 8): 5,
    (20_000, 12, 6): 5,
    (10_000, 16, 16): 3,
    (2_000, 32, 32): 2,
    (200, 64, 64): None,
    (1, 512, 512): None,
    (1, 100_000, 32): None,
}
_TINY_SINGLE_QR = 20  # the first workload's factor for qr in float32
_ROUNDS = 5
_CLOSE_ROUNDS = 31

Contest = tuple[Framework, Sequence[Function], Sequence[Any]]
"""A framework, diffqr's function and any of its own, and their arguments."""


def _processor() -> str:
    """The processor's name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


class Processor:
    """The CPU, where a report expects a device."""

    name, route = "numpy", "auto"

    def __init__(self) -> None:
        self.card = f"{_processor()}, {os.cpu_count()} cores, {core.host_target().description}"

    def reset(self) -> None:
        """Nothing carries over from row to row."""


class Setting:
    """The processor, and every installed framework on it."""

    def __init__(self) -> None:
        self.device: Any = Processor()
        self.peers: dict[str, Any] = {f.name: f for f in installed(gpu=False)}
        self.rates: dict[str, float] = {}


def in_rounds(contests: Sequence[Contest]) -> list[list[float]]:
    """The time of each function. All take turns, so that a change in the load meets them all."""

    def time(framework: Framework, f: Function, args: Sequence[Any]) -> float:
        settle()
        return framework.call_ms(f, args)

    rounds = [[[time(w, f, args) for f in fs] for w, fs, args in contests] for _ in range(_ROUNDS)]
    return [np.median(times, axis=0).tolist() for times in zip(*rounds, strict=True)]


def _pairs(contests: Sequence[Contest]) -> list[list[float]]:
    """The same, where only those of one framework are compared, and may differ by a few percent."""
    times = []
    for framework, fs, args in contests:
        settle()
        times.append(framework.in_turns_ms(fs, args, _CLOSE_ROUNDS if len(fs) > 1 else 1))
    return times


def _measure(frameworks: Sequence[Framework], problem: Problem, op: str, must: float | None) -> Row:
    rng, (batch, m, n, dtype, _), k = np.random.default_rng(0), problem, problem.k
    shapes = [(m, n), (m, k), (k, n)][: 1 if op == "qr" else 3]
    x, *bars = (rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes)
    row: Row = {"error_eps": check_pullback(*diffqr.qr(x), *bars) if bars else check_qr(x)}
    contests = []
    for framework in frameworks:
        fs = [framework.with_backward(diffqr.qr) if bars else diffqr.qr, framework.own(op)]
        contests.append((framework, [f for f in fs if f], [framework.put(a) for a in (x, *bars)]))
    times = dict(
        zip([f.name for f in frameworks], (in_rounds if must else _pairs)(contests), strict=True)
    )
    ours = {name: ms[0] for name, ms in times.items()}
    own = {name: ms[1] for name, ms in times.items() if len(ms) > 1}
    if not bars:
        scipy_qr = functools.partial(scipy.linalg.qr, mode="economic", check_finite=False)
        own["scipy"] = frameworks[0].call_ms(scipy_qr, [x], brief=True)
    row |= {f"diffqr_{name}_ms": time for name, time in ours.items()}
    row |= {f"{name}_ms": time for name, time in own.items()}
    if must:  # the slowest backend of ours against the fastest of theirs
        ratios = [min(own.values()) / max(ours.values())] if own else []
    else:
        ratios = [own[name] / time for name, time in ours.items() if name in own]
    if ratios:
        must = must or 1 / 1.1
        row |= {"ratio": min(ratios), "must": must, "verdict": verdict(min(ratios) >= must)}
    return row


def cases(setting: Setting, ops: Sequence[str]) -> Iterator[Case]:
    """A pullback row spans the forward and the backward pass."""
    frameworks = list(setting.peers.values())  # NumPy is the first
    for row, (shape, must) in enumerate([*_WORKLOADS.items(), ((1, 8, 8), 1)], start=1):
        alone = shape == (1, 8, 8)  # this one is about the cost of a call from NumPy
        for dtype in "float32", "float64":
            for op in (op for op in ops if op == "qr" or (op == "pullback" and not alone)):
                problem = Problem(*shape, dtype)
                factor = _TINY_SINGLE_QR if (row, dtype, op) == (1, "float32", "qr") else must
                measure = functools.partial(
                    _measure, frameworks[:1] if alone else frameworks, problem, op, factor
                )
                yield Case({"row": row, "problem": str(problem), "op": op}, measure)
