"""A = C C^H, on chip or by panels. An upper factor is the lower one of the transposed views."""

import functools

from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.cholesky import steps
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View

_STRETCH = 32  # panels, for a few matrices; 16 was 3% to 9% slower at n = 4096 on an H100
_DEPTH = 8  # panels in one product


def cholesky(program: Program, a: View, c: View, *, upper: bool) -> None:
    if upper:
        a, c = a.T, c.T
    if a.rows > steps.width(program.limits, program.dtype):
        _Blocked(program, a, c).write()
    elif not a.empty:
        steps.factor(program, c, a)


class _Blocked:
    """Columns go in stretches of panels. A stretch takes the updates of all earlier ones in one
    deep product, and within it each panel updates those to its right.

    Many blocks read a panel's diagonal block. Where that lies in C, its factor waits in `blocks`.
    """

    def __init__(self, program: Program, a: View, c: View) -> None:
        self.program, self.a, self.c, self.n = program, a, c, a.rows
        self.width = steps.width(program.limits, program.dtype)
        self.blocks = program.scratch(self.n, self.width)

    def write(self) -> None:
        program, width, n = self.program, self.width, self.n
        # Deep products move the least memory, if one panel has the tiles to fill the device.
        many = program.batch * n // width > 2 * program.limits.multiprocessors
        stretch = width if many else _STRETCH * width
        for first in range(0, n, stretch):
            end = min(first + stretch, n)
            if first:
                self._update(0, first, first, end)
            self._panel(first)
            for j in range(first + width, end, width):
                after = min(j + width, end)
                work = program.batch * (n - after) * (end - after) * width
                if work < program.limits.overlap_work:
                    self._update(j - width, j, j, end)
                    self._panel(j)
                else:  # the panel starts first, since it would wait long for room
                    self._update(j - width, j, j, after)
                    rest = functools.partial(self._update, j - width, j, after, end)
                    program.overlap(functools.partial(self._panel, j), rest)
        steps.finish(program, self.c if self.c.by_rows else self.c.T, self.blocks)

    def _update(self, start: int, stop: int, first: int, end: int) -> None:
        """Subtract the terms of columns `start` to `stop` from the columns `first` to `end`."""
        # In a damped matrix of low rank the first terms make up nearly all of a sum, and each later
        # addition is rounded at that size. So no product may have many more than a hundred.
        c, depth = self.c, _DEPTH * self.width
        for k in range(start, stop, depth):
            terms = c[:, k : min(k + depth, stop)]
            gemm.multiply(
                self.program,
                *(c[first:, first:end], terms[first:, :], terms[first:end, :].H),
                plus=(c if k else self.a)[first:, first:end],
                negate=True,
                lower_out=True,
                short_sums=self.program.real == "float64" and terms.columns > self.width,
            )

    def _diagonal(self, j: int) -> View:
        """Where the factor of the diagonal block from column `j` on goes."""
        end = j + self.width
        if j == 0 or end >= self.n:
            return self.c[j:end, j:end]
        return self.blocks[j:end, :] if self.c.by_rows else self.blocks[j:end, :].T

    def _panel(self, j: int) -> None:
        c, end, out = self.c, j + self.width, self._diagonal(j)
        a, previous = (
            (c[j:, j:end], self._diagonal(j - self.width)) if j else (self.a[:, :end], None)
        )
        if end >= self.n:
            steps.factor(self.program, out, a, previous)
        else:
            steps.factor_panel(self.program, out, c[end:, j:end], c[j:end, end:], a, previous)
