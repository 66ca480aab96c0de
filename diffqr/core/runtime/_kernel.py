"""Names one instance of a kernel template, and finds the source that it is built from."""

import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import diffqr

ITEM_SIZE = {"float32": 4, "float64": 8, "complex64": 8, "complex128": 16}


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
    places = [Path(__file__).parents[3] / "csrc", *map(Path, diffqr.__path__)]
    return next(p / "kernels" for p in places if (p / "kernels" / "common").is_dir())


@functools.cache
def source_digest() -> str:
    """Changes whenever a kernel header does."""
    headers = sorted(source_dir().rglob("*.cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).hexdigest()
