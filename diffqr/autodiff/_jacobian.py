"""All first derivatives of a call, by rows or by columns."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from diffqr.autodiff._dtypes import Kind, dtype_kind
from diffqr.autodiff._engine import Engine, Pullback
from diffqr.autodiff._invocation import Invocation
from diffqr.autodiff._pytrees import is_compiling
from diffqr.ops import Array, Arrays

_CHUNK_ENTRIES = 2**19  # in the cotangents of one batch of rows, unless the result has more


def _is_complex(x: Array) -> bool:
    return dtype_kind(x.dtype) is Kind.COMPLEX


def _size(arrays: Sequence[Array]) -> int:
    return sum([math.prod(x.shape) for x in arrays])


def _directions(arrays: Sequence[Array]) -> int:
    """The number of real coordinates."""
    return _size(arrays) + _size([x for x in arrays if _is_complex(x)])


def _unit(engine: Engine, x: Array, start: int) -> Callable[[Any], Array]:
    """From i to the array like `x` that is 1 in any real coordinate ``i - start``."""
    xp, size = engine.xp, math.prod(x.shape)
    numbers = xp.reshape(xp.arange(start, start + size, device=engine.backend.device(x)), x.shape)

    def unit(i: Any) -> Array:
        real = xp.astype(numbers == i, x.dtype)
        return real + 1j * xp.astype(numbers == i - size, x.dtype) if _is_complex(x) else real

    return unit


def _join_parts(stack: Array, x: Array, start: int = 0) -> Array:
    """The part of `stack` for the coordinates of `x`, with one item for each entry of `x`."""
    size = math.prod(x.shape)
    real = stack[start : start + size, ...]
    return real + 1j * stack[start + size : start + 2 * size, ...] if _is_complex(x) else real


def _rows(call: Invocation, pullback: Pullback, outputs: Arrays, index: int) -> list[Array]:
    """The derivatives of one output by each input, by reverse mode."""
    engine, y = call.engine, outputs[index]
    xp, count = engine.xp, _directions([y])
    shapes = [(*y.shape, *x.shape) for x in call.primals]
    if count == 0:
        pairs, device = zip(shapes, call.primals, strict=True), engine.backend.device(y)
        return [xp.zeros(shape, dtype=x.dtype, device=device) for shape, x in pairs]
    unit, inputs = _unit(engine, y, 0), _size(call.primals)

    def row(i: Any) -> Arrays:
        return pullback(tuple([unit(i) if k == index else None for k in range(len(outputs))]))

    chunk = max(_CHUNK_ENTRIES, count * inputs) // max(_size(outputs), inputs)
    stacks = engine.stack_map(row, count, max(chunk, 1), y)
    pairs = zip(stacks, shapes, strict=True)
    return [xp.reshape(_join_parts(stack, y), shape) for stack, shape in pairs]


def _columns(call: Invocation, pullback: Pullback, outputs: Arrays) -> list[list[Array]]:
    """The derivatives of each output by each input, by forward mode."""
    engine, primals = call.engine, call.primals
    xp, starts = engine.xp, [0]
    for x in primals:
        starts.append(starts[-1] + _directions([x]))
    count = starts.pop()
    units = [_unit(engine, x, start) for x, start in zip(primals, starts, strict=True)]
    push = engine.pushforward(call.flat, primals, outputs, pullback)
    stacks = engine.stack_map(
        lambda i: push(tuple([u(i) for u in units])), count, count, primals[0]
    )

    def block(stack: Array, y: Array, x: Array, start: int) -> Array:
        dtype = xp.result_type(x.dtype, xp.complex64) if _is_complex(y) else x.dtype
        columns = xp.moveaxis(_join_parts(stack, x, start), 0, -1)
        return xp.reshape(xp.astype(columns, dtype, copy=False), (*y.shape, *x.shape))

    return [
        [block(stack, y, x, start) for x, start in zip(primals, starts, strict=True)]
        for stack, y in zip(stacks, outputs, strict=True)
    ]


def blocks(call: Invocation) -> list[list[Array]]:
    """For each output, its derivatives by each input."""
    engine = call.engine
    outputs, pullback, _ = engine.vjp(call.flat, call.primals, once=False)
    complex_results = _size([y for y in outputs if _is_complex(y)])
    if complex_results and any([_is_complex(x) for x in call.primals]):
        raise TypeError(
            "jacobian: one matrix cannot hold the derivative of a complex result by a complex "
            "argument. Return its real and imaginary parts, or use jvp or vjp."
        )
    # A column costs about two rows. torch.compile could not recover from a failed attempt.
    rows = _directions(outputs) - engine.free_rows
    if 0 < 2 * _directions(call.primals) < rows and not is_compiling():
        try:
            return _columns(call, pullback, outputs)
        except (NotImplementedError, RuntimeError, TypeError, ValueError):
            pass  # f has run once, so it is forward mode that it lacks
    return [_rows(call, pullback, outputs, i) for i in range(len(outputs))]
