"""Matrix products, by the tensor-core kernel or by cuBLAS."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from diffqr.core.cuda import maps
from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel, instance
from diffqr.core.runtime._program import WORKSPACE, Pointer, Program, ceil_div, round_up
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int
    resident: int  # blocks on one multiprocessor
    run: int = 0  # terms that are summed by themselves; 0 for all


# For narrow results, and for all others. Tuned on an H100.
_TILINGS: dict[str, tuple[Tiling, ...]] = {
    "float32": (Tiling(32, 32, 32, 16, 16, 3, 5), Tiling(64, 64, 32, 32, 32, 3, 3)),
    "float64": (Tiling(32, 32, 16, 16, 16, 3, 6), Tiling(64, 64, 16, 32, 32, 3, 3)),
    "complex64": (Tiling(32, 32, 16, 16, 16, 3, 4), Tiling(64, 64, 16, 32, 16, 3, 1)),
    "complex128": (Tiling(32, 32, 16, 16, 16, 3, 3), Tiling(64, 64, 8, 32, 16, 3, 2)),
}
# The same for short sums, with registers for a second level. Single precision always has one.
_SHORT_TILINGS: dict[str, tuple[Tiling, ...]] = _TILINGS | {
    "float64": (Tiling(32, 32, 16, 16, 16, 3, 5, 16), Tiling(64, 64, 16, 32, 32, 3, 2, 32)),
    "complex128": tuple(tiling._replace(run=8) for tiling in _TILINGS["complex128"]),
}
_LEAST_PIECE = 128  # of a split sum
_LONGEST_SUM = 4096  # rounding grows with the length of one running sum
_SHORT_SUM = 1024  # equal terms leave 50 eps, which is under the default threshold of the rank
_BLAS_SUM = 512  # real terms; cuBLAS adds all of a call's into one running sum
_BLAS_WORKSPACE = 4 * 2**20


@functools.cache
def _kernel(dtype: str, tiling: Tiling, depth_a: bool, depth_b: bool) -> Kernel:
    size = ITEM_SIZE[dtype]
    slabs = (
        side * (tiling.depth + 4) * size if fastest else tiling.depth * (side * size + 32)
        for side, fastest in ((tiling.rows, depth_a), (tiling.columns, depth_b))
    )
    warps = tiling.rows // tiling.warp_rows * (tiling.columns // tiling.warp_columns)
    name = instance("Gemm", dtype, *tiling, depth_a, depth_b)
    return Kernel("blas/gemm.cuh", name, 32 * warps, tiling.stages * sum(slabs))


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    tilings = dict.fromkeys(_TILINGS[dtype] + _SHORT_TILINGS[dtype])
    for choice in itertools.product(tilings, (False, True), (False, True)):
        yield _kernel(dtype, *choice)


def multiply(
    program: Program,
    out: View,
    a: View,
    b: View,
    *,
    plus: View | None = None,
    negate: bool = False,
    lower_b: bool = False,
    lower_out: bool = False,
    short_sums: bool = False,
) -> None:
    """out = plus + a b, or plus - a b. `lower_b` promises zeros above the diagonal of b.

    With `lower_out`, an entry above the diagonal of `out` is either computed or left alone.
    `short_sums` avoids long running sums, cuBLAS's among them. If their terms are equal, all the
    roundings lean one way.
    """
    if out.empty:
        return
    if a.columns == 0:
        return maps.copy(program, out, plus)
    triangle = int(lower_out)
    if not out.by_rows:
        out, a, b, plus, lower_b, triangle = out.T, b.T, a.T, plus and plus.T, False, -triangle
    skips_much = lower_b or (
        lower_out and max(out.rows, out.columns) < 2 * min(out.rows, out.columns)
    )
    if not (skips_much or short_sums) and _try_blas(program, out, a, b, plus, negate):
        return
    narrow, wide = (_SHORT_TILINGS if short_sums else _TILINGS)[program.dtype]
    enough = program.limits.multiprocessors
    long_sum = plus is None and not lower_b and a.columns >= 2 * _LEAST_PIECE
    most_pieces = a.columns // _LEAST_PIECE if long_sum else 1
    few = _tiles(program, out, wide) * most_pieces < enough
    tiling = narrow if few or min(out.rows, out.columns) <= narrow.rows else wide
    longest = _SHORT_SUM if short_sums else _LONGEST_SUM
    pieces = max(2 * enough // _tiles(program, out, tiling), ceil_div(a.columns, longest))
    if min(pieces, most_pieces) <= 1:
        return _launch(
            program, tiling, out, a, b, plus=plus, negate=negate, lower_b=lower_b, triangle=triangle
        )
    step = round_up(ceil_div(a.columns, min(pieces, most_pieces)), tiling.depth)
    pieces = ceil_div(a.columns, step)
    with program.scope():
        sums = program.scratch(pieces * out.rows, out.columns).pieces(out.rows)[: out.rows, :]
        a, b = a.pieces(columns=step), b.pieces(step)
        _launch(program, tiling, sums, a, b, negate=negate, pieces=pieces, k_step=step)
        maps.sum_pieces(program, out, sums, pieces)


def multiply_leaves(program: Program, a: View, factors: View, height: int) -> None:
    """Multiply each run of `height` rows of `a`, in place, by its square in the stack `factors`."""
    n = a.columns
    tiling = next(t for t in _TILINGS[program.dtype] if t.columns >= n)
    a, b, pieces = a.pieces(height), factors.pieces(n)[:n, :], ceil_div(a.rows, height)
    _launch(program, tiling, a, a, b, pieces=pieces, m_step=height)


def _tiles(program: Program, out: View, tiling: Tiling) -> int:
    return program.batch * ceil_div(out.rows, tiling.rows) * ceil_div(out.columns, tiling.columns)


def _launch(
    program: Program,
    tiling: Tiling,
    out: View,
    a: View,
    b: View,
    *,
    plus: View | None = None,
    negate: bool = False,
    lower_b: bool = False,
    triangle: int = 0,
    pieces: int = 1,
    m_step: int = 0,
    k_step: int = 0,
) -> None:
    row_tiles = ceil_div(m_step or out.rows, tiling.rows)
    column_tiles = ceil_div(out.columns, tiling.columns)
    program.launch(
        _kernel(program.dtype, tiling, a.by_rows, not b.by_rows),
        program.batch * pieces * row_tiles * column_tiles,
        *(a, b, plus, out, out.rows, m_step, a.columns, k_step, out.columns),
        *(row_tiles, column_tiles, pieces, negate, lower_b, triangle),
    )


def _try_blas(
    program: Program, out: View, a: View, b: View, plus: View | None, negate: bool
) -> bool:
    """Hand a large, plain product in double precision to cuBLAS, if it can take the layout."""
    m, n, k = out.rows, out.columns, a.columns
    double = program.dtype in ("float64", "complex128")
    if not double or program.batch * m * n * k < program.limits.blas_work:
        return False
    if min(m, n, k) < program.limits.panel or k > _LONGEST_SUM or plus not in (None, out):
        return False
    # cuBLAS is column-major, so it computes out^T = b^T a^T.
    forms = [_blas_form(v, program.dtype) for v in (b, a, out)]
    if None in forms or program.batch >= 2**31:
        return False
    ops, leading = zip(*forms, strict=True)
    with program.scope():
        offset = program.reserve(_BLAS_WORKSPACE // program.item_size)
        workspace = Pointer(out.replace(operand=WORKSPACE, offset=offset))
        step = _BLAS_SUM // (2 if program.dtype == "complex128" else 1)
        for first in range(0, k, step):
            left, right = a[:, first : first + step], b[first : first + step, :]
            scalars = -1.0 if negate else 1.0, float(bool(plus or first))
            program.launch(
                None,
                1,
                *(ops[0], ops[1], n, m, left.columns, program.batch, *scalars),
                *(Pointer(right), leading[0], b.batch_stride),
                *(Pointer(left), leading[1], a.batch_stride),
                *(Pointer(out), leading[2], out.batch_stride, workspace, _BLAS_WORKSPACE),
            )
    return True


def _blas_form(v: View, dtype: str) -> tuple[int, int] | None:
    """The cublasOperation_t and leading dimension that give v^T, if any do."""
    conjugated = v.conjugated and dtype == "complex128"
    if v.batch_stride < 0:
        return None
    if v.column_stride == 1 and v.columns <= v.row_stride < 2**31 and not conjugated:
        return 0, v.row_stride
    if v.row_stride == 1 and v.rows <= v.column_stride < 2**31:
        return 2 if conjugated else 1, v.column_stride
    return None
