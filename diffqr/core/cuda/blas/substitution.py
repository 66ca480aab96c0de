"""Substitution with a triangle that fits on chip."""

from collections.abc import Iterator

from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel, instance
from diffqr.core.runtime._program import Program, ceil_div
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# For each size of triangle: threads down and across, and the rows of one thread. Tuned on an H100.
_TEAMS = {8: (2, 4, 4), 16: (4, 4, 4), 32: (8, 8, 4), 64: (32, 8, 2)}
# A thread can hold a whole row of up to these many entries and bytes. That needs no shuffle, and
# pays unless neighbouring threads would then read far apart.
_WHOLE_ROW, _WHOLE_ROW_BYTES = 32, 256


def _choose(dtype: str, n: int, whole_rows: bool) -> tuple[Kernel, int]:
    """The kernel, and the rows that one of its teams solves."""
    size = next(size for size in _TEAMS if size >= n)
    fits = size <= _WHOLE_ROW and size * ITEM_SIZE[dtype] <= _WHOLE_ROW_BYTES
    tr, tc, rm = (size, 1, 1) if whole_rows and fits else _TEAMS[size]
    threads = max(tr * tc, 64)
    teams = threads // (tr * tc)
    name = instance("Solve", dtype, tr, rm, tc, size // tc, threads)
    shared = teams * size * ((size + 1) * ITEM_SIZE[dtype] + 16)
    return Kernel("blas/solve.cuh", name, threads, shared, teams=teams), tr * rm


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    return (_choose(dtype, size, whole)[0] for size in _TEAMS for whole in (False, True))


def launch(
    program: Program, x: View, t: View, s: View, *, upper: bool, inverse: View | None, unit: bool
) -> None:
    """Solve X T = S. The row `inverse`, if given, stands for the reciprocals of T's diagonal."""
    if upper:  # reversing both axes makes it lower
        x, t, s, inverse = x[:, ::-1], t[::-1, ::-1], s[:, ::-1], inverse and inverse[:, ::-1]
    kernel, rows = _choose(program.dtype, t.rows, s.rows == 1 or abs(s.row_stride) == 1)
    tiles = ceil_div(x.rows, rows)
    count = program.batch * tiles
    blocks = ceil_div(count, kernel.teams)
    program.launch(kernel, blocks, t.H, s, inverse, x, count, tiles, x.rows, t.rows, unit)
