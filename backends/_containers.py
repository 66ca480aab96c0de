"""Classes that hold one array, which the frameworks' transforms must see through."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class Container(NamedTuple):
    """A class, how to split it into an array and a static form, and how to join the two."""

    kind: type
    flatten: Callable[[Any], tuple[Any, Hashable]]
    rebuild: Callable[[Any, Any], Any]

    def to_node(self, x: Any) -> tuple[list[Any], Hashable]:
        """The children and the context of a pytree node."""
        base, form = self.flatten(x)
        return [base], form


CONTAINERS: list[Container] = []


def declare_container(
    kind: type, flatten: Callable[[Any], tuple[Any, Hashable]], rebuild: Callable[[Any, Any], Any]
) -> None:
    """Have each adapter register `kind` when it loads. Call this while diffqr is imported."""
    CONTAINERS.append(Container(kind, flatten, rebuild))
