"""The adapters, which turn any op into an operation of one array library.

An adapter is imported when the first array of its library arrives.
"""

from __future__ import annotations

import functools
import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from diffqr.backends._containers import declare_container
from diffqr.backends._route import ROUTES, current_route, take_route

if TYPE_CHECKING:
    from diffqr.backends._backend import Backend

__all__ = [
    "ROUTES",
    "current_route",
    "declare_container",
    "enter_route",
    "find_backend",
    "register_backend",
    "share_containers",
]

_by_type: dict[type, Backend] = {}


def find_backend(x: object) -> Backend | None:
    """The adapter of the library that `x` belongs to, or None if `x` is no array."""
    # torch.compile traces this function, and would guard on the contents of a cache.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if not torch.compiler.is_dynamo_compiling() and type(x) in _by_type:
            return _by_type[type(x)]
        from diffqr.backends.torch import BACKEND

        if type(x) is not torch.Tensor and is_dtensor(x):
            from diffqr.backends.torch import _dtensor

            return _dtensor.BACKEND
        return BACKEND
    backend = _by_type.get(type(x))
    if backend is None:
        backend = _load_backend(x)
        if backend is not None:
            _by_type[type(x)] = backend
    return backend


def is_dtensor(x: object) -> bool:
    """Whether `x` is a DTensor, without importing their module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def register_backend(kind: type, backend: Backend) -> None:
    """Make `backend` the adapter of the arrays of exactly that class."""
    _by_type[kind] = backend


def _load_backend(x: object) -> Backend | None:
    import array_api_compat as compat

    if not hasattr(x, "dtype") or not compat.is_array_api_obj(x):
        return None
    xp = compat.array_namespace(x)
    if compat.is_numpy_namespace(xp):
        from diffqr.backends import _numpy

        return _numpy.BACKEND
    if compat.is_cupy_namespace(xp):
        from diffqr.backends import _cupy

        return _cupy.BACKEND
    if compat.is_jax_namespace(xp):
        from diffqr.backends import jax

        return jax.BACKEND
    if compat.is_dask_namespace(xp):
        from diffqr.backends.sharded import _dask

        return _dask.BACKEND
    return _generic_backend(xp)


@functools.cache
def _generic_backend(xp: Any) -> Backend:
    from diffqr.backends._backend import Backend

    return Backend(xp.__name__, xp)


def share_containers(base: object) -> None:
    """Load the adapters whose transforms may be handed a container of `base`."""
    backend = find_backend(base)
    if backend is not None and backend.name == "numpy" and "jax" in sys.modules:
        import diffqr.backends.jax  # noqa: F401


def enter_route(route: str) -> AbstractContextManager[None]:
    """A context in which this thread's calls take `route`."""
    if "jax" in sys.modules:
        # jax.jit looks its cache up before any array reaches diffqr.
        import diffqr.backends.jax  # noqa: F401
    return take_route(route)
