"""LU, and the solves and determinants that are made from it."""
