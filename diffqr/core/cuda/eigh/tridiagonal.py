"""Eigenvalues and vectors of real symmetric tridiagonal matrices."""

import math
from collections.abc import Iterator

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.eigh.reduction import Tridiagonal
from diffqr.core.runtime._kernel import ITEM_SIZE, REAL_PART, Kernel, instance
from diffqr.core.runtime._program import WORKSPACE, Program, ceil_div, power_of_two, round_up
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

_LEAF = 32
_THREADS = 64
_NODE_WORDS = 12
_BUSY = 512  # threads that keep a multiprocessor busy
_LONGEST_SUM = 128  # terms for one lane
_LINK_WORDS = {"Deflate": 2, "Roots": 0, "Settle": 0, "Vectors": 6}  # for each thread, on chip


def _leaves_kernel(real: str) -> Kernel:
    shared = _LEAF * ((_LEAF + _NODE_WORDS + 1) * ITEM_SIZE[real] + 16)
    return Kernel("eigh/divide.cuh", instance("Leaves", real), _LEAF, shared)


def _level_kernel(real: str, name: str) -> Kernel:
    shared = _THREADS * _LINK_WORDS[name] * ITEM_SIZE[real]
    return Kernel("eigh/divide.cuh", instance(name, real), _THREADS, shared)


def _bisect_kernel(real: str) -> Kernel:
    return Kernel("eigh/bisect.cuh", instance("Bisect", real), _THREADS)


def value_kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    yield _bisect_kernel(REAL_PART.get(dtype, dtype))


def vector_kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    real = REAL_PART.get(dtype, dtype)
    yield _leaves_kernel(real)
    yield from (_level_kernel(real, name) for name in _LINK_WORDS)
    yield from gemm.kernels(limits, real)
    yield maps.map_kernel(real, "SumPieces")


def _idle_lanes(program: Program, n: int) -> int:
    """How many lanes each eigenvalue can have before the device is full."""
    return min(
        32, power_of_two(ceil_div(program.limits.multiprocessors * _BUSY, program.batch * n))
    )


def values(program: Program, t: Tridiagonal, w: View) -> None:
    """The eigenvalues, ascending and with their unit."""
    n = w.columns
    lanes = _idle_lanes(program, n)
    rounds = math.ceil(8 * ITEM_SIZE[program.real] / math.log2(lanes + 1))
    blocks = ceil_div(program.batch * n * lanes, _THREADS)
    program.launch(_bisect_kernel(program.real), blocks, *t, w, program.batch, n, lanes, rounds)


def vectors(program: Program, t: Tridiagonal, w: View, z: View) -> None:
    """The eigenvalues, ascending and without their unit, and the real vectors `z`."""
    n, batch, real = w.columns, program.batch, program.real
    pieces = power_of_two(ceil_div(n, min(_LEAF, program.limits.panel)))
    length = round_up(ceil_div(n, pieces), 4) if pieces > 1 else n
    half = pieces * length // 2

    def stack(offset: int, side: int) -> View:
        pitch = round_up(side, 4)
        return View(WORKSPACE, offset, side, side, side * pitch, pitch, 1, dtype=real)

    with program.scope():
        q = z
        if pieces > 1:
            # The levels' vectors take turns in two places. The last U, the largest, covers one.
            places = [program.reserve(batch * 2 * half**2, real)]
            nodes = program.scratch(1, _NODE_WORDS * round_up(n, 2), real)
            u_place = program.reserve(batch * max(n * round_up(n, 4), 3 * half**2), real)
            places.append(u_place + batch * 2 * half**2)
            q = stack(places[pieces.bit_length() % 2], length)
        span = power_of_two(length)
        blocks = ceil_div(batch * pieces * span, _LEAF)
        arguments = t.d, t.e, w, t.unit, q, batch, n, pieces, length, span
        program.launch(_leaves_kernel(real), blocks, *arguments)
        while pieces > 1:
            pieces, length = pieces // 2, 2 * length
            u = stack(u_place, length if pieces > 1 else n)
            _merge(program, (t.e, w, t.unit, q, u, nodes), pieces, length)
            if pieces > 1:
                old, q = q, stack(places[pieces.bit_length() % 2], length)
                with program.regrouped(batch * pieces * 2, real):
                    gemm.multiply(program, _halves(q), old, _halves(u))
            else:
                with program.regrouped(batch, real):
                    for side in range(2):
                        rows = slice(side * half, (side + 1) * half)
                        size = z[rows, :].rows
                        old = q.from_matrix(side).replace(batch_stride=2 * q.batch_stride)
                        gemm.multiply(program, z[rows, :], old[:size, :size], u[rows, :])


def _halves(stack: View) -> View:
    """The upper and lower half of each square, as a stack twice as long."""
    return stack.replace(rows=stack.rows // 2, batch_stride=stack.batch_stride // 2)


def _merge(program: Program, views: tuple[View, ...], pieces: int, length: int) -> None:
    n = views[1].columns
    lanes = max(min(_idle_lanes(program, n), length // 8), length // _LONGEST_SUM, 1)
    lanes = min(32, power_of_two(lanes))
    shared = ceil_div(length * lanes, _THREADS)
    bands = {"Deflate": 1, "Roots": shared, "Settle": shared, "Vectors": ceil_div(length, _THREADS)}
    for name, count in bands.items():
        kernel, blocks = _level_kernel(program.real, name), program.batch * pieces * count
        program.launch(kernel, blocks, *views, n, pieces, length, count, lanes)
