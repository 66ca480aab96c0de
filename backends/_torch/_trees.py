"""diffqr's containers as pytrees of torch."""

from typing import Any

# torch.func and torch.export read this registry, which has no other name.
from torch.utils._pytree import GetAttrKey, register_pytree_node

from diffqr.backends._containers import Container


def register_container(container: Container) -> None:
    """Let torch.func and torch.export reach the tensor inside."""

    def with_keys(x: Any) -> tuple[list[Any], Any]:
        base, form = container.flatten(x)
        return [(GetAttrKey("base"), base)], form

    register_pytree_node(
        container.kind,
        container.to_node,
        lambda leaves, form: container.rebuild(next(iter(leaves)), form),
        flatten_with_keys_fn=with_keys,
    )
