"""LU, and the systems, inverses and determinants that stand on it."""
