"""The JAX adapter."""

from diffqr.backends.jax._ffi import register_handlers
from diffqr.backends.jax._library import BACKEND, JaxBackend
from diffqr.backends.jax._mesh import MESH

JaxBackend.on_mesh = MESH

__all__ = ["BACKEND", "register_handlers"]
