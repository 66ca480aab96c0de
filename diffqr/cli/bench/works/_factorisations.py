"""The suite that every family of factorisations shares.

A family is a folder of this package with a `FAMILY` and a targets.csv, whose "must" and "aim" are
device times of its first function on an H100, in ms.
"""

import csv
import functools
import importlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

import diffqr
from diffqr.cli._frameworks import DTYPES, Framework, Function, to_numpy
from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr import _cpu
from diffqr.cli.bench.works.qr._accuracy import widen
from diffqr.cli.bench.works.qr._checks import WrongResult, sample
from diffqr.cli.bench.works.qr._workloads import judge

PARTS = "device", "calls", "sweep", "scaling", "spectra"
"""Those that need a GPU. The other is "cpu"."""

_SWEEP, _LARGEST, _MOST_MATRICES, _MOST_BYTES = 60, 3000, 10_000, 2**26
# Each starts at 64 MiB, beyond the L2 of an H100 or H200.
_SCALING = Problem(65536, 16, 16), Problem(4096, 64, 64), Problem(64, 512, 512)
# Batch and side, and how many times as fast as the fastest framework each must be.
_ON_CPU = {(100_000, 4): 5, (50_000, 8): 5, (10_000, 16): 2, (2_000, 32): 2}

Random = Callable[..., Any]
"""Gaussian entries of the problem's dtype, given the sizes of the axes."""


class Work(NamedTuple):
    """One function of a family.

    Attributes
    ----------
    name
        That of diffqr's function.
    draw
        ``(random, batch, n)``, giving well-conditioned arguments that all have the batch axis.
        If the function takes `any_shape`, m comes before n.
    own
        Gives a framework's own function, of the same arguments, or None if it has none.
    check
        ``(arguments, results)``, for a few of the batch, giving the error in eps or raising
        `WrongResult`. Without it, the results are compared with the portable route's in double.
    convert
        ``(framework, arguments)``, giving those of the framework's own function if they differ.
    output
        The place of the result whose gradient is taken, by every floating argument.
    limit
        The distance from the portable route, in eps of each matrix's largest entry, that passes.
    problems
        Those of its whole calls, if not the family's targets.
    on_cpu
        Whether the CPU's part times it.
    cpu_musts
        For each batch and side of that part, the least ratio of times, if not the usual ones.
    gradient
        ``(*arguments, y_bar)``, giving the right gradients of the batch's `sample`, where they are
        too sensitive to compare with those of another run.
    free_phases
        Whether the framework's own function may give the columns of that result other phases.
    options
        Keywords of diffqr's function.
    extras
        By part, ``(harness, work)``, giving further rows and the function that measures each.
    """

    name: str
    draw: Callable[..., Sequence[Any]]
    own: Callable[[Framework], Function | None]
    check: Callable[[Sequence[Any], Sequence[Any]], float] | None = None
    convert: Callable[[Framework, Sequence[Any]], Sequence[Any]] | None = None
    output: int = 0
    limit: float = 256.0
    problems: Sequence[Problem] = ()
    on_cpu: bool = False
    cpu_musts: Mapping[tuple[int, int], float] | None = None
    gradient: Function | None = None
    free_phases: bool = False
    any_shape: bool = False
    options: Mapping[str, Any] = {}
    extras: Mapping[str, Callable[..., Iterable[tuple[Row, Callable[[], Row]]]]] = {}

    @property
    def function(self) -> Function:
        function = getattr(diffqr, self.name)
        return functools.partial(function, **self.options) if self.options else function

    def arguments(self, random: Random, problem: Problem) -> Sequence[Any]:
        """Those of one call."""
        sides = (problem.m, problem.n) if self.any_shape else (problem.n,)
        return self.draw(random, problem.batch, *sides)


def families() -> list[str]:
    """The name of each."""
    folders = resources.files(__package__).iterdir()
    return sorted(f.name for f in folders if f.joinpath("targets.csv").is_file())


def _works(family: str) -> Sequence[Work]:
    return importlib.import_module(f"{__package__}.{family}").FAMILY


def targets(family: str) -> Mapping[Problem, tuple[float, float]]:
    """Must and aim for each problem."""
    text = resources.files(__package__).joinpath(family, "targets.csv").read_text()
    return {
        Problem(int(t["batch"]), int(t.get("m", t["n"])), int(t["n"]), t["dtype"]): (
            float(t["must"]),
            float(t["aim"]),
        )
        for t in csv.DictReader(text.splitlines())
    }


def sweep(any_shape: bool = False) -> list[Problem]:
    """The same on every run: both sides of each size at which a kernel changes, and others."""
    rng = random.Random(0)

    def up_to(most: int) -> int:
        return int((most + 1) ** rng.random())

    sizes = [edge + side for edge in (4, 8, 16, 32, 64, 128, 256, 512) for side in (-1, 1)]
    sizes += [up_to(_LARGEST) for _ in range(_SWEEP - len(sizes))]
    rng.shuffle(sizes)
    problems = []
    for i, n in enumerate(sizes):
        # Then a third are tall and a third wide, by a ratio of up to 16 that the size allows.
        long = n * (2 + i % 15) // (1 + n // 512) + 1 if any_shape else n
        one = Problem(1, *[(n, n), (long, n), (n, long)][i % 3], DTYPES[i % 4])
        most = max(1, min(_MOST_MATRICES, _MOST_BYTES // one.nbytes))
        problems.append(one._replace(batch=most if i % 7 == 0 else up_to(most)))
    return problems


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _is_floating(x: Any) -> bool:
    return "int" not in str(x.dtype)


def _portably(f: Function, arguments: Sequence[Any]) -> Any:
    """What `f` gives on the portable route, in double."""
    with diffqr.use_core("never"):
        return f(*[widen(x) if _is_floating(x) else x for x in arguments])


def _compare(work: Work, results: Sequence[Any], expected: Sequence[Any]) -> float:
    """Their distance, in eps."""
    errors = [0.0]
    for found, wanted in zip(results, expected, strict=True):
        if _is_floating(found):
            found, wanted = (to_numpy(y).reshape(len(y), -1) for y in (found, wanted))
            size = np.abs(wanted).max(axis=1)
            miss = np.abs(found - wanted).max(axis=1) / np.where(size == 0, 1, size)
            errors.append(float(miss.max() / np.finfo(found.dtype).eps))
    if not (error := float(np.max(errors))) <= work.limit:
        raise WrongResult(f"{error:.3g} eps from the portable route (limit {work.limit:.0f})")
    return error


def checked(work: Work, arguments: Sequence[Any], both_passes: Function | None = None) -> Row:
    """The error of the function's results, or of the gradients that `both_passes` gives."""
    f = both_passes or work.function
    arrays = sample([*arguments, *_listed(f(*arguments))])
    few, results = arrays[: len(arguments)], arrays[len(arguments) :]
    if both_passes is None and work.check is not None:
        return {"error_eps": work.check(few, results)}
    if both_passes is not None and work.gradient is not None:
        return {"error_eps": _compare(work, results, _listed(work.gradient(*arguments)))}
    return {"error_eps": _compare(work, results, _listed(_portably(f, few)))}


def draw(harness: Harness, work: Work, problem: Problem) -> Sequence[Any]:
    """Random arguments on the device."""
    return work.arguments(lambda *shape: harness.device.random(shape, problem.dtype), problem)


def _device_ms(harness: Harness, work: Work, problem: Problem) -> tuple[Row, Sequence[Any]]:
    """The error and the time, and one call's arguments."""
    arguments = [tuple(draw(harness, work, problem)) for _ in range(harness.rotation(problem))]
    row = checked(work, arguments[0])
    return row | {"diffqr_ms": harness.device_ms(work.function, arguments)}, arguments[0]


def _against_targets(harness: Harness, work: Work, problem: Problem, *limits: float) -> Row:
    row = _device_ms(harness, work, problem)[0]
    return row | judge(row["diffqr_ms"], *limits)


def _growth(harness: Harness, work: Work, small: Problem) -> Row:
    costs = []
    for problem in small, small._replace(batch=10 * small.batch):
        row, arguments = _device_ms(harness, work, problem)
        peak = harness.device.peak_bytes(functools.partial(work.function, *arguments))
        costs.append((row["diffqr_ms"], peak))
    time, memory = (large / small for small, large in zip(*costs, strict=True))
    growth = {"time_growth": time, "memory_growth": memory}
    return row | growth | {"verdict": verdict(max(time, memory) <= 11)}


def _judged(ours: float, theirs: float, must: float) -> Row:
    ratio = theirs / ours
    row = {"diffqr_ms": ours, "own_ms": theirs, "ratio": ratio, "must": must}
    return row | {"verdict": verdict(ratio >= must)}


def _race(
    harness: Harness, peer: Framework, work: Work, problem: Problem, gradient: bool, must: float
) -> Row:
    """Whole calls of diffqr's function and the framework's own, which take turns."""
    arguments = list(draw(harness, work, problem))
    own: Any = work.own(peer)
    functions = [work.function, own]
    both_passes, cotangent = None, []
    if gradient:
        y = _listed(work.function(*arguments))[work.output]
        cotangent = [harness.device.random(tuple(y.shape), str(y.dtype).rpartition(".")[2])]
        varied = [i for i, x in enumerate(arguments) if _is_floating(x)]
        both_passes = harness.device.with_gradient(work.function, varied, work.output)
        functions = [peer.with_gradient(f, varied, work.output) for f in functions]
    row = checked(work, arguments + cotangent, both_passes)
    ours, cotangent = ([peer.put(x) for x in xs] for xs in (arguments, cotangent))
    theirs = list(work.convert(peer, ours)) if work.convert else ours
    own_cotangent = cotangent
    if gradient and work.free_phases:  # torch refuses a cotangent that would turn a phase
        own_cotangent = [_listed(own(*theirs))[work.output]]
    calls = zip(functions, (ours + cotangent, theirs + own_cotangent), strict=True)
    times = peer.alternating_ms(list(calls))
    return row | _judged(times[0], times[1], must)


def _on_cpu(frameworks: Sequence[Framework], work: Work, problem: Problem, must: float) -> Row:
    """The slowest backend of ours against the fastest of theirs."""
    rng = np.random.default_rng(0)
    arguments = work.arguments(
        lambda *shape: rng.standard_normal(shape).astype(problem.dtype), problem
    )
    row = checked(work, arguments)
    contests: Any = [
        (f, [work.function, work.own(f)], [f.put(x) for x in arguments]) for f in frameworks
    ]
    ours, theirs = zip(*_cpu.in_rounds(contests), strict=True)
    return row | _judged(max(ours), min(theirs), float(must))


def _label(part: str, row: int, work: Work, problem: Problem) -> Row:
    return {"part": part, "row": row, "op": work.name, "problem": str(problem)}


def _races(
    harness: Harness, part: str, work: Work, problems: Sequence[Problem], must: float
) -> Iterator[Case]:
    peers = [p for p in harness.peers.values() or [harness.device] if work.own(p)]
    for row, problem in enumerate(problems, 1):
        for peer in peers:
            for gradient in (False, True)[: 1 + peer.differentiates]:
                passes = {"framework": peer.name, "passes": "both" if gradient else "forward"}
                measure = functools.partial(_race, harness, peer, work, problem, gradient, must)
                yield Case(_label(part, row, work, problem) | passes, measure)


def cases(harness: Harness, family: str, parts: Sequence[str]) -> Iterator[Case]:
    """The parts on a GPU.

    "calls" must be no slower than the same framework's own, and "sweep" at most 10% slower. In
    "scaling", ten times the batch may take eleven times the time and memory. In "spectra",
    hard input may take twice the time of random input.
    """
    works, limits = _works(family), targets(family)
    for row, problem in enumerate(limits if "device" in parts else (), 1):
        measure = functools.partial(_against_targets, harness, works[0], problem, *limits[problem])
        yield Case(_label("device", row, works[0], problem), measure)
    for work in works if "calls" in parts else ():
        yield from _races(harness, "calls", work, work.problems or list(limits), 1.0)
    for work in works if "sweep" in parts else ():
        yield from _races(harness, "sweep", work, sweep(work.any_shape), 1 / 1.1)
    for work in works if "scaling" in parts else ():
        for row, problem in enumerate(_SCALING, 1):
            measure = functools.partial(_growth, harness, work, problem)
            yield Case(_label("scaling", row, work, problem), measure)
    for work in works:
        for part in [part for part in work.extras if part in parts]:
            for row, (label, extra) in enumerate(work.extras[part](harness, work), 1):
                yield Case({"part": part, "row": row, "op": work.name} | label, extra)


def cpu_cases(setting: _cpu.Setting, family: str) -> Iterator[Case]:
    """Large batches of small matrices."""
    for work in [work for work in _works(family) if work.on_cpu]:
        for row, ((batch, n), must) in enumerate((work.cpu_musts or _ON_CPU).items(), 1):
            for dtype in "float32", "float64":
                problem, frameworks = Problem(batch, n, n, dtype), list(setting.peers.values())
                measure = functools.partial(_on_cpu, frameworks, work, problem, must)
                yield Case(_label("cpu", row, work, problem), measure)
