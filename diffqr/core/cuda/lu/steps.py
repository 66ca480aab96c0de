"""The launches that factor a panel, and that carry its exchanges to the columns beside it."""

import functools
from collections.abc import Iterator

from diffqr.core.cuda.lu import teams
from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel, instance
from diffqr.core.runtime._program import Program, ceil_div, power_of_two, round_up
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# Of a panel that is too tall for any team. Each column costs a pass over the panel, so the wider
# one serves only while a pass takes no longer than a launch.
_TALL_WIDTHS, _QUICK_PASS_BYTES = (8, 32), 2**22
_TALL_ENTRIES = 2048  # that a block has in flight
_EXCHANGE_THREADS = 64


@functools.cache
def _panel_kernel(dtype: str, team: teams.Team) -> Kernel:
    size = ITEM_SIZE[dtype]
    shape = team.tr, team.rm, team.cn, team.threads, team.resident(size), team.blocks > 1
    name = instance("Panel", dtype, *shape)
    return Kernel("lu/panel.cuh", name, team.threads, team.shared_bytes(size), team.blocks)


def _tall_kernel(dtype: str, columns: int) -> Kernel:
    width = next(width for width in _TALL_WIDTHS if width >= columns)
    return Kernel("lu/tall.cuh", instance("TallStep", dtype, width), 256, 256)


def _spoil_kernel(dtype: str) -> Kernel:
    return Kernel("lu/growth.cuh", instance("Spoil", dtype), 256, 64)


@functools.cache
def _exchange_kernel(dtype: str, width: int) -> Kernel:
    size, width = ITEM_SIZE[dtype], max(width, 16)
    resident = min(16, 65536 // (_EXCHANGE_THREADS * (width * size * 3 // 8 + 32)))
    name = instance("Exchange", dtype, width, _EXCHANGE_THREADS, resident)
    shared = (width + 1) * (width * size + 16) + 16 * width
    return Kernel("lu/exchange.cuh", name, _EXCHANGE_THREADS, shared)


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    for team in *teams.squares(limits, dtype), *teams.panels(limits, dtype):
        yield _panel_kernel(dtype, team)
    yield from (_tall_kernel(dtype, width) for width in _TALL_WIDTHS)
    yield _spoil_kernel(dtype)
    yield _exchange_kernel(dtype, teams.panel_width(limits, dtype))


def factor_on_chip(
    program: Program,
    team: teams.Team,
    a: View,
    lu: View,
    order: View,
    moves: View | None = None,
    fresh: bool = True,
) -> None:
    """`order` is permuted along with the rows, and starts as the identity if `fresh`."""
    program.launch(
        _panel_kernel(program.dtype, team),
        ceil_div(program.batch, team.teams) * team.blocks,
        *(a, lu, order, moves, program.batch, a.rows, a.columns, team.blocks, fresh),
    )


def tall_width(program: Program, rows: int) -> int:
    narrow, wide = _TALL_WIDTHS
    return wide if program.batch * rows * wide * program.item_size <= _QUICK_PASS_BYTES else narrow


def factor_tall(program: Program, a: View, order: View, moves: View, fresh: bool) -> None:
    """The same in place, for at most `tall_width` columns."""
    wanted = ceil_div(4 * program.limits.multiprocessors, program.batch)
    in_flight = _TALL_ENTRIES // max(power_of_two(a.columns), _TALL_WIDTHS[0])
    height = round_up(ceil_div(a.rows, wanted), in_flight)
    parts = ceil_div(a.rows, height)
    with program.scope():
        offers = program.scratch(2 * (parts + 1), a.columns)
        places = program.scratch(2, parts, "int32")
        for j in range(-1, a.columns):
            program.launch(
                _tall_kernel(program.dtype, a.columns),
                program.batch * parts,
                *(a, offers, order, places, moves, a.rows, a.columns, j, parts, height, fresh),
            )


def start_order(program: Program, order: View) -> None:
    """The order of a matrix without columns."""
    if not order.empty:
        sizes = order.columns, 0, -1, 1, order.columns, True
        arguments = None, None, order, None, None, *sizes
        program.launch(_tall_kernel(program.dtype, 0), program.batch, *arguments)


def spoil(program: Program, lu: View) -> None:
    """Fill with NaN the factors of each matrix that was not finite."""
    program.launch(_spoil_kernel(program.dtype), program.batch, lu, lu.rows, lu.columns)


def exchange(program: Program, moves: View, left: View, right: View, top: View | None) -> None:
    """Move the rows of `left` and `right` as a panel's did.

    Given the `top` square of that panel, the first rows of `right` then become those of U.
    """
    kernel = _exchange_kernel(program.dtype, teams.panel_width(program.limits, program.dtype))
    left_tiles = ceil_div(left.columns, kernel.threads)
    tiles = left_tiles + ceil_div(right.columns, kernel.threads)
    sizes = moves.columns, left.columns, right.columns, left_tiles, tiles
    program.launch(kernel, program.batch * tiles, left, right, top, moves, *sizes)
