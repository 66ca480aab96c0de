"""The Cholesky factorisation, its solve and their pullbacks."""
