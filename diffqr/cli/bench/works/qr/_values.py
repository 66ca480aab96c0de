"""Whether time depends on the values: degenerate and mixed batches against dense ones."""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._accuracy import FAMILIES, mixed_batch
from diffqr.cli.bench.works.qr._checks import check_qr

PROBLEMS = (
    Problem(65536, 8, 8),
    Problem(4096, 24, 12, "float64"),
    Problem(1024, 64, 64),
    Problem(40, 352, 352),
    Problem(32, 8192, 32),
)
_FAMILIES = ("duplicate columns", "identical rows", "zero")


@functools.lru_cache(maxsize=1)
def _stacks(problem: Problem) -> dict[str, np.ndarray]:
    """The matrices that each kind of batch repeats."""
    mixed = mixed_batch(np.random.default_rng(0), problem.m, problem.n, problem.dtype)
    by_name = dict(zip(FAMILIES, mixed, strict=True))
    return {name.replace(" ", "_"): by_name[name][None] for name in _FAMILIES} | {"mixed": mixed}


def _measure(harness: Harness, problem: Problem, op: str) -> Row:
    dense_ms = harness.device_ms(op, harness.arguments(op, problem))
    ratios = {}
    for name, matrices in _stacks(problem).items():
        stack = harness.device.put(matrices)
        if op == "qr":
            check_qr(stack)
        order = harness.device.put(np.arange(problem.batch) % len(matrices))
        repeat = functools.partial(operator.getitem, stack, order)
        ratios[name] = harness.device_ms(op, harness.arguments(op, problem, repeat)) / dense_ms
    same = all(abs(ratio - 1) <= 0.1 for ratio in ratios.values())
    return {"dense_ms": dense_ms, **ratios, "verdict": verdict(same)}


def cases(harness: Harness, ops: Sequence[str]) -> Iterator[Case]:
    """Each batch's device time over a dense batch's, which must be within 10% of 1."""
    for problem in PROBLEMS:
        for op in ops:
            label = {"problem": str(problem), "op": op}
            yield Case(label, functools.partial(_measure, harness, problem, op))
