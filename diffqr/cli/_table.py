"""Rows of results as text."""

from collections.abc import Iterable, Mapping
from typing import Any

Row = dict[str, Any]
"""One result. A row that failed says why under "failure"."""


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def _cells(keys: Iterable[str], row: Row | None) -> list[str]:
    return [key.replace("_", " ") if row is None else _cell(row.get(key)) for key in keys]


def line(widths: Mapping[str, int], row: Row | None = None) -> str:
    """One aligned line with the given keys of `row`, or the header if there is no row."""
    text = " ".join(map(str.rjust, _cells(widths, row), widths.values()))
    return f"{text}\n    FAILED: {row['failure']}" if row and "failure" in row else text


def markdown(keys: Iterable[str], rows: list[Row]) -> str:
    """A Markdown table of those `keys` that some row has."""
    keys = [key for key in keys if any(row.get(key) is not None for row in rows)]
    rule = ["--" if any(isinstance(row.get(key), str) for row in rows) else "--:" for key in keys]
    lines = [_cells(keys, None), rule, *(_cells(keys, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
