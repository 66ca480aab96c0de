"""Nests that are passed along without being differentiated, and so may have any shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from diffqr.autodiff._containers import Items, Mould, open_container
from diffqr.autodiff._pytrees import is_compiling
from diffqr.frontend._form import Form
from diffqr.frontend.structured import _classes as _structured
from diffqr.frontend.structured._classes import Structured

_MOST_TRACED = 100_000  # torch.compile has no identities, so a cycle must end at a count


class _Container(NamedTuple):
    """A container, in which numbers stand for the objects."""

    number: int
    mould: Mould
    items: Items
    attributes: Items


class Web:
    """A nest without its leaves. It may be cyclic or deep. What it holds twice stays one object.

    With `pytrees`, it looks into the containers that are registered with JAX or torch.
    """

    def __init__(self, nest: Any, leaves: list[Any], pytrees: bool) -> None:
        self.containers: list[_Container] = []
        self.leaves: list[tuple[int, Form | None]] = []
        objects, numbers, compiling = [nest], {}, is_compiling()
        if not compiling:
            numbers[id(nest)] = 0

        def numbered(children: Items) -> Items:
            found = {}
            for key, x in children.items():
                found[key] = len(objects) if compiling else numbers.setdefault(id(x), len(objects))
                if found[key] == len(objects):
                    objects.append(x)
            pending.extend(reversed(list(found.values())))
            return found

        pending, done = [0], set()
        while pending:
            number = pending.pop()
            if number in done:
                continue
            done.add(number)
            if compiling and number > _MOST_TRACED:
                raise ValueError("torch.compile cannot trace a cyclic argument.")
            x = objects[number]
            opened = open_container(x, caches=True, pytrees=pytrees)
            if opened is not None:
                attributes = opened[1] and numbered(opened[1])
                self.containers.append(
                    _Container(number, opened[2], numbered(opened[0]), attributes)
                )
                continue
            leaf, form = _structured.flatten(x) if isinstance(x, Structured) else (x, None)
            leaves.append(leaf)
            self.leaves.append((number, form))

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """A new nest of `leaves`."""
        made = {
            number: leaf if form is None else _structured.rebuild(leaf, form)
            for (number, form), leaf in zip(self.leaves, leaves, strict=True)
        }
        # What can change exists from the start, so that a cycle can lead back to it.
        for container in self.containers:
            if (new := container.mould.empty()) is not None:
                made[container.number] = new
        pending = self.containers[::-1]
        while pending:
            waiting = [container for container in pending if not _fill(container, made)]
            if len(waiting) == len(pending):
                name = pending[0].mould.kind.__name__
                raise ValueError(f"Cannot copy a {name} that holds itself.")
            pending = waiting
        return made[0]


def _fill(container: _Container, made: dict[int, Any]) -> bool:
    """Make the container, if its children exist."""
    number, mould, items, attributes = container
    children: Items = {}
    named: Items = {}
    for numbers, found in ((items, children), (attributes, named)):
        for key, i in numbers.items():
            if i not in made:
                return False
            found[key] = made[i]
    made[number] = mould.fill(made.get(number), children, named)
    return True


def unravel(nest: Any, *, pytrees: bool = True) -> tuple[list[Any], Web]:
    """The leaves of `nest`, each once, and the rest of it."""
    leaves: list[Any] = []
    return leaves, Web(nest, leaves, pytrees)
