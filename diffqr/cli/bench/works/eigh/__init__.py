"""`eigh` and `eigvalsh` in the suite of factorisations."""

from diffqr.cli.bench.works.eigh._works import FAMILY

__all__ = ["FAMILY"]
