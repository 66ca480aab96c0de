"""What one call costs on a matrix so small that the arithmetic hardly counts."""

import functools
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import diffqr
from diffqr.cli._frameworks import Framework, to_numpy
from diffqr.cli._table import Row
from diffqr.cli.bench._report import Case, verdict

_SIZE = 7
_ROUNDS, _CALLS = 41, 100
# The function, and the shape of any right-hand side.
_CALLS_TIMED = ("qr", None), ("solve", (_SIZE,)), ("solve", (_SIZE, 2)), ("slogdet", None)
# The most that a call may take, as a multiple of the framework's own.
_MUST = {("numpy", False): 1.5, ("torch", False): 2.0, ("torch", True): 1.5}


def _results(f: Callable[..., Any], *args: Any) -> Sequence[Any]:
    results = f(*args)
    return results if isinstance(results, tuple) else (results,)


def _with_backward(torch: Any, f: Callable[..., Any], args: Sequence[Any]) -> Callable[[], Any]:
    varied = [i for i, y in enumerate(_results(f, *args)) if y.requires_grad][-1]
    cotangent = torch.ones_like(_results(f, *args)[varied])
    return lambda: torch.autograd.grad(_results(f, *args)[varied], args, cotangent)


def _measure(framework: Framework, name: str, side: Any, backward: bool) -> Row:
    rng = np.random.default_rng(0)
    args = [framework.put(rng.standard_normal(s)) for s in ((_SIZE, _SIZE), side) if s]
    module = sys.modules[framework.name]
    functions = getattr(diffqr, name), getattr(module.linalg, name)
    if backward:
        args = [x.requires_grad_() for x in args]
        calls = [_with_backward(module, f, args) for f in functions]
    else:
        calls = [functools.partial(f, *args) for f in functions]
    for ours, theirs in zip(*[_results(call) for call in calls], strict=True):
        np.testing.assert_allclose(to_numpy(ours), np.asarray(theirs), rtol=0, atol=1e-10)
    # The two take turns, so that a change in the load meets both.
    rounds = [[timeit.timeit(call, number=_CALLS) for call in calls] for _ in range(_ROUNDS)]
    ours, theirs = (statistics.median(times) / _CALLS * 1e6 for times in zip(*rounds, strict=True))
    must, ratio = _MUST[framework.name, backward], ours / theirs
    row: Row = {"diffqr_us": ours, "own_us": theirs, "ratio": ratio, "must": must}
    return row | {"verdict": verdict(ratio <= must)}


def cases(frameworks: dict[str, Framework]) -> Iterator[Case]:
    """One float64 matrix on the CPU. A row "with backward" spans both passes."""
    for library, backward in _MUST:
        for name, side in _CALLS_TIMED if library in frameworks else ():
            problem = " and ".join("x".join(map(str, s)) for s in ((_SIZE, _SIZE), side) if s)
            label = f"{library} with backward" if backward else library
            measure = functools.partial(_measure, frameworks[library], name, side, backward)
            yield Case({"framework": label, "op": name, "problem": problem}, measure)
