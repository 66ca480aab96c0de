"""The benchmark, ``python -m diffqr bench``: every result is checked before it is timed."""
