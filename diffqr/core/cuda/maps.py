"""Elementwise steps."""

from collections.abc import Iterator
from typing import NamedTuple

from diffqr.core.runtime._kernel import ITEM_SIZE, REAL_PART, Kernel, instance
from diffqr.core.runtime._program import Argument, Program, ceil_div, power_of_two
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

_THREADS = 256
# Each rule's `repeats`: the rows that one thread takes.
_RULES = {
    "Assemble": 8,
    "Copy": 8,
    "Gather": 1,
    "InversePivots": 1,
    "Lower": 8,
    "SkewFromLower": 8,
    "Signs": 8,
    "Skew": 8,
    "SumPieces": 1,
    "UnitLower": 8,
}
_GATHER_AXES = 48
_SAME_SIZE = {"int32": "float32", "int64": "float64"}  # Gather moves their bits unchanged
_BAND = 8  # rows and columns for a block of Maxima


class DiagonalBlocks(NamedTuple):
    """The diagonal blocks of R's first `rows` rows, stacked."""

    blocks: View | None = None
    width: int = 1
    rows: int = 0
    positive: bool = False


def map_kernel(dtype: str, rule: str, header: str = "common/map.cuh") -> Kernel:
    dtype = _SAME_SIZE.get(dtype, dtype)
    return Kernel(header, instance("Map", dtype, instance(rule, dtype)), _THREADS)


def _maxima_kernel(dtype: str) -> Kernel:
    return Kernel("qr/pivots.cuh", instance("Maxima", dtype), _THREADS, _BAND**2 * ITEM_SIZE[dtype])


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    yield _maxima_kernel(dtype)
    yield from (map_kernel(dtype, rule) for rule in _RULES)
    yield map_kernel(REAL_PART.get(dtype, dtype), "SumPieces")
    yield from (map_kernel(real, "Gather") for real in _SAME_SIZE.values())


def _map(
    program: Program, rule: str, out: View, *arguments: Argument, crosswise: bool = False
) -> None:
    kernel = map_kernel(out.dtype or program.dtype, rule)
    launch(program, kernel, _RULES[rule], out, *arguments, crosswise=crosswise)


def launch(
    program: Program,
    kernel: Kernel,
    repeats: int,
    out: View,
    *arguments: Argument,
    crosswise: bool = False,
) -> None:
    """`crosswise` says that the rule also reads down columns, which a narrow tile serves."""
    if out.empty:
        return
    widest = 16 if crosswise else _THREADS if out.rows == 1 else 64
    width = min(widest, power_of_two(out.columns))
    row_tiles = ceil_div(out.rows, _THREADS // width * repeats)
    column_tiles = ceil_div(out.columns, width)
    program.launch(
        kernel,
        program.batch * row_tiles * column_tiles,
        *(out, out.rows, out.columns, width.bit_length() - 1, row_tiles, column_tiles, *arguments),
    )


def copy(program: Program, out: View, source: View | None, plus: View | None = None) -> None:
    """out = source + plus, where None is zero."""
    if not out.by_rows:
        out, source, plus = out.T, source and source.T, plus and plus.T
    crosswise = any(v and not v.by_rows for v in (source, plus))
    _map(program, "Copy", out, source, plus, crosswise=crosswise)


def lower(program: Program, out: View, source: View, scale: float) -> None:
    """out = scale tril(source)."""
    if flipped := not out.by_rows:
        out, source = out.T, source.T
    _map(program, "Lower", out, source, scale, flipped, crosswise=not source.by_rows)


def sum_pieces(program: Program, out: View, source: View, pieces: int) -> None:
    _map(program, "SumPieces", out, source, pieces)


def unit_lower(program: Program, out: View, packed: View) -> None:
    _map(program, "UnitLower", out, packed, crosswise=not packed.by_rows)


def identity(program: Program, out: View, signs: DiagonalBlocks | None = None) -> None:
    _map(program, "Signs", out, *(signs or DiagonalBlocks()))


def assemble(program: Program, r: View, work: View, diagonal: DiagonalBlocks, packed: bool) -> None:
    _map(program, "Assemble", r, work, *diagonal, packed)


def skew(program: Program, out: View, m: View, *, accumulate: bool) -> None:
    """out (+)= low(M^H - M)."""
    _map(program, "Skew", out, m, accumulate, crosswise=True)


def skew_from_lower(program: Program, out: View, c: View, *, relative: bool) -> None:
    """out = low(C) - low(C)^H, less C if `relative`. Zeros pad C to a square."""
    _map(program, "SkewFromLower", out, c, c.columns, relative, crosswise=True)


def inverse_pivots(program: Program, q: View, r: View, tolerances: tuple[float, float]) -> View:
    """A row of 1 / conj(R_jj), with zeros at the pivots that rtol and cutoff make dead."""
    k = min(r.rows, r.columns)
    inverse, maxima, bands = program.scratch(1, k), program.scratch(2, k), ceil_div(k, _BAND)
    kernel = _maxima_kernel(program.dtype)
    program.launch(kernel, program.batch * bands, r, maxima, bands, k, r.columns)
    _map(program, "InversePivots", inverse, q, r, maxima, k, *tolerances)
    return inverse


def gather(program: Program, out: View, source: View, axes: list[tuple[int, int]]) -> None:
    """Copy a whole tensor with these (size, stride) axes, outermost first, to dense `out`."""
    batch, program.batch = program.batch, 1
    flat = out.replace(rows=1, columns=batch * out.rows * out.columns)
    words = [word for axis in reversed(axes) for word in axis]
    words += [0] * (2 * _GATHER_AXES - len(words))
    _map(program, "Gather", flat, source.replace(column_stride=1), len(axes), *words)
    program.batch = batch
