"""Diagonal, triangular and adjoint operands."""
