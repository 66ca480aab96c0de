"""The threads that hold a matrix in their registers for LU."""

import functools
from typing import NamedTuple

from diffqr.core.runtime._kernel import ITEM_SIZE
from diffqr.core.runtime._program import round_up
from diffqr.core.runtime._target import Limits

_ROW_BYTES = 512  # the registers of one thread that hold the matrix
_MOST_THREADS = 256
_INBOX_OFFERS = 16


class Team(NamedTuple):
    """`tr` threads in each of `blocks`, with `rm` rows of `cn` columns each."""

    tr: int
    rm: int
    cn: int
    blocks: int = 1

    @property
    def rows(self) -> int:
        return self.tr * self.rm * self.blocks

    @property
    def threads(self) -> int:
        """Of a block."""
        return self.tr if self.tr >= 32 else 64

    @property
    def teams(self) -> int:
        """In a block."""
        return self.threads // self.tr

    def resident(self, size: int, words: int = 0) -> int:
        """The blocks that a multiprocessor has registers for, given that many more in a thread."""
        registers = size // 4 * (self.rm * (self.cn + 2) + 6) + 2 * self.rm + 26 + words
        return max(1, min(16, 65536 // (self.threads * registers)))

    def shared_bytes(self, size: int) -> int:
        """For the boards of a block, and two integers for each row."""
        row, warps = self.cn * size + 16, max(self.tr // 32, 1)
        offer = row + round_up(3 * size, 16)
        board = self.tr * self.rm * (row + 8) + 2 * warps * offer + 32
        return self.teams * board + (_INBOX_OFFERS * offer if self.blocks > 1 else 0) + 32


# For squares up to each size: threads, and the rows of each. Tuned on an H100.
_SQUARES = {4: (1, 4), 8: (4, 2), 16: (8, 2), 32: (32, 1), 64: (32, 2), 128: (128, 1)}


def _fitted(dtype: str, tr: int, rm: int, cn: int) -> Team:
    """With more threads, if a thread's rows would not fit its registers."""
    while rm > 1 and rm * cn * ITEM_SIZE[dtype] > _ROW_BYTES:
        tr, rm = 2 * tr, rm // 2
    return Team(tr, rm, cn)


def _fits(limits: Limits, dtype: str, team: Team) -> bool:
    size = ITEM_SIZE[dtype]
    return (
        team.rm * team.cn * size <= _ROW_BYTES
        and team.tr * team.rm * team.cn * size <= limits.tile_bytes
        and team.shared_bytes(size) <= limits.shared_bytes
    )


def panel_width(limits: Limits, dtype: str) -> int:
    """Of the widest panel of a larger matrix."""
    return min(limits.panel, _ROW_BYTES // ITEM_SIZE[dtype])


@functools.cache
def squares(limits: Limits, dtype: str) -> list[Team]:
    """The teams for square matrices, smallest first."""
    teams = (_fitted(dtype, tr, rm, size) for size, (tr, rm) in _SQUARES.items())
    return [team for team in teams if _fits(limits, dtype, team)]


@functools.cache
def panels(limits: Limits, dtype: str) -> list[Team]:
    """The teams for tall matrices, lowest first. The tallest ones are narrower."""
    width = panel_width(limits, dtype)
    rm = _fitted(dtype, 1, 2, width).rm
    teams = [Team(tr, rm, width) for tr in (64, 128, _MOST_THREADS) if tr * rm > width]
    teams = [team for team in teams if _fits(limits, dtype, team)] or [Team(64, 1, width)]
    top = teams[-1]
    teams += [top._replace(blocks=blocks) for blocks in (2, 4, 8) if blocks <= limits.cluster]
    top = teams[-1]
    narrower = (top._replace(rm=top.rm * by, cn=top.cn // by) for by in (2, 4) if top.cn >= 8 * by)
    return teams + [team for team in narrower if _fits(limits, dtype, team)]


def choose(limits: Limits, dtype: str, m: int, n: int, whole: bool = True) -> Team | None:
    """The smallest team that holds an m x n matrix, or a panel of one, if any does."""
    teams = [*squares(limits, dtype), *panels(limits, dtype)]
    teams = [team for team in teams if whole or team.teams == 1]
    holding = (team for team in teams if team.rows >= m and team.cn >= n)
    return min(holding, key=lambda team: team.rows * team.cn, default=None)
