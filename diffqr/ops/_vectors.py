"""Vectors in place of matrices. A vector lacks one letter, and so do the outputs."""

from collections.abc import Sequence

from diffqr.ops._op import Op
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Options


def lacking_axes(op: Op, inputs: Sequence[Array]) -> str:
    """The letters that the caller's inputs lack."""
    letters = ""
    for i in op.vector_places:
        if inputs[i].ndim == 1:
            letters += op.inputs[i].vector
    return letters


def _index(arrays: Sequence[Array], axes: Sequence[str], lacking: str, mark: int | None) -> Arrays:
    results = list(arrays)
    for i, x in enumerate(arrays):
        if x is not None and (letters := axes[i]):
            if letters[-1] in lacking:
                x = x[..., mark, mark] if letters[1:] and letters[0] in lacking else x[..., mark]
            elif letters[0] in lacking:
                x = x[..., mark, :]
            results[i] = x
    return tuple(results)


def insert_axes(arrays: Sequence[Array], axes: Sequence[str], lacking: str) -> Arrays:
    """Operands with those `axes`, given arrays in which the `lacking` ones are missing."""
    return _index(arrays, axes, lacking, None)


def remove_axes(arrays: Sequence[Array], axes: Sequence[str], lacking: str) -> Arrays:
    """The inverse of `insert_axes`."""
    return _index(arrays, axes, lacking, 0)


def pull_back(
    scope: Scope,
    op: Op,
    saved: Arrays,
    cotangents: Arrays,
    wanted: Sequence[bool],
    options: Options,
    lacking: str = "",
) -> Arrays:
    """The op's pullback, for a call whose operands lacked those axes."""
    assert op.rules is not None
    if not lacking:
        return op.rules.pullback(scope, saved, cotangents, wanted, *options)
    axes = op.axes(options)
    saved = insert_axes(saved, [axes[i] for i in op.saved_places], lacking)
    cotangents = insert_axes(cotangents, axes[len(op.inputs) :], lacking)
    return remove_axes(op.rules.pullback(scope, saved, cotangents, wanted, *options), axes, lacking)
