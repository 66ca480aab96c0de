"""A product with the adjoint of a diagonal, against a plain copy, on each framework."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import diffqr
from diffqr.cli._frameworks import Framework, Function, median_ms, to_numpy
from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import WrongResult

SIZE = 8192
_MOST = 1.2  # times a copy
_CALLS = 20  # queued together, so that the host's share is hidden


def _product(y: Any, v: Any) -> Any:
    return y @ diffqr.Diagonal(v).H


def _copy(y: Any) -> Any:
    return y.clone() if hasattr(y, "clone") else y.copy()


def _queued_ms(framework: Framework, f: Function, *args: Any) -> float:
    f = framework.prepare(f, args)

    def once() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS - 1):
            f(*args)
        framework.wait(f(*args))
        return (time.perf_counter() - start) * 1e3 / _CALLS

    once()
    return median_ms(once, least=5)


def _measure(harness: Harness, framework: Framework) -> Row:
    drawn = [harness.device.random(shape, "complex64") for shape in ((SIZE, SIZE), (SIZE,))]
    y, v = map(framework.put, drawn)
    expected = to_numpy(drawn[0][-2:]) * to_numpy(drawn[1]).conj()
    if not np.allclose(to_numpy(_product(y, v)[-2:]), expected, rtol=1e-5):
        raise WrongResult("the product differs from y * conj(v)")
    copy_ms, product_ms = _queued_ms(framework, _copy, y), _queued_ms(framework, _product, y, v)
    ratio = product_ms / copy_ms
    times = {"copy_ms": copy_ms, "product_ms": product_ms, "ratio": ratio}
    return times | {"verdict": verdict(ratio <= _MOST)}


def cases(harness: Harness) -> Iterator[Case]:
    """``y @ Diagonal(v).H``, which must take at most 1.2 times as long as copying `y`."""
    for name, framework in harness.peers.items():
        if name != "numpy":
            label = {"framework": name, "problem": f"{SIZE} x {SIZE} complex64"}
            yield Case(label, functools.partial(_measure, harness, framework))
