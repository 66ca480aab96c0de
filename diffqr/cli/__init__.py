"""The command line, ``python -m diffqr``."""
