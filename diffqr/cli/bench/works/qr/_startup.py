"""The first call of a new process, with an empty kernel cache and then with a warm one."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from diffqr.cli._table import Row
from diffqr.cli.bench._devices import Device
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict

# The class, a problem of it, and the seconds that its first call may take with an empty cache.
PROBLEMS = (("chip", Problem(256, 128, 128), 4.0), ("blocked", Problem(40, 352, 352), 15.0))
_WARM_SECONDS = 0.5

# The clock starts once the framework has its context, and before diffqr is imported.
_SCRIPT = """
import json, time
shape = {shape}
{setup}
wait()
start = time.perf_counter()
import diffqr
with diffqr.use_core({route!r}):
    q, r = diffqr.qr(x)
    wait()
    middle = time.perf_counter()
    diffqr.qr_pullback(q, r, q, r)
    wait()
    end = time.perf_counter()
from diffqr import core
print(json.dumps(dict(qr_s=middle - start, pullback_s=end - middle, compiled=core.compile_count())))
"""


def _measure(
    device: Device, problem: Problem, cache: tempfile.TemporaryDirectory[str], must: float
) -> Row:
    script = _SCRIPT.format(shape=problem[:3], setup=device.bare_setup, route=device.route)
    # NVRTC may keep a cache of its own in the driver's, which would hide the compilation.
    env = os.environ | {"DIFFQR_CACHE_DIR": cache.name, "CUDA_CACHE_DISABLE": "1"}
    child = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"the new process ended with status {child.returncode}: {child.stderr}")
    row = json.loads(child.stdout.splitlines()[-1])
    return row | {"must_s": must, "verdict": verdict(max(row["qr_s"], row["pullback_s"]) <= must)}


def cases(device: Device) -> Iterator[Case]:
    """Two cases for each problem. They share a cache, which is removed along with them."""
    for kind, problem, cold_seconds in PROBLEMS:
        cache = tempfile.TemporaryDirectory(prefix="diffqr-")
        for state, must in (("empty", cold_seconds), ("warm", _WARM_SECONDS)):
            label = {"class": kind, "problem": str(problem), "cache": state}
            yield Case(label, functools.partial(_measure, device, problem, cache, must))
