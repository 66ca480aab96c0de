"""The functions that the tape records: rows of the tables, and the two that join arrays."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from diffqr.autodiff.tape._graph import Edge, bare
from diffqr.autodiff.tape.rules import Rule, along

# Where a rule's reads lie in (*operands, slot, out).
_READS = {"x": 0, "y": 1, "like": -2, "out": -1}


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], Sequence[Any]]:
    """The function that gives those items of a tuple, as a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


class Tabled:
    """A function with one rule for each operand. Those at the places `kept` serve another's."""

    def __init__(
        self, name: str, evaluate: Callable[..., Any], rules: Sequence[Rule | None]
    ) -> None:
        self.name = name
        self.evaluate = evaluate
        self.count = len(rules)
        self.kept: set[int] = set()
        self.rules = []
        for index, rule in enumerate(rules):
            if rule is None:
                continue
            parameters = list(inspect.signature(rule).parameters.values())[2:]
            reads = [_READS[p.name] for p in parameters if p.kind is p.POSITIONAL_ONLY]
            self.kept.update(set(reads) - {index})
            self.rules.append((index, rule, _picker(reads)))
        options = parameters[len(reads) :]
        self.positions = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in options)
        self.keywords = frozenset(p.name for p in options)

    def takes(self, args: Any, kwargs: Any) -> bool:
        """Whether the rules know these options."""
        return len(args) <= self.positions and self.keywords.issuperset(kwargs)

    def refusal(self, kwargs: Any) -> TypeError:
        """The error for a traced call with other options."""
        extra = ", ".join(sorted(kwargs.keys() - self.keywords)) or "so many positional options"
        return TypeError(
            f"{self.name}: its derivative rule does not take {extra}. "
            "Call it as the Array API standard has it."
        )

    def edges(
        self, slots: list[Any], values: list[Any], out: Any, args: Any, kwargs: Any
    ) -> list[Edge]:
        edges: list[Edge] = []
        for index, rule, pick in self.rules:
            if (slot := slots[index]) is not None:
                edges.append((slot, rule, pick((*values, slot, out)), args, kwargs))
        return edges


class Join:
    """``concat`` or ``stack``, whose operands each get their part of the cotangent."""

    def __init__(self, function: Callable[..., Any], *, stacks: bool) -> None:
        self.evaluate: Callable[..., Any] = lambda *arrays, axis: function(arrays, axis=axis)
        self.stacks = stacks

    def edges(
        self, slots: list[Any], values: list[Any], out: Any, args: Any, kwargs: Any
    ) -> list[Edge]:
        axis, end = kwargs["axis"], 0
        edges: list[Edge] = []
        for slot, value in zip(slots, values, strict=True):
            start, end = end, end + (1 if self.stacks else bare(value).shape[axis])
            if slot is not None:
                edges.append(
                    (slot, _part, (), (axis, start if self.stacks else slice(start, end)), {})
                )
        return edges


def _part(xp: Any, g: Any, axis: int, index: int | slice) -> Any:
    return along(g, axis, index)
