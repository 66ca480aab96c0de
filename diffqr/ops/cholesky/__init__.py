"""The Cholesky factorisation, and the solve with its factor."""
