"""Runs the core's plans on NumPy data, with no frontend: on the emulator, or on a GPU."""

import functools

import numpy as np
import pytest

from diffqr import core
from diffqr.cli.bench.works.qr import _accuracy as gate
from diffqr.core.cpu._target import HostTarget
from diffqr.core.cuda._target import CudaTarget
from diffqr.core.runtime._target import launcher
from tests.support.emulator import Emulator

DTYPES = ["float32", "float64", "complex64", "complex128"]
INSTRUCTION_SETS = ["AVX-512", "AVX2", "baseline"]
GUARD = 64  # elements of NaN on either side of each operand


def toy_limits(dtype):
    """A chip so small that matrices of a few dozen rows reach every algorithm."""
    tile_bytes = 256 * np.dtype(dtype).itemsize
    thresholds = {"double_panels": 24, "blas_work": 2**13, "overlap_work": 2**10}
    return core.Limits(4, 99 * 1024, cluster=2, tile_bytes=tile_bytes, panel=8, **thresholds)


class Machine:
    def __init__(self, target, xp):
        self.target, self.xp = target, xp

    def place(self, a):
        """`a` with its own strides, amid NaN, which any stray read would spread."""
        steps = [stride // a.itemsize for stride in a.strides]
        reach = [step * max(size - 1, 0) for step, size in zip(steps, a.shape, strict=True)]
        first = GUARD - sum(min(r, 0) for r in reach)
        flat = np.full(2 * GUARD + sum(map(abs, reach)) + 1, np.nan, a.dtype)
        np.lib.stride_tricks.as_strided(flat[first:], a.shape, a.strides)[...] = a
        flat = self.xp.asarray(flat)
        view = self.xp.lib.stride_tricks.as_strided(flat[first:], a.shape, a.strides)
        return flat, view, tuple(steps)

    def host(self, x):
        return np.array(x) if self.xp is np else x.get()

    def run(self, name, inputs, shapes, conj=False, **options):
        dtype = inputs[0].dtype
        placed = [a if a is None else self.place(a) for a in inputs]
        layouts = tuple(p and core.Layout(p[1].shape, p[2], conj) for p in placed)
        placed = [p for p in placed if p]
        before = [self.host(flat) for flat, _, _ in placed]
        results = [self.place(np.full(shape, np.nan, dtype)) for shape in shapes]
        problem = name, dtype.name, layouts, tuple(shapes), tuple(options.items())
        plan = core.get_plan(self.target, *problem)
        tensors = [view for _, view, _ in placed + results]
        workspace = self.xp.full(plan.workspace + GUARD, 0xFF, "uint8")
        tensors += [workspace[: plan.workspace]] * bool(plan.workspace)
        stream = {} if self.xp is np else {"stream": -1}
        plan.run([x.__dlpack__(**stream) for x in tensors], 0)
        assert (self.host(workspace[plan.workspace :]) == 0xFF).all(), "workspace overrun"
        for (flat, _, _), old in zip(placed, before, strict=True):
            assert self.host(flat).tobytes() == old.tobytes(), "an input was changed"
        for flat, view, _ in results:
            outside = self.host(flat[:GUARD]), self.host(flat[GUARD + view.size :])
            assert np.isnan(np.concatenate(outside)).all(), "a write missed its output"
        return [self.host(view) for _, view, _ in results]

    def qr(self, a, mode="reduced", positive=False, conj=False):
        *batch, m, n = a.shape
        p = m if mode == "complete" else min(m, n)
        shapes = [(*batch, m, p), (*batch, p, n)][mode == "r" :]
        return self.run("qr", [a], shapes, conj, mode=mode, positive=positive)

    def geqrf(self, a):
        return self.run("geqrf", [a], [a.shape, (*a.shape[:-2], min(a.shape[-2:]))])


@functools.cache
def machine(name, dtype):
    """ "emulator" and "gpu" have an H100's or their own limits; "toy" and "sm_86" are cut down."""
    if name in INSTRUCTION_SETS:
        if name not in dict(launcher().instruction_sets()):
            pytest.skip(f"this processor has no {name}")
        return Machine(HostTarget(name), np)
    if name in ("emulator", "toy"):
        return Machine(Emulator() if name == "emulator" else Emulator(toy_limits(dtype)), np)
    cupy = pytest.importorskip("cupy", exc_type=ImportError)
    if not cupy.cuda.is_available():
        pytest.skip("CuPy finds no CUDA device")
    target = CudaTarget(0)
    if name == "sm_86":
        target.limits = target.limits._replace(cluster=1, shared_bytes=99 * 1024)
    return Machine(target, cupy)


def cases(host=(), **shapes):
    """Parameters (machine name, shape), from lists of shapes by machine."""
    shapes |= dict.fromkeys(INSTRUCTION_SETS, host)
    return [
        pytest.param(
            name,
            shape,
            id=f"{name}-{'x'.join(map(str, shape))}",
            marks=[pytest.mark.gpu] if name in ("gpu", "sm_86") else [],
        )
        for name, listed in shapes.items()
        for shape in listed
    ]


def gaussian(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    a = rng.standard_normal(shape)
    return (a + 1j * rng.standard_normal(shape) if "complex" in dtype else a).astype(dtype)


def wide(a):
    return a if a is None else a.astype(np.result_type(a.dtype, np.float64))


def adjoint(a):
    return a.conj().mT


def assert_close(actual, expected, eps_count):
    """Each matrix is within that many eps of the expected one's largest entry."""
    assert actual.shape == expected.shape
    error = np.abs(actual - expected).max(axis=(-2, -1), initial=0)
    size = np.abs(expected).max(axis=(-2, -1), initial=0)
    assert np.all(error <= eps_count * np.finfo(actual.dtype).eps * size), error / size


def assert_passes_gate(a, q, r, mode="reduced"):
    found = gate.errors(a, q, r)
    if max(found) > gate.FLOOR:
        limits = gate.limits(a, mode=mode)
        assert found[0] <= limits[0] and found[1] <= limits[1], (found, limits)
