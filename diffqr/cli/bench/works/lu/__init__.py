"""The benchmark of LU."""
