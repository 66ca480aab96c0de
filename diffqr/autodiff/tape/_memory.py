"""The memory that an array shares with its views.

A state that the tape has handed out never changes. So the first write copies the memory, and later
ones change that copy in place. Reading a part of it then copies the part. Reading the whole hands
the memory out, and the next write copies it again.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from diffqr.autodiff.tape._graph import bare, rebase
from diffqr.autodiff.tape._kept import COPIED_BYTES
from diffqr.autodiff.tape._strides import Anchor, axis_order, duplicate, nbytes
from diffqr.ops import Array


class Memory:
    """The state of a whole array, and who else may read or write its plain array.

    Attributes
    ----------
    version
        Grows whenever the values may have changed.
    owned
        Whether the plain array is held by no other state, so that it can be written in place.
    volatile
        Whether the plain array is the user's, who may overwrite it without the tape's knowledge.
    source
        The anchor of that array, if a write to this one would show there in a plain run.
    pinned
        Whether it would, whoever holds the source.
    loans
        The anchors of the plain arrays that were made from this one.
    """

    version = 0
    owned = volatile = pinned = False
    source: Anchor | None = None
    loans: tuple[weakref.ref[Anchor], ...] = ()

    def __init__(self, state: Any) -> None:
        self.state = state

    def is_lent(self) -> bool:
        """Whether a plain array that was made from this memory is still alive."""
        if self.loans:
            self.loans = tuple([loan for loan in self.loans if loan() is not None])
        return bool(self.loans)

    def whole(self) -> Any:
        """The state of the whole, for keeps."""
        if self.owned and self.is_lent():
            return rebase(self.state, duplicate(bare(self.state)))
        self.owned = False
        return self.state

    def replace(self, state: Any, *, owned: bool = False) -> None:
        """Move to another plain array, which has the same views."""
        self.state, self.owned, self.volatile, self.source = state, owned, False, None
        self.version += 1

    def prepare_write(self, function: str, *, traced: bool) -> None:
        """Make the plain array one that can be written in place, or raise."""
        if self.source is not None and (self.pinned or not self.source.is_alone()):
            raise ValueError(
                f"{function}: this array shares its memory with a plain array, or is a view that "
                "the tape cannot follow, so the write would not show there. Write to a copy, as "
                "from xp.asarray(array, copy=True)."
            )
        if self.is_lent() and (traced or not self.owned):
            raise ValueError(
                f"{function}: a plain array, or a view that the tape cannot follow, was made from "
                "this array and still shares its memory. Make that one from a copy, or delete it "
                "before the write."
            )
        if self.owned:
            self.version += 1
        else:
            self.replace(rebase(self.state, duplicate(bare(self.state))), owned=True)

    def prepare_loan(self, function: str, *, writable: bool) -> None:
        """Let a plain array share this memory, whose earlier states it must not change."""
        if self.source is not None:
            return
        # With a small array that costs little, and lets later writes show in the loan.
        if writable or (nbytes(bare(self.state)) <= COPIED_BYTES and not self.is_lent()):
            self.prepare_write(function, traced=False)

    def lend(self, view: Array, *, writable: bool) -> Array:
        """A plain array for the user, in the memory of `view`."""
        anchor = Anchor(view)
        self.is_lent()
        self.loans += (weakref.ref(anchor),)
        return anchor.alias(writable=writable)

    def settle_order(self) -> tuple[int, ...] | None:
        """The order of the axes, which decides whether a reshape is a view.

        A strided argument first becomes the copy that the function is promised.
        """
        array = bare(self.state)
        order = axis_order(array)
        if order is not None or isinstance(array, np.generic):
            return order
        if self.source is not None or self.is_lent():
            self.pinned, self.source = True, self.source or Anchor(array)
            return None
        self.replace(rebase(self.state, duplicate(array)))
        return axis_order(bare(self.state))
