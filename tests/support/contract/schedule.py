"""Which entry takes which check, on which library and route."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.support.libraries import LIBRARIES

BOTH = ("portable", "core")
EVERY_ROUTE = (*BOTH, "auto")


def on(*libraries, routes=BOTH):
    """Values of the lib fixture. On a GPU "auto" is the core, and the strict library has none."""
    return [
        (name, route)
        for name in libraries
        for route in routes
        if (name != "strict" or route == "portable")
        and not (route == "auto" and LIBRARIES[name].on_gpu)
    ]


def portable(*libraries):
    return on(*libraries, routes=["portable"])


def core(*libraries):
    return on(*libraries, routes=["core"])


class Check(NamedTuple):
    function: Callable
    every: list
    main: list
    slow: list
    needs: Callable


CHECKS = {}


def check(*, every=(), main=(), slow=(), needs=lambda entry: True):
    """Schedule a check for each entry that has what it `needs`.

    All entries take it on `every`, and those that are no variants on `main` too. An entry that
    names it as `thorough` takes it on all three lists.
    """

    def register(function):
        name = function.__name__.removeprefix("check_")
        CHECKS[name] = Check(function, [*every], [*main], [*slow], needs)
        return function

    return register


def cases(entries, marks=()):
    """pytest's parameters (check, entry, lib), with ids such as ``qr-values-torch-core``."""
    return [case for entry in entries for case in _cases(entry, marks)]


def _cases(entry, marks):
    assert set(entry.thorough) <= set(CHECKS), f"{entry} names a check that does not exist"
    for name, (function, every, main, slow, needs) in CHECKS.items():
        setups = every + main + slow if name in entry.thorough else every + main * (not entry.label)
        for library, route in setups if needs(entry) else ():
            title = f"{name}-{library}-{route}"
            reasons = [reason for start, reason in entry.gaps.items() if title.startswith(start)]
            own = [pytest.mark.xfail(reason=reason) for reason in reasons]
            own += [pytest.mark.gpu] * LIBRARIES[library].on_gpu
            arguments = function, entry, (library, route)
            yield pytest.param(*arguments, id=f"{entry}-{title}", marks=[*marks, *own])
