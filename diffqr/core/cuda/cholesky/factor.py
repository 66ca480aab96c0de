"""A = C C^H, on chip or by panels. An upper factor is the lower one of the transposed views."""

import functools

from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.cholesky import steps
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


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

    Many blocks read a panel's diagonal block, so its factor waits in `blocks` until the end.
    """

    def __init__(self, program: Program, a: View, c: View) -> None:
        self.program, self.a, self.c, self.n = program, a, c, a.rows
        self.width = steps.width(program.limits, program.dtype)
        shape = self.n, self.width
        self.blocks = program.scratch(*shape) if c.by_rows else program.scratch(*shape[::-1]).T

    def write(self) -> None:
        # Deep products move the least memory, if one panel has the tiles to fill the device.
        tiles = self.program.batch * self.n // self.width
        stretch = self.width * max(4 * self.program.limits.multiprocessors // tiles, 1)
        for first in range(0, self.n, stretch):
            end = min(first + stretch, self.n)
            if first:
                self._update(0, first, first, end)
            self._panel(first)
            for j in range(first + self.width, end, self.width):
                after = min(j + self.width, end)
                urgent = functools.partial(self._next_panel, j, after)
                background = functools.partial(self._update, j - self.width, j, after, end)
                if after < end:
                    self.program.overlap(urgent, background)
                else:
                    urgent(), background()
        steps.finish(self.program, self.c, self.blocks)

    def _update(self, start: int, stop: int, first: int, end: int) -> None:
        """Subtract the terms of columns `start` to `stop` from the columns `first` to `end`."""
        c, source = self.c, self.c if start else self.a
        gemm.multiply(
            self.program,
            *(c[first:, first:end], c[first:, start:stop], c[first:end, start:stop].H),
            plus=source[first:, first:end],
            negate=True,
            lower_out=True,
        )

    def _next_panel(self, j: int, end: int) -> None:
        self._update(j - self.width, j, j, end)
        self._panel(j)

    def _panel(self, j: int) -> None:
        end = min(j + self.width, self.n)
        steps.factor_panel(
            self.program,
            *(self.blocks[j:end, : end - j], self.c[end:, j:end]),
            (self.c if j else self.a)[j:, j:end],
            self.blocks[j - 1 :, :] if j else None,
        )
