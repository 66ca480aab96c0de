"""Moving arrays between libraries."""

from typing import Any

from diffqr.backends import find_backend
from diffqr.frontend._form import Stored
from diffqr.frontend.checks._options import choice, flag
from diffqr.ops import Array

_ONE_PART = {"DTensor": "x.to_local() or x.full_tensor()", "dask": "x.compute()"}


def from_dlpack(x: Any, /, *, backend: Any, device: Any = None, copy: bool | None = None) -> Array:
    """Give `x` to another library, with the same values and dtype, sharing memory if that is safe.

    Parameters
    ----------
    x : array
        Of any library that has ``__dlpack__``. It must not need gradients.
    backend : {"torch", "jax", "cupy", "numpy"} or namespace
        The library of the result.
    device : optional
        "cpu", "cuda", "cuda:1", or a device of `backend`. Without it the array stays where it is.
    copy : bool, optional
        True always copies. False never does, and raises a ValueError with the cause instead.

    Returns
    -------
    array
        Work on it follows the work that is queued on the current stream of `x`'s library. Memory
        that is shared with JAX must not be written to.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> x = np.eye(2)
    >>> np.shares_memory(diffqr.from_dlpack(x, backend="numpy"), x)
    True
    """
    from diffqr.backends import dlpack

    if isinstance(backend, str):
        choice("from_dlpack", "backend", backend, tuple(dlpack.LIBRARIES))
    elif not hasattr(backend, "from_dlpack") and getattr(backend, "__name__", "") != "jax":
        raise TypeError(
            "from_dlpack: backend must be a library's name or a namespace with from_dlpack, "
            f"got {type(backend).__name__}."
        )
    if copy is not None:
        copy = flag("from_dlpack", "copy", copy)
    if isinstance(x, Stored):
        raise TypeError("from_dlpack: x is a structured operand. Pass x.data or x.to_dense().")
    owner = find_backend(x)
    if owner is not None and (storage := owner.storage(x)) not in ("dense", "foreign"):
        raise TypeError(
            f"from_dlpack: x must be a dense array, got a {storage} one. Convert it first."
        )
    if owner is not None and owner.name in _ONE_PART:
        raise TypeError(
            f"from_dlpack: x must lie on one device, got a {owner.name} array. "
            f"Pass {_ONE_PART[owner.name]}."
        )
    return dlpack.transfer(x, dlpack.find_endpoint(backend), device, copy)
