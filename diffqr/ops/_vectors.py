"""Vectors in place of matrices. A vector lacks one letter, and so do the outputs."""

import functools
from collections.abc import Sequence
from typing import Any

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


def _indices(axes: Sequence[str], lacking: str, mark: int | None) -> list[Any]:
    """For each operand, the index that has `mark` at the `lacking` axes, or None if it has none."""
    indices: list[Any] = []
    for letters in axes:
        index = [mark if letter in lacking else slice(None) for letter in letters]
        if not any([letter in lacking for letter in letters]):
            indices.append(None)
        else:
            indices.append((..., *index) if letters[0] in lacking else (..., *index[1:]))
    return indices


def _index(arrays: Sequence[Array], indices: Sequence[Any]) -> Arrays:
    pairs = zip(arrays, indices, strict=True)
    return tuple([x if x is None or index is None else x[index] for x, index in pairs])


def insert_axes(arrays: Sequence[Array], axes: Sequence[str], lacking: str) -> Arrays:
    """Operands with those `axes`, given arrays in which the `lacking` ones are missing."""
    return _index(arrays, _indices(axes, lacking, None))


def remove_axes(arrays: Sequence[Array], axes: Sequence[str], lacking: str) -> Arrays:
    """The inverse of `insert_axes`."""
    return _index(arrays, _indices(axes, lacking, 0))


@functools.lru_cache(maxsize=256)
def _pullback_indices(op: Op, options: Options, lacking: str) -> tuple[list[Any], ...]:
    """Those for the saved operands, for the outputs' cotangents and for the inputs'."""
    axes = op.axes(options)
    saved, outputs = [axes[i] for i in op.saved_places], op.output_axes(options)
    return (
        _indices(saved, lacking, None),
        _indices(outputs, lacking, None),
        _indices(op.input_axes(options), lacking, 0),
    )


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
    for_saved, for_outputs, for_inputs = _pullback_indices(op, options, lacking)
    saved, cotangents = _index(saved, for_saved), _index(cotangents, for_outputs)
    return _index(op.rules.pullback(scope, saved, cotangents, wanted, *options), for_inputs)
