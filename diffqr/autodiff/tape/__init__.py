"""Reverse-mode differentiation for the libraries that have none: NumPy, CuPy and the like."""

from diffqr.autodiff.tape._engine import find_tape

__all__ = ["find_tape"]
