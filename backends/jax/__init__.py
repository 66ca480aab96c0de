"""The JAX adapter."""

from diffqr.backends.jax._library import BACKEND

__all__ = ["BACKEND"]
