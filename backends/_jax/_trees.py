"""diffqr's containers as pytrees of JAX."""

import jax

from diffqr.backends._containers import Container


def register_container(container: Container) -> None:
    """Let jit, vmap and grad reach the array inside."""
    jax.tree_util.register_pytree_node(
        container.kind, container.to_node, lambda form, leaves: container.rebuild(leaves[0], form)
    )
