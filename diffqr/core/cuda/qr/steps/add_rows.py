"""Folding a few rows into a triangle."""

from collections.abc import Iterator

from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel, instance
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

_ROWS = (4, 16)
_THREADS = (32, 256)
MOST_ROWS = _ROWS[-1]


def _kernel(dtype: str, rows: int, threads: int) -> Kernel:
    name = instance("AddRows", dtype, rows, threads)
    return Kernel("qr/add_rows.cuh", name, threads, 2 * (rows + 2) * ITEM_SIZE[dtype])


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    return (_kernel(dtype, rows, threads) for rows in _ROWS for threads in _THREADS)


def launch(program: Program, out: View, r: View, u: View, positive: bool) -> None:
    """Write the R of the square `r` over at most `MOST_ROWS` rows `u`. `out` may be `r`."""
    n = r.columns
    rows = next(rows for rows in _ROWS if rows >= u.rows)
    threads = _THREADS[n > 2 * _THREADS[0]]
    with program.scope():
        saved = program.scratch(n, rows + 2) if n > threads else None
        kernel = _kernel(program.dtype, rows, threads)
        program.launch(kernel, program.batch, r, u, out, saved, n, u.rows, positive)
