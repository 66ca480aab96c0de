"""The kinds of dtype, in any library."""

from enum import IntEnum
from typing import Any


class Kind(IntEnum):
    """Each holds the values of those before it. Booleans and integers are exact."""

    EXACT = 0
    REAL = 1
    COMPLEX = 2


def dtype_kind(dtype: Any) -> Kind:
    """The kind of a dtype that an array carries."""
    name = str(dtype).rpartition(".")[2]
    if name.startswith(("complex", "<c", ">c")):
        return Kind.COMPLEX
    return Kind.REAL if name.startswith(("float", "bfloat", "<f", ">f")) else Kind.EXACT
