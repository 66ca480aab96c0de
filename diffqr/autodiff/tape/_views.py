"""Views, on top of states that never change.

A write gives an array a new state. A view finds its own again from its root's, and a write to a
view goes back along the same steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from diffqr.ops import Array


class Step(NamedTuple):
    """One view of a parent, and the step that gave the parent, if it is a view too."""

    previous: Any
    name: str
    look: Callable[[Array], Array]
    write: Callable[[Array, Array], Array] | None
    """``(parent, new_view)``, giving the new parent."""


class View:
    """The way from the array `root` to a view, and the state of the root when it was last taken."""

    __slots__ = ("last", "root", "seen")

    def __init__(self, parent: Any, name: str, look: Any, write: Any) -> None:
        outer: View | None = parent.view_of
        self.root: Any = parent if outer is None else outer.root
        self.last: Step = Step(None if outer is None else outer.last, name, look, write)
        self.seen = self.root.state

    def _path(self) -> tuple[list[Step], list[Array]]:
        """The steps from the root, and the arrays before and after each."""
        steps = [self.last]
        while steps[-1].previous is not None:
            steps.append(steps[-1].previous)
        steps.reverse()
        arrays = [self.root.copy()]
        for step in steps:
            arrays.append(step.look(arrays[-1]))
        return steps, arrays

    def read(self) -> Any:
        """The state of the view after a write to the root."""
        self.seen = self.root.state
        return self._path()[1][-1].state

    def write(self, new: Array) -> None:
        """Change the root, so that the view shows `new`."""
        steps, arrays = self._path()
        for step, parent in zip(reversed(steps), reversed(arrays[:-1]), strict=True):
            if step.write is None:
                raise ValueError(
                    f"{step.name}: its result is a read-only view while a function is being "
                    "differentiated. Write to xp.asarray(view, copy=True)."
                )
            new = step.write(parent, new)
        self.root.overwrite(new)


def is_view(out: Array, x: Array, *, default: bool) -> bool:
    """Whether the plain array `out` shares the memory of `x`; `default` if they cannot tell."""
    if not hasattr(out, "base"):
        return default
    return out is x or (out.base is not None and (out.base is x or out.base is x.base))
