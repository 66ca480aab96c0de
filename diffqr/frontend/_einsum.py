"""Einstein summation, as a sequence of matrix products."""

import itertools
import math
from typing import Any, NamedTuple

from diffqr import ops
from diffqr.frontend._form import diagonal_of
from diffqr.frontend.checks._operands import Operands
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.structured._classes import Diagonal
from diffqr.ops import Array
from diffqr.ops.blas._matmul import MATMUL

Labels = list[str]


class _Term(NamedTuple):
    array: Array
    labels: Labels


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
    Operands are multiplied in pairs, the pair with the smallest product first.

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
    pairs = list(zip(checked.arrays, [isinstance(x, Diagonal) for x in operands], strict=True))
    shapes = [(*x.shape, x.shape[-1]) if diagonal else tuple(x.shape) for x, diagonal in pairs]
    inputs, output = _parse(subscripts, shapes)
    sizes = _sizes(subscripts, inputs, shapes)
    _require_local(checked, inputs, output)

    arrays = []
    for i, (x, diagonal) in enumerate(pairs):
        if diagonal:
            row, column = inputs[i][-2:]
            broadcasts = sizes[row] != x.shape[-1] or sizes[column] != x.shape[-1]
            if broadcasts or (row != column and row in output and column in output):
                x = Diagonal(x).to_dense()
            else:  # only entries with row == column count, so the two letters become one
                inputs[i] = inputs[i][:-1]
                *inputs, output = [
                    [row if c == column else c for c in t] for t in (*inputs, output)
                ]
        arrays.append(x)

    backend, xp = checked.backend, checked.backend.xp
    terms = [_Term(x, labels) for x, labels in zip(arrays, inputs, strict=True)]
    terms = [
        _simplify(backend, t, sizes, _needed(terms, (i,), output)) for i, t in enumerate(terms)
    ]
    while len(terms) > 1:
        i, j = _smallest_product(terms, output, sizes)
        product = _multiply(checked, terms[i], terms[j], sizes, _needed(terms, (i, j), output))
        terms = [*(t for k, t in enumerate(terms) if k not in (i, j)), product]
    result = _arrange(xp, terms[0], sizes, [[c] for c in output])
    if len(operands) == 1:  # not a view of the operand
        result = xp.astype(result, result.dtype, copy=True)
    return result if checked.dtype is None else backend.cast(result, checked.dtype)


def _parse(subscripts: str, shapes: list[ops.Shape]) -> tuple[list[Labels], Labels]:
    """A label for each axis of the operands and the result. Batch axes count from the last."""

    def refuse(requirement: str) -> ValueError:
        return ValueError(f"einsum: {requirement}, got {subscripts!r} for shapes {shapes}.")

    def expand(text: str, batch: int) -> Labels:
        before, dots, after = text.partition("...")
        if not all(c.isascii() and c.isalpha() for c in before + after):
            raise refuse("subscripts must be letters, with at most one '...' for each array")
        return [*before, *(f".{i}" for i in range(batch if dots else 0, 0, -1)), *after]

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(shapes):
        raise refuse("there must be one group of subscripts for each operand")
    batches = [len(s) - len(t.replace("...", "")) for t, s in zip(texts, shapes, strict=True)]
    inputs = [expand(text, batch) for text, batch in zip(texts, batches, strict=True)]
    if any(len(labels) != len(shape) for labels, shape in zip(inputs, shapes, strict=True)):
        raise refuse("each operand must have one subscript for each axis")
    if not arrow:
        right = "..." + "".join(sorted([c for c in left if c.isalpha() and left.count(c) == 1]))
    output = expand(right, max(batches))
    if len(set(output)) != len(output) or any(c not in left for c in right if c != "."):
        raise refuse("the result's subscripts must be distinct, and occur in the operands")
    return inputs, output


def _sizes(subscripts: str, inputs: list[Labels], shapes: list[ops.Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and size != 1 and known != 1):
                raise ValueError(
                    f"einsum: axes with the same subscript must have the same length, got "
                    f"{subscripts!r} for shapes {shapes}."
                )
            sizes[label] = size if known == 1 else known
    return sizes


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


def _needed(terms: list[_Term], without: tuple[int, ...], output: Labels) -> Labels:
    return [*output, *(c for i, term in enumerate(terms) if i not in without for c in term.labels)]


def _simplify(backend: Any, term: _Term, sizes: dict[str, int], needed: Labels) -> _Term:
    """Take diagonals, broadcast, and sum over the labels that nothing else has."""
    xp, (x, labels) = backend.xp, term
    for label in term.labels:
        while labels.count(label) > 1:
            pair = [i for i, c in enumerate(labels) if c == label][:2]
            rest = [i for i in range(len(labels)) if i not in pair]
            x = diagonal_of("einsum", xp.permute_dims(x, (*rest, *pair)))
            labels = [*(labels[i] for i in rest), label]
    shape = tuple([sizes[c] for c in labels])
    x = x if tuple(x.shape) == shape else backend.broadcast(x, shape)
    summed = tuple([i for i, c in enumerate(labels) if c not in needed])
    return _Term(xp.sum(x, axis=summed) if summed else x, [c for c in labels if c in needed])


def _smallest_product(terms: list[_Term], output: Labels, sizes: dict[str, int]) -> tuple[int, int]:
    best, least = (0, 1), None
    for i, j in itertools.combinations(range(len(terms)), 2):
        needed, labels = _needed(terms, (i, j), output), terms[i].labels + terms[j].labels
        size = math.prod([n for c, n in sizes.items() if c in labels and c in needed])
        if least is None or size < least:
            best, least = (i, j), size
    return best


def _arrange(xp: Any, term: _Term, sizes: dict[str, int], groups: list[Labels]) -> Array:
    """The array with one axis for each group of labels."""
    x, order = term.array, tuple([term.labels.index(c) for group in groups for c in group])
    shape = tuple([math.prod([sizes[c] for c in group]) for group in groups])
    x = x if order == tuple(range(len(order))) else xp.permute_dims(x, order)
    return x if tuple(x.shape) == shape else xp.reshape(x, shape)


def _multiply(
    operands: Operands, a: _Term, b: _Term, sizes: dict[str, int], needed: Labels
) -> _Term:
    xp = operands.backend.xp
    shared = [c for c in a.labels if c in b.labels]
    batch, summed = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([c for c in t.labels if c not in shared] for t in (a, b))
    left = _arrange(xp, a, sizes, [*([c] for c in batch), rows, summed])
    right = _arrange(xp, b, sizes, [*([c] for c in batch), summed, columns])
    if summed:
        (product,) = operands.run(MATMUL, (left, right), (False, False))
    else:
        product = xp.multiply(left, right)
    labels = [*batch, *rows, *columns]
    return _Term(xp.reshape(product, tuple([sizes[c] for c in labels])), labels)
