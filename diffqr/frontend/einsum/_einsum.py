"""Einstein summation, as a sequence of matrix products."""

import functools
from typing import Any

from diffqr.backends import Backend
from diffqr.frontend._form import diagonal_of
from diffqr.frontend.checks._operands import Operands
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.einsum._plan import Arrangement, Labels, Preparation, plan
from diffqr.frontend.structured._classes import Diagonal
from diffqr.ops import Array, Shape
from diffqr.ops.blas._matmul import MATMUL

_plan_once = functools.lru_cache(maxsize=1024)(plan)


def einsum(subscripts: str, /, *operands: Operand[A]) -> A:
    """Sum products of entries as NumPy's ``einsum`` does, in full working precision.

    Parameters
    ----------
    subscripts : str
        Such as ``"ij,jk->ik"``. A letter that is repeated in one operand takes a diagonal, ``...``
        stands for batch axes, and axes of length 1 broadcast. Without ``->``, the result has the
        letters that occur once, in alphabetical order.
    *operands : arrays or structured operands

    Returns
    -------
    array
        Floating, also for integer operands.

    Notes
    -----
    Operands are multiplied in pairs, the pair with the smallest product first. That order is found
    once for each set of subscripts and shapes.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.einsum("ij,j->i", np.array([[1.0, 2.0], [3.0, 4.0]]), np.ones(2))
    array([3., 7.])
    """
    if not isinstance(subscripts, str) or not operands:
        raise TypeError("einsum: it takes a string of subscripts, and then at least one array.")
    names = tuple([f"operand {i}" for i in range(len(operands))])
    stored = tuple([x.data if isinstance(x, Diagonal) else x for x in operands])
    checked = Operands("einsum", names, stored)
    backend, xp = checked.backend, checked.backend.xp
    diagonal = tuple([isinstance(x, Diagonal) for x in operands])
    pairs = zip(checked.arrays, diagonal, strict=True)
    shapes = tuple(
        [(*x.shape, x.shape[-1]) if is_diagonal else (*x.shape,) for x, is_diagonal in pairs]
    )
    # A symbolic size cannot be a key, and torch.compile cannot see through a cache.
    fixed = not backend.is_compiling() and all(type(n) is int for shape in shapes for n in shape)
    steps = (_plan_once if fixed else plan)(subscripts, shapes, diagonal)
    _require_local(checked, steps.inputs, steps.output)

    prepared = zip(checked.arrays, steps.preparations, strict=True)
    terms = {i: _prepare(backend, x, preparation) for i, (x, preparation) in enumerate(prepared)}
    for i, product in enumerate(steps.products, len(terms)):
        left = _arrange(xp, terms.pop(product.terms[0]), product.left)
        right = _arrange(xp, terms.pop(product.terms[1]), product.right)
        if product.contracts:
            (y,) = checked.run(MATMUL, (left, right), (False, False))
        else:
            y = xp.multiply(left, right)
        terms[i] = _reshape(xp, y, product.shape)
    result = _arrange(xp, terms.popitem()[1], steps.result)
    if len(operands) == 1:  # not a view of the operand
        result = xp.astype(result, result.dtype, copy=True)
    return checked.result(result)


def _require_local(operands: Operands, inputs: list[Labels], output: Labels) -> None:
    """Raise unless each axis that is split over devices is a batch axis of every product."""
    for x, labels in zip(operands.arrays, inputs, strict=True):
        for axis in operands.backend.split_axes(x):
            if any(other.count(labels[axis]) != 1 for other in (*inputs, output)):
                raise operands.misfit(
                    "an axis that is split over devices must occur once in each operand and in "
                    "the result",
                    "Use matmul, or the framework's own einsum.",
                )
    operands.backend.require_alike(tuple(operands.arrays), inputs)


def _prepare(backend: Backend, x: Array, steps: Preparation) -> Array:
    xp = backend.xp
    x = _reshape(xp, Diagonal(x).to_dense() if steps.densified else x, steps.squeezed)
    for order in steps.diagonals:
        x = diagonal_of("einsum", xp.permute_dims(x, order))
    x = x if tuple(x.shape) == steps.stretched else backend.broadcast(x, steps.stretched)
    return xp.sum(x, axis=steps.summed) if steps.summed else x


def _arrange(xp: Any, x: Array, arrangement: Arrangement) -> Array:
    order = arrangement.order
    x = x if order == tuple(range(len(order))) else xp.permute_dims(x, order)
    return _reshape(xp, x, arrangement.shape)


def _reshape(xp: Any, x: Array, shape: Shape) -> Array:
    return x if x.ndim == len(shape) and tuple(x.shape) == shape else xp.reshape(x, shape)
