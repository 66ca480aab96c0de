"""Prepared calls: from an eager library's arrays to a running plan, in one step of the launcher."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from diffqr.core.runtime._target import CoreUnavailable, Plan, launcher

Arrays = tuple[Any, ...]

_tables: list[dict[Any, Any]] = []


class Prepared(NamedTuple):
    """All that a call needs, once its signature is known.

    Attributes
    ----------
    makers
        One function that allocates each output, and then one for any workspace.
    stream, threads
        Functions that give the arguments of `Plan.run`, or None for 0.
    """

    plan: Plan
    makers: tuple[Callable[[], Any], ...]
    stream: Callable[[], int] | None = None
    threads: Callable[[], int] | None = None


def prepared_calls(
    admit: Callable[[Any], Any],
    expose: Callable[[Any], Any],
    prepare: Callable[[Any, Arrays], Prepared | None],
) -> Callable[[Hashable, Arrays], Arrays | None]:
    """A function ``(key, inputs)`` that gives the outputs, or None if the core has not run.

    The signature of a call is its key, with the dtype, device, shape and strides of each input.

    Parameters
    ----------
    admit, expose
        Give the DLPack capsule of an input and of an output. `admit` declines by giving None, or
        by raising.
    prepare
        ``(key, inputs)``, asked once for each signature. It declines by giving None.
    """
    try:
        native = launcher()
    except CoreUnavailable:  # whoever then asks for a target is told why
        return lambda key, inputs: None
    table: dict[Any, Any] = {}
    _tables.append(table)
    return native.Calls(table, admit, expose, prepare).run


def forget_calls() -> None:
    """Have every signature prepared again."""
    for table in _tables:
        table.clear()
