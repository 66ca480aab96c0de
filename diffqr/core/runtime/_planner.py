"""From a problem's description to the launcher's plan."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from diffqr.core.cuda import RECIPES
from diffqr.core.runtime._kernel import ITEM_SIZE
from diffqr.core.runtime._program import WORKSPACE, Program, ceil_div
from diffqr.core.runtime._target import Limits, Plan, Target, launcher
from diffqr.core.runtime._view import View

Shape = tuple[int, ...]
Options = tuple[tuple[str, Any], ...]

_MOST_SLABS = 8


class Layout(NamedTuple):
    """An input as it lies in memory. Strides count elements, and may be zero or negative."""

    shape: Shape
    strides: Shape
    conj: bool = False

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "Layout":
        return cls(tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


def run_count() -> int:
    """How many plans this process has run."""
    return launcher().run_count()


@functools.lru_cache(maxsize=1024)
def get_plan(
    target: Target,
    name: str,
    dtype: str,
    inputs: tuple[Layout | tuple[Shape, Shape, bool] | None, ...],
    outputs: tuple[Shape, ...],
    options: Options,
) -> Plan:
    """The plan of op `name`, with its kernels loaded.

    All operands share one batch shape and one dtype. Outputs are dense and row-major.
    """
    layouts = [None if x is None else Layout(*x) for x in inputs]
    layouts += map(Layout.dense, outputs)
    program = write_program(target.limits, name, dtype, layouts, options, target.recipes or RECIPES)
    calls_blas = any(step.kernel is None for step in program.steps)
    blas = target.blas if calls_blas else None
    if calls_blas and blas is None:  # the product kernel does the same work
        limits = target.limits._replace(blas_work=sys.maxsize)
        program = write_program(limits, name, dtype, layouts, options)
    native = launcher()
    functions = target.functions(step.kernel for step in program.steps if step.kernel)
    operands = [(x.shape, x.strides) for x in layouts if x is not None]
    steps = []
    for kernel, blocks, words, pointers, side in program.steps:
        lane = native.Lane[side]
        pointers = [(word, len(operands) if o == WORKSPACE else o) for word, o in pointers]
        if kernel is None:
            steps.append((native.Kind.gemm, lane, 0, (0, 0, 0, 0), words, pointers))
        else:
            kind = native.Kind.kernel if target.gpu else native.Kind.host
            grid = blocks, kernel.threads, kernel.shared_bytes, kernel.cluster
            steps.append((kind, lane, functions[kernel], grid, words, pointers))
    workspace = program.workspace and program.workspace + native.workspace_alignment
    return native.Plan(target.gpu, blas, native.Dtype[dtype], operands, workspace, steps)


def write_program(
    limits: Limits,
    name: str,
    dtype: str,
    layouts: Sequence[Layout | None],
    options: Options,
    recipes: Mapping[str, Callable[..., None]] = RECIPES,
) -> Program:
    """The steps for inputs and outputs with these layouts.

    If the workspace would be too large, a batch goes through in parts, and then a matrix in slabs.
    """
    present = [x for x in layouts if x is not None]
    batch_shape = present[0].shape[:-2]
    batch = math.prod(batch_shape)
    largest = max(math.prod(x.shape) for x in present) * ITEM_SIZE[dtype]
    if batch == 0:
        return Program(limits, dtype, 0)

    def attempt(part: int, slabs: int) -> tuple[Program, bool]:
        """The program, and whether its workspace is within the bound."""
        program, operands = Program(limits, dtype, batch, slabs), iter(range(len(present)))
        views = [
            x and _view(program, next(operands), x, len(batch_shape), recipes["gather"])
            for x in layouts
        ]
        budget = program.workspace + largest + limits.spare_workspace
        for first in range(0, batch, part):
            program.batch = min(part, batch - first)
            with program.scope():
                recipes[name](
                    program, *(v and v.from_matrix(first) for v in views), **dict(options)
                )
        return program, program.workspace <= budget

    part = batch
    program, fits = attempt(part, 1)
    while not fits and part > 1:
        part = ceil_div(part, 2)
        program, fits = attempt(part, 1)
    while not fits and program.slabs < _MOST_SLABS:
        smaller, fits = attempt(1, 2 * program.slabs)
        if smaller.workspace >= program.workspace:
            break
        program = smaller
    return program


def _view(
    program: Program, operand: int, layout: Layout, batch_rank: int, gather: Callable[..., None]
) -> View:
    """The operand with its batch axes merged. Where they do not merge, it is copied first."""
    axes = list(zip(layout.shape, layout.strides, strict=True))
    *vector_row, (columns, column_stride) = axes[batch_rank:]
    rows, row_stride = vector_row[0] if vector_row else (1, 0)
    batch_axes = _merge(axes[:batch_rank])
    batch_stride = batch_axes[0][1] if batch_axes else 0
    view = View(operand, 0, rows, columns, batch_stride, row_stride, column_stride, layout.conj)
    if len(batch_axes) <= 1 or view.empty:
        return view
    offset = program.reserve(math.prod(layout.shape))
    dense = View(WORKSPACE, offset, rows, columns, rows * columns, columns, 1)
    gather(program, dense, view, _merge(axes))
    return dense


def _merge(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that walk the same elements."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged
