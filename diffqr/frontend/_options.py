"""Checking keyword options, which ops take as plain Python values."""

import math
from numbers import Real
from typing import Any


def choice(function: str, name: str, value: Any, choices: tuple[str, ...]) -> str:
    """`value`, if it is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(map(repr, choices[:-1]))
    raise ValueError(f"{function}: {name} must be {listed} or {choices[-1]!r}, got {value!r}.")


def flag(function: str, name: str, value: Any) -> bool:
    """`value` as a bool, if it is Python's or NumPy's."""
    if type(value).__name__ == "bool":
        return bool(value)
    raise ValueError(f"{function}: {name} must be True or False, got {value!r}.")


def tolerance(function: str, name: str, value: Any) -> float | None:
    """`value` as a float, if it is a finite number that is not negative; or None."""
    if value is None:
        return None
    if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
        return float(value)
    raise ValueError(f"{function}: {name} must be None or a finite number >= 0, got {value!r}.")
