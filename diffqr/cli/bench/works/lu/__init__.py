"""The LU family in the suite of factorisations."""

from diffqr.cli.bench.works.lu._works import FAMILY

__all__ = ["FAMILY"]
