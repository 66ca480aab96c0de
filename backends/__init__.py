"""The adapters, which turn any op into an operation of one array library.

An adapter is imported when the first array of its library arrives.
"""

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any

from diffqr.backends._backend import Backend
from diffqr.backends._registry import BY_TYPE, declare_container, is_dtensor, register_backend
from diffqr.backends._route import ROUTES, current_route, take_route

__all__ = [
    "ROUTES",
    "Backend",
    "current_route",
    "declare_container",
    "enter_route",
    "find_backend",
    "register_backend",
    "share_containers",
]


def find_backend(x: object) -> Backend | None:
    """The adapter of the library that `x` belongs to, or None if `x` is no array."""
    # torch.compile traces this function, and would guard on the contents of a cache.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if not torch.compiler.is_dynamo_compiling() and type(x) in BY_TYPE:
            return BY_TYPE[type(x)]
        from diffqr.backends.torch import BACKEND

        if type(x) is not torch.Tensor and is_dtensor(x):
            from diffqr.backends.torch import _dtensor

            return _dtensor.BACKEND
        return BACKEND
    backend = BY_TYPE.get(type(x))
    if backend is None:
        backend = _load_backend(x)
        if backend is not None:
            BY_TYPE[type(x)] = backend
    return backend


def _load_backend(x: object) -> Backend | None:
    import array_api_compat as compat

    if isinstance(x, type) or not hasattr(x, "dtype") or not compat.is_array_api_obj(x):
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
