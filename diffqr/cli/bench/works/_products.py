"""Large float32 products, on which every blocked factorisation stands."""

import functools
from collections.abc import Iterator

import numpy as np

import diffqr
from diffqr.cli._frameworks import to_numpy
from diffqr.cli._table import Row
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import WrongResult

WORKS = {(1, 4096, 4096, 4096): 95.0, (640, 512, 512, 512): 84.0, (640, 384, 384, 128): 61.0}
"""(batch, m, n, k) -> the least TFLOP/s on an H100."""

_LIMIT = 16.0  # eps
_SAMPLE = 8  # rows that are checked


def _measure(harness: Harness, sizes: tuple[int, int, int, int], must: float) -> Row:
    batch, m, n, k = sizes
    a, b = (harness.device.random((batch, *shape), "float32") for shape in ((m, k), (k, n)))
    found = to_numpy(diffqr.matmul(a, b)[-1, -_SAMPLE:])
    expected = to_numpy(a[-1, -_SAMPLE:]).astype(np.float64) @ to_numpy(b[-1])
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected)) * 2**23
    if not error <= _LIMIT:
        raise WrongResult(f"{error:.3g} eps from the host's result (limit {_LIMIT:.0f})")
    device_ms = harness.device_ms("matmul", [(a, b)])
    rate = 2e-9 * batch * m * n * k / device_ms
    row = {"error_eps": error, "device_ms": device_ms, "tflops": rate, "must": must}
    return row | {"verdict": verdict(rate >= must)}


def cases(harness: Harness) -> Iterator[Case]:
    """One case for each of `WORKS`."""
    for row, (sizes, must) in enumerate(WORKS.items(), start=1):
        label = {"row": row, "problem": "x".join(map(str, sizes))}
        yield Case(label, functools.partial(_measure, harness, sizes, must))
