"""The JAX adapter."""

from diffqr.backends._jax._library import BACKEND

__all__ = ["BACKEND"]
