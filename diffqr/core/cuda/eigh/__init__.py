"""Hermitian eigenproblems on CUDA."""
