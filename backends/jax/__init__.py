"""The JAX adapter."""

from diffqr.backends.jax._ffi import register_handlers
from diffqr.backends.jax._library import BACKEND

__all__ = ["BACKEND", "register_handlers"]
