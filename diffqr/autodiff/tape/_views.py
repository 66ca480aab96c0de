"""Views, on top of states that never change.

A write gives an array a new state. A view finds its own again from its root's, and a write to a
view goes back along the same steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from diffqr.ops import Array


class Way(NamedTuple):
    """A function that makes views."""

    name: str
    look: Callable[..., Array]
    """``(parent, *options)``, giving the view."""
    write: Callable[..., Array] | None
    """``(parent, new_view, *options)``, giving the new parent."""


class View:
    """The steps from the array `root` to a view, and the root's state when they were last taken."""

    __slots__ = ("last", "root", "seen")

    def __init__(self, parent: Any, way: Way, args: Any, kwargs: Any) -> None:
        outer: View | None = parent.view_of
        self.root: Any = parent if outer is None else outer.root
        self.last: tuple[Any, ...] = (None if outer is None else outer.last, way, args, kwargs)
        self.seen = self.root.state

    def _path(self) -> tuple[list[Any], list[Array]]:
        """The steps from the root, and the arrays before and after each."""
        steps = [self.last]
        while steps[-1][0] is not None:
            steps.append(steps[-1][0])
        steps.reverse()
        arrays = [self.root.copy()]
        for _, way, args, kwargs in steps:
            arrays.append(way.look(arrays[-1], *args, **kwargs))
        return steps, arrays

    def read(self) -> Any:
        """The state of the view after a write to the root."""
        self.seen = self.root.state
        return self._path()[1][-1].state

    def write(self, new: Array) -> None:
        """Change the root, so that the view shows `new`."""
        steps, arrays = self._path()
        for (_, way, args, kwargs), parent in zip(steps[::-1], arrays[-2::-1], strict=True):
            if way.write is None:
                raise ValueError(
                    f"{way.name}: its result is a read-only view while a function is being "
                    "differentiated. Write to xp.asarray(view, copy=True)."
                )
            new = way.write(parent, new, *args, **kwargs)
        self.root.overwrite(new)


def link(out: Any, parent: Any, way: Way, args: Any, kwargs: Any) -> None:
    """Make `out` a view of `parent`, unless the library shows that it has made a copy."""
    y, x = out.array, parent.array
    base = getattr(y, "base", x)
    if y is x or base is x or (base is not None and base is x.base):
        out.view_of = View(parent, way, args, kwargs)
