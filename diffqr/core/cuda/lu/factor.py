"""LU with partial pivoting, of any size."""

import functools

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.blas.triangular import solve_triangular
from diffqr.core.cuda.lu import steps, teams
from diffqr.core.runtime._program import Program, power_of_two
from diffqr.core.runtime._view import View


def lu_factor(program: Program, a: View, lu: View, order: View) -> None:
    """a[order] = L U, packed in `lu`."""
    team = teams.choose(program.limits, program.dtype, a.rows, a.columns)
    if team:
        return steps.factor_on_chip(program, team, a, lu, order)
    if a.rows >= 2**31:
        raise ValueError(f"lu_factor: on a GPU, x must have under 2^31 rows, got {a.rows}.")
    if a.empty:
        return steps.start_order(program, order)
    with program.scope():
        factor_in_blocks(program, a, lu, order)
    steps.spoil(program, lu)


def factor_in_blocks(program: Program, a: View, lu: View, order: View) -> View:
    """The same, for any size. Returns a row of scratch that adds up to the count of exchanges."""
    moves = program.scratch(3, min(a.rows, a.columns), "int32")
    team = teams.choose(program.limits, program.dtype, a.rows, a.columns, whole=False)
    if team and a.rows >= a.columns:
        steps.factor_on_chip(program, team, a, lu, order, moves)
    else:
        maps.copy(program, lu, a)
        _Blocked(program, lu, order, moves).factor()
    return moves[2:, :]


class _Blocked:
    """Factors `a` in place. A block of columns updates all that is to its right in one product.

    Within a block, halves do the same to each other, down to panels that one step factors.
    """

    def __init__(self, program: Program, a: View, order: View, moves: View) -> None:
        self.program, self.a, self.order, self.moves = program, a, order, moves
        self.k = min(a.rows, a.columns)
        self.width = teams.panel_width(program.limits, program.dtype)

    def factor(self) -> None:
        program, m, n = self.program, self.a.rows, self.a.columns
        limits = program.limits
        has_room = program.batch <= limits.multiprocessors  # beside the blocks of a panel
        panels: list[range] = []
        block = self._block_from(0)
        self._factor_block(block, panels)
        while block:
            self._finish_rows(panels, range(block.start), range(block.stop, n))
            panels.clear()
            following = self._block_from(block.stop)
            factor_following = functools.partial(self._factor_block, following, panels)
            far = range(following.stop, n)
            work = program.batch * (m - block.stop) * len(far) * len(block)
            if following and has_room and work >= limits.overlap_work:
                self._update(block, following)
                program.overlap(factor_following, functools.partial(self._update, block, far))
            elif following:
                self._update(block, range(block.stop, n))
                factor_following()
            block = following

    def _block_from(self, start: int) -> range:
        """A wider block takes more launches, and saves passes over the rest of the matrix.

        On an H200 that does not pay at 64 MiB. From 256 MiB on, a pass outlasts a panel.
        """
        limits = self.program.limits
        rest = (self.k - start) ** 2 * self.program.item_size
        least = 64 * limits.double_panels**2
        width = limits.panel * (4 if rest >= 4 * least else 2 if rest >= least else 1)
        return range(start, min(start + width, self.k))

    def _factor_block(self, block: range, panels: list[range]) -> None:
        """Factor these columns, with no regard for others, and add their panels to the list."""
        program, start = self.program, block.start
        part = self.a[start:, start : block.stop]
        places = self.order[:, start:], self.moves[:, start : block.stop], start == 0
        team = teams.choose(program.limits, program.dtype, part.rows, part.columns, whole=False)
        if team and len(block) <= self.width:
            steps.factor_on_chip(program, team, part, part, *places)
            return panels.append(block)
        too_tall = not teams.choose(program.limits, program.dtype, part.rows, 1)
        if too_tall and len(block) <= min(self.width, steps.tall_width(program, part.rows)):
            steps.factor_tall(program, part, *places)
            return panels.append(block)
        middle = power_of_two(len(block)) // 2
        head, tail, count = block[:middle], block[middle:], len(panels)
        self._factor_block(head, panels)
        self._finish_rows(panels[count:], range(0), tail)
        self._update(head, tail)
        count = len(panels)
        self._factor_block(tail, panels)
        self._finish_rows(panels[count:], head, range(0))

    def _finish_rows(self, panels: list[range], left: range, right: range) -> None:
        """Carry the exchanges of these adjacent panels to both sides, and make their rows of U."""
        a, rows = self.a, slice(panels[0].start, panels[-1].stop)
        top, alone = a[rows, rows], len(panels) == 1
        for panel in panels:
            before, after = (a[panel.start :, side.start : side.stop] for side in (left, right))
            moves = self.moves[:, panel.start : panel.stop]
            steps.exchange(self.program, moves, before, after, top if alone else None)
        if not alone:
            u = a[rows, right.start : right.stop]
            solve_triangular(self.program, top, u, u, unit_diagonal=True, upper=False, left=True)

    def _update(self, block: range, columns: range) -> None:
        """Subtract the product of the block's L and U from these columns, below the block."""
        a, inner = self.a, slice(block.start, block.stop)
        below, across = slice(block.stop, None), slice(columns.start, columns.stop)
        rest = a[below, across]
        gemm.multiply(self.program, rest, a[below, inner], a[inner, across], plus=rest, negate=True)
