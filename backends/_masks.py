"""Between argument lists with gaps and the dense lists that the frameworks' transforms take."""

from collections.abc import Sequence
from typing import Any


def pick(mask: Sequence[bool], values: Sequence[Any]) -> tuple[Any, ...]:
    """The values in the places where `mask` holds."""
    return tuple([x for use, x in zip(mask, values, strict=True) if use])


def merge(
    mask: Sequence[bool], values: Sequence[Any], others: Sequence[Any] | None = None
) -> tuple[Any, ...]:
    """`values` in the places where `mask` holds, and elsewhere what `others` has there, or None."""
    if all(mask):
        return tuple(values)
    remaining = iter(values)
    others = [None] * len(mask) if others is None else others
    return tuple([next(remaining) if use else x for use, x in zip(mask, others, strict=True)])


def with_mapped_axes(outputs: Sequence[Any], size: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What a rule of vmap returns. An output is shared unless its first axis has that `size`."""
    axes = tuple([0 if y.shape[0] == size else None for y in outputs])
    return tuple([y if axis == 0 else y[0] for y, axis in zip(outputs, axes, strict=True)]), axes
