"""Names one instance of a kernel template, and finds the source that it is built from."""

import functools
import hashlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

ITEM_SIZE = {"float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
ITEM_SIZE |= {"int32": 4, "int64": 8}
REAL_PART = {"complex64": "float32", "complex128": "float64"}
WHOLE_GRID = 0  # a kernel's `cluster`, if all its blocks must be resident at once


class Kernel(NamedTuple):
    """A struct in `header`, with the size of its blocks and their room in shared memory."""

    header: str
    name: str
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    teams: int = 1  # independent groups of threads in a block

    @property
    def symbol(self) -> str:
        """The function's name, which is what a profiler shows."""
        return "_".join(["diffqr", *re.findall(r"\w+", self.name)])

    @property
    def source(self) -> str:
        return (
            f'#include "{self.header}"\n'
            f"using Kernel = {self.name};\n"
            f'static_assert(Kernel::threads == {self.threads}, "wrong number of threads");\n'
            f"static_assert(sizeof(Kernel::Shared) <= {max(self.shared_bytes, 1)},"
            ' "too little shared memory");\n'
            f"DIFFQR_ENTRY({self.symbol}, Kernel)\n"
        )


def instance(template: str, *arguments: str | int) -> str:
    """Spell a C++ template with its arguments."""
    words = (str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"{template}<{', '.join(words)}>"


@functools.cache
def source_dir() -> Path:
    """The kernels' folder: a checkout's own, else the copy installed beside the launcher."""
    places = [Path(__file__).parents[3] / "csrc", *map(Path, sys.modules["diffqr"].__path__)]
    folders = [place / "kernels" for place in places]
    return next((folder for folder in folders if (folder / "common").is_dir()), folders[-1])


@functools.cache
def source_digest(header: str | Path) -> str:
    """Changes whenever `header` does, or any that it includes."""
    path = source_dir() / header
    text = path.read_text()
    # A compiler looks beside the header first, and then in the kernels' folder.
    names = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    included = [path.parent / name if (path.parent / name).exists() else name for name in names]
    return hashlib.sha256("".join([text, *map(source_digest, included)]).encode()).hexdigest()
