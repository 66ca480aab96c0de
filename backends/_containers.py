"""Classes that hold one array, which the frameworks' transforms must see through."""

CONTAINERS: list[type] = []


def declare_container(kind: type) -> None:
    """Have each adapter register a dataclass as a pytree. Call this while diffqr is imported."""
    CONTAINERS.append(kind)
