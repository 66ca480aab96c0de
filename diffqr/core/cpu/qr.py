"""The CPU's recipes of QR: one kernel, or for a few very tall matrices a chunk in each lane."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from diffqr.core.cpu.steps import gather, launch, suits_lanes
from diffqr.core.runtime._program import WORKSPACE, Program, ceil_div
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# Measured on Zen 3 with AVX2, against the BLAS of torch and JAX.
_CHUNK = 200  # rows; no power of two, which would put all lanes in one cache set
_FEWEST_CHUNKS = 24
_MOST_CHUNKED_COLUMNS = 32
_MOST_CHUNKED_BATCH = 16  # more can fill the lanes themselves
# TSQR does more arithmetic than LAPACK, and wins only from this size.
_TREE_ROWS, _TREE_COLUMNS = 50_000, 8


def takes_chunks(batch: int, m: int, p: int, n: int) -> bool:
    """Whether the lanes take chunks of one matrix's rows, where Q is m x p and R is p x n."""
    narrow = 0 < p == n <= _MOST_CHUNKED_COLUMNS
    return narrow and batch <= _MOST_CHUNKED_BATCH and m >= _FEWEST_CHUNKS * _CHUNK


def _one_by_one(program: Program, *views: View | None) -> Iterator[list[Any]]:
    """The views of each matrix in turn, which reuse the same scratch."""
    for i in range(program.batch):
        with program.scope():
            yield [v and v.from_matrix(i).replace(batch_stride=0) for v in views]


def _dense(program: Program, rows: int, columns: int) -> View:
    """Scratch for one matrix."""
    return View(WORKSPACE, program.reserve(rows * columns), rows, columns, 0, columns, 1)


def _stack(x: View, rows: int) -> View:
    """One matrix as a stack of its blocks of that many rows."""
    return x[:rows, :].replace(batch_stride=rows * x.row_stride)


def _copy(program: Program, out: View, x: View) -> None:
    gather(program, out, x, [(x.rows, x.row_stride), (x.columns, x.column_stride)])


def qr(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    q, r = (None, outputs[0]) if mode == "r" else outputs
    if takes_chunks(program.batch, x.rows, r.rows, x.columns):
        for views in _one_by_one(program, x, q, r):
            _factor_chunks(program, positive, *views)
        return
    sizes = program.batch, x.rows, x.columns, r.rows
    launch(program, "factor", x, q, r, None, None, None, *sizes, positive, False)


def _factor_chunks(program: Program, positive: bool, x: View, q: View | None, r: View) -> None:
    """TSQR of one matrix; `q` may be `x`. At least n rows stay out, which keeps LAPACK's signs."""
    m, n = x.rows, x.columns
    count = (m - n) // _CHUNK
    if count < 2:
        return launch(
            program, "factor", x, q, r, None, None, None, 1, m, n, n, positive, False, count=1
        )
    top = m - count * _CHUNK
    summary = _dense(program, top + count * n, n)
    chunks, blocks = _stack(x[top:, :], _CHUNK), _stack(summary[top:, :], n)
    bases = q and _stack(q[top:, :], _CHUNK)
    sizes = count, _CHUNK, n, n
    _copy(program, summary, x[:top, :])
    launch(
        program,
        "factor",
        chunks,
        bases,
        blocks,
        None,
        None,
        None,
        *sizes,
        False,
        False,
        count=count,
    )
    _factor_chunks(program, positive, summary, q and summary, r)
    if q:
        _copy(program, q, summary[:top, :])
        launch(program, "product", bases, blocks, bases, *sizes, count=count)


def geqrf(program: Program, x: View, h: View, tau: View) -> None:
    sizes = program.batch, x.rows, x.columns, tau.columns
    launch(program, "factor", x, None, None, h, tau, None, *sizes, False, False)


def qr_pullback(
    program: Program, q: View, r: View, *others: View | None, rtol: float, cutoff: float
) -> None:
    tolerances = float(rtol), float(cutoff)
    if takes_chunks(program.batch, q.rows, q.columns, r.columns):
        for views in _one_by_one(program, q, r, *others):
            _pull_back_chunks(program, tolerances, *views)
        return
    sizes = program.batch, q.rows, q.columns, r.columns
    launch(program, "pullback", q, r, *others, None, None, *sizes, *tolerances)


def _chunks(x: View) -> list[tuple[int, View]]:
    """One matrix as stacks of chunks, with their counts: the whole chunks, and any rows left."""
    count, rest = divmod(x.rows, _CHUNK)
    whole = _stack(x, _CHUNK)
    return [(count, whole), (1, x[count * _CHUNK :, :])] if rest else [(count, whole)]


def _gram(program: Program, q: View, q_bar: View) -> View:
    """``Q^H Qbar`` of one matrix, as the sum over its chunks."""
    n, terms = q.columns, ceil_div(q.rows, _CHUNK)
    gram, parts = _dense(program, n, n), _stack(_dense(program, terms * n, n), n)
    out = parts
    for (count, a), (_, b) in zip(_chunks(q), _chunks(q_bar), strict=True):
        launch(program, "product", a.H, b, out, count, n, a.rows, n, count=count)
        out = out.from_matrix(count)
    # Each entry of the result has a lane.
    by_entry = [v.replace(batch_stride=1, column_stride=n * n) for v in (parts, gram)]
    launch(program, "sum", *by_entry, n * n, 1, terms, count=n * n)
    return gram


def _pull_back_chunks(
    program: Program,
    tolerances: tuple[float, float],
    q: View,
    r: View,
    q_bar: View | None,
    r_bar: View | None,
    x_bar: View,
) -> None:
    """Two passes over one tall matrix. Given Q^H Qbar, a row of Xbar needs no other row."""
    n, gram = q.columns, q_bar and _gram(program, q, q_bar)
    for i, (count, rows) in enumerate(_chunks(q)):
        rows_bar, out = (v and _chunks(v)[i][1] for v in (q_bar, x_bar))
        operands = rows, r, rows_bar, r_bar, out, gram, q[:n, :]
        launch(program, "pullback", *operands, count, rows.rows, n, n, *tolerances, count=count)


def _suits_qr(
    limits: Limits, dtype: str, shapes: Sequence[tuple[int, ...]], *, mode: str, positive: bool
) -> bool:
    *batch, m, n = shapes[0]
    if mode != "complete" and m >= _TREE_ROWS and n >= _TREE_COLUMNS:
        return takes_chunks(math.prod(batch), m, n, n)
    return suits_lanes(limits, dtype, shapes)


def _suits_pullback(
    limits: Limits, dtype: str, shapes: Sequence[tuple[int, ...]], **options: Any
) -> bool:
    *batch, m, p = shapes[0]
    return takes_chunks(math.prod(batch), m, p, shapes[1][-1]) or suits_lanes(limits, dtype, shapes)


GEQRF = Recipe(geqrf, suits=suits_lanes)
PULLBACK = Recipe(qr_pullback, suits=_suits_pullback)
QR = Recipe(qr, suits=_suits_qr)
