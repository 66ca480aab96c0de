"""The Cholesky family in the suite of factorisations."""

from diffqr.cli.bench.works.cholesky._works import FAMILY

__all__ = ["FAMILY"]
