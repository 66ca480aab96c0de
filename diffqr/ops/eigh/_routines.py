"""The library's own Hermitian eigensolver, kept from raising."""

from typing import Any

from diffqr.ops._iterative import nan_on_failure
from diffqr.ops._scope import Scope, routine
from diffqr.ops._spec import Array, Arrays


def eigh_from(linalg: Any, x: Array, vectors: bool) -> Arrays:
    """The results of `eigh`, from a module with the standard's functions."""
    return tuple(linalg.eigh(x))[::-1] if vectors else (linalg.eigvalsh(x),)


@routine
def eigh(scope: Scope, x: Array, vectors: bool) -> Arrays:
    """The vectors, if asked for, and the ascending values of finite Hermitian matrices.

    Both are NaN where the iteration does not converge. LAPACK needs only the lower triangle.
    """
    # The values alone need a check, which branches. NumPy's LinAlgError is a ValueError.
    xp, full = scope.xp, vectors or not scope.is_eager(x)
    results = nan_on_failure(xp, lambda stack: eigh_from(xp.linalg, stack, full), ValueError, x)
    return results if vectors else results[-1:]
