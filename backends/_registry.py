"""What adapters are told and tell: the classes of arrays, and those that hold one array."""

import sys

from diffqr.backends._backend import Backend

BY_TYPE: dict[type, Backend] = {}
"""The adapter of the arrays of exactly each class."""

CONTAINERS: list[type] = []


def register_backend(kind: type, backend: Backend) -> None:
    """Make `backend` the adapter of the arrays of exactly that class."""
    BY_TYPE[kind] = backend


def declare_container(kind: type) -> None:
    """Have each adapter register a dataclass as a pytree. Call this while diffqr is imported."""
    CONTAINERS.append(kind)


def is_dtensor(x: object) -> bool:
    """Whether `x` is a DTensor, without importing their module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)
