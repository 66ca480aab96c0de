"""A = C C^H, on chip or by panels. An upper factor is the lower one of the transposed views."""

import functools

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm, triangular
from diffqr.core.cuda.cholesky import steps
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View

_STRETCH = 32  # panels, for a few matrices; 16 was 3% to 9% slower at n = 4096 on an H100
_DEPTH = 8  # panels in one product


def cholesky(program: Program, a: View, c: View, *, upper: bool) -> None:
    if upper:
        a, c = a.T, c.T
    width = steps.width(program.limits, program.dtype)
    if a.rows > width:
        many = program.batch * a.rows // width > 2 * program.limits.multiprocessors
        (_Many if many else _Few)(program, a, c).write()
    elif not a.empty:
        steps.factor(program, c, a)


class _Blocked:
    """The way from `a` to `c` by panels. Each passes a failure on to the next."""

    def __init__(self, program: Program, a: View, c: View) -> None:
        self.program, self.a, self.c, self.n = program, a, c, a.rows
        self.width = steps.width(program.limits, program.dtype)

    def update(self, start: int, stop: int, first: int, end: int) -> None:
        """Subtract the terms of columns `start` to `stop` from the columns `first` to `end`."""
        # In a damped matrix of low rank the first terms make up nearly all of a sum, and each later
        # addition is rounded at that size. So a product may round only about a hundred times.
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


class _Many(_Blocked):
    """Where one panel fills the device. It takes all its updates at once, which moves the least."""

    def write(self) -> None:
        program, c = self.program, self.c
        for j in range(0, self.n, self.width):
            end, source = j + self.width, c if j else self.a
            own, below = slice(j, end), slice(end, None)
            self.update(0, j, j, end)
            steps.factor(program, c[own, own], source[own, own])
            maps.copy(program, c[own, below], None)
            triangular.solve_right(
                program, c[below, own], c[own, own].H, source[below, own], upper=True
            )
        steps.finish(program, c, None)


class _Few(_Blocked):
    """Where latency counts. A panel is one kernel, and updates the others of its stretch.

    Many blocks read a panel's diagonal block. Where that lies in C, its factor waits in `blocks`.
    """

    def write(self) -> None:
        program, width, n = self.program, self.width, self.n
        self.blocks = program.scratch(n, width)
        for first in range(0, n, _STRETCH * width):
            end = min(first + _STRETCH * width, n)
            self.update(0, first, first, end)
            self._panel(first)
            for j in range(first + width, end, width):
                after = min(j + width, end)
                work = program.batch * (n - after) * (end - after) * width
                if work < program.limits.overlap_work:
                    self.update(j - width, j, j, end)
                    self._panel(j)
                else:  # the panel starts first, since it would wait long for room
                    self.update(j - width, j, j, after)
                    rest = functools.partial(self.update, j - width, j, after, end)
                    program.overlap(functools.partial(self._panel, j), rest)
        steps.finish(program, self.c, self.blocks)

    def _diagonal(self, j: int) -> View:
        """Where the factor of the diagonal block from column `j` on goes."""
        end = j + self.width
        if j == 0 or end >= self.n:
            return self.c[j:end, j:end]
        return self.blocks[j:end, :] if self.c.by_rows else self.blocks[j:end, :].T

    def _panel(self, j: int) -> None:
        c, end, out = self.c, j + self.width, self._diagonal(j)
        a, previous = (c if j else self.a)[j:, j:end], self._diagonal(j - self.width) if j else None
        if end >= self.n:
            steps.factor(self.program, out, a, previous)
        else:
            steps.factor_panel(self.program, out, c[end:, j:end], c[j:end, end:], a, previous)
