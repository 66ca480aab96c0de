"""The torch adapter."""

from diffqr.backends.torch._library import BACKEND

__all__ = ["BACKEND"]
