"""The torch adapter."""

from diffqr.backends._torch._library import BACKEND

__all__ = ["BACKEND"]
