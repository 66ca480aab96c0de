"""The functions that create an array from values, written so that gradients reach those values.

Each gets at least one array among its values. `xp` may be any namespace with a derivative.
"""

from typing import Any

from diffqr.autodiff._dtypes import Kind, dtype_kind, is_numpy_scalar
from diffqr.ops import Array


def arrays_in(x: Any) -> list[Array]:
    """The arrays in nested lists and tuples, apart from NumPy's scalars."""
    if isinstance(x, (list, tuple)):
        return [array for item in x for array in arrays_in(item)]
    return [x] if hasattr(x, "shape") and not is_numpy_scalar(x) else []


def has_kind(x: Any, kind: type) -> bool:
    """Whether `x` is of that kind, or is a nest of lists and tuples with such a leaf."""
    if isinstance(x, (list, tuple)):
        return any(has_kind(item, kind) for item in x)
    return isinstance(x, kind)


def _common_dtype(xp: Any, values: Any) -> Any:
    arrays = arrays_in(values)
    dtype = xp.result_type(*arrays)
    if has_kind(values, complex):
        return xp.result_type(dtype, xp.complex64)
    if dtype_kind(dtype) is Kind.EXACT and has_kind(values, float):
        return xp.asarray(0.0).dtype
    return dtype


def asarray(
    xp: Any, obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    """``asarray`` of an array, or of nested lists that hold some."""
    if not isinstance(obj, (list, tuple)):
        out = xp.astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy), device=device)
    else:
        dtype = _common_dtype(xp, obj) if dtype is None else dtype
        device = arrays_in(obj)[0].device if device is None else device
        out = xp.stack([xp.asarray(item, dtype=dtype, device=device) for item in obj])
    if copy is False and out is not obj:
        raise ValueError("asarray: copy=False, but the result needs a copy.")
    return out


def full(xp: Any, shape: Any, fill_value: Array, dtype: Any = None, *, device: Any = None) -> Array:
    """``full``."""
    value = xp.asarray(fill_value, dtype=dtype, device=device)
    shape = tuple(shape) if isinstance(shape, (list, tuple)) else (shape,)
    return xp.asarray(xp.broadcast_to(value, shape), copy=True)


def full_like(
    xp: Any, x: Array, /, fill_value: Array, dtype: Any = None, *, device: Any = None
) -> Array:
    """``full_like``."""
    dtype, device = x.dtype if dtype is None else dtype, x.device if device is None else device
    return xp.full(tuple(x.shape), fill_value, dtype=dtype, device=device)


def linspace(
    xp: Any,
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Array:
    """``linspace``."""
    common = _common_dtype(xp, [start, stop, 0.0])
    device = arrays_in([start, stop])[0].device if device is None else device
    start, stop = (xp.asarray(end, dtype=common, device=device) for end in (start, stop))
    steps = xp.astype(xp.arange(num, device=device), common) / max(num - endpoint, 1)
    steps = xp.reshape(steps, (num,) + (1,) * max(start.ndim, stop.ndim))
    return xp.asarray(start * (1 - steps) + stop * steps, dtype=dtype)
