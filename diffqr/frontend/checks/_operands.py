"""Checking a function's arrays, and bringing them to the form that ops take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from diffqr.backends import current_route, find_backend
from diffqr.frontend.structured._form import Form, Stored, dense
from diffqr.ops import CONJUGATED, Array, Arrays, Op, Options, Scope, Shape

if TYPE_CHECKING:
    from diffqr.backends._backend import Backend

_HALF = ("float16", "bfloat16")


class Operands:
    """The arrays of one call, in one library, on one device and in one working precision.

    Attributes
    ----------
    arrays
        In the order given. Those that are `optional` may be None. Structured ones are dense.
    dtype
        The dtype of the results, or None if it is the working one.
    """

    __slots__ = ("arrays", "backend", "dtype", "function", "names")

    def __init__(
        self,
        function: str,
        names: tuple[str, ...],
        values: Arrays,
        optional: tuple[str, ...] = (),
        promote: bool = True,
    ) -> None:
        self.function = function
        self.names = names
        backend, first = _adopt(function, names[0], values[0])
        arrays = [first]
        for i in range(1, len(names)):
            name, x = names[i], values[i]
            if x is not None or name not in optional:
                other, x = _adopt(function, name, x)
                if other is not backend and other.absorbs(backend):
                    backend = other
                elif other is not backend and not backend.absorbs(other):
                    raise TypeError(
                        f"{function}: {names[0]} is from {backend.name} but {name} is from "
                        f"{other.name}. Convert one of them, with asarray or from_dlpack."
                    )
            arrays.append(x)
        self.backend = (
            backend.for_call(function, names, arrays) if backend.may_be_split else backend
        )
        self.arrays = arrays
        self.dtype = None
        if len(arrays) > 1:
            self._require_one_device()
        if promote:
            self.promote()

    def _given(self) -> list[tuple[str, Array]]:
        pairs = zip(self.names, self.arrays, strict=True)
        return [(name, x) for name, x in pairs if x is not None]

    def _require_one_device(self) -> None:
        home, resident = None, None
        for name, x in self._given():
            place = self.backend.location(x)
            if home is None:
                home, resident = place, name
            elif place is not None and place != home:
                raise ValueError(
                    f"{self.function}: {resident} is on {home} but {name} is on {place}. "
                    "Move them to one device."
                )

    def result_dtype(self) -> Any:
        """The dtype of a function's results; TypeError if an operand does not hold numbers."""
        backend = self.backend
        dtypes = []
        for name, x in self._given():
            if _working_dtype(backend, x.dtype, x) is None:
                raise TypeError(
                    f"{self.function}: {name} must hold booleans, integers, or real or complex "
                    f"floats of half, single or double precision, got "
                    f"{backend.dtype_name(x.dtype)}. Cast it to float64 or complex128."
                )
            dtypes.append(x.dtype)
        first, common = self.arrays[0], dtypes[0]
        for dtype in dtypes[1:]:
            try:
                common = backend.promote_types(common, dtype)
            except TypeError:  # a strict library does not mix kinds
                common = backend.promote_types(
                    _working_dtype(backend, common, first), _working_dtype(backend, dtype, first)
                )
        if common not in backend.precisions and backend.dtype_name(common) in _HALF:
            return common
        return _working_dtype(backend, common, first)

    def promote(self) -> None:
        """Cast the arrays to the working dtype."""
        backend, dtype = self.backend, self.arrays[0].dtype
        for x in self.arrays:
            if x is not None and x.dtype != dtype:
                break
        else:
            if dtype in backend.precisions:
                return
        result = self.result_dtype()
        working = _working_dtype(backend, result, self.arrays[0])
        if working != result:
            self.dtype = result
        self.arrays = [
            x if x is None or x.dtype == working else backend.cast(x, working) for x in self.arrays
        ]

    def require_matrix(self, index: int) -> None:
        """Raise unless that operand is a stack of matrices."""
        name, x = self.names[index], self.arrays[index]
        if x.ndim < 2:
            remedy = f" For one column, pass {name}[:, None]." if x.ndim == 1 else ""
            raise ValueError(
                f"{self.function}: {name} must have shape (..., m, n), "
                f"got {tuple(x.shape)}.{remedy}"
            )

    def require_countable_columns(self) -> None:
        """Raise unless the working precision holds the number of each column, as pivoting needs."""
        x = self.arrays[0]
        if x.shape[-1] > 2**24 and self.backend.precisions[x.dtype] in ("float32", "complex64"):
            raise self.misfit(
                "single precision pivots at most 2^24 columns", "Cast to double precision."
            )

    def misfit(self, requirement: str, remedy: str = "") -> ValueError:
        """The error for shapes that do not fit together."""
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in self._given())
        return ValueError(f"{self.function}: {requirement}, got {shapes}. {remedy}".rstrip())

    def broadcast(self, ranks: Sequence[int]) -> None:
        """Give the operands one batch shape, before their last `ranks` axes."""
        pairs = list(zip(self.arrays, ranks, strict=True))
        batches = [tuple(x.shape)[:-rank] for x, rank in pairs if x is not None]
        batch, alike = batches[0], True
        for other in batches[1:]:
            if len(other) != len(batch) or other != batch:
                batch, alike = self._common_shape(batch, other), False
        if alike:
            return
        self.arrays = [
            x
            if x is None or tuple(x.shape[:-rank]) == batch
            else self.backend.stretch(x, (*batch, *x.shape[-rank:]))
            for x, rank in pairs
        ]

    def _common_shape(self, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
        # Sizes may be symbolic, which NumPy's broadcast_shapes would make concrete.
        if len(a) < len(b):
            a, b = b, a
        common = list(a[: len(a) - len(b)])
        for i, j in zip(a[len(a) - len(b) :], b, strict=True):
            if i != j and i != 1 and j != 1:
                raise self.misfit("the batch axes must broadcast")
            common.append(j if i == 1 else i)
        return tuple(common)

    def scope(self) -> Scope:
        """The library and the current route, for a function that runs several ops."""
        return Scope(self.backend, current_route())

    def run(self, op: Op, options: Options = ()) -> Arrays:
        """Run `op` on the current route. Its outputs are in the working precision."""
        return self.backend.apply(op, tuple(self.arrays), options, current_route())

    def locally(
        self, function: Callable[..., Arrays], shapes: Sequence[Shape], *arguments: Any
    ) -> Arrays:
        """`run` for ``function(scope, *arrays, *arguments)``, which needs whole matrices.

        It may use the namespace freely. Its outputs have these `shapes` after the batch axes.
        """
        inputs = tuple(self.arrays)
        return self.backend.locally(function, inputs, shapes, arguments, current_route())

    def result(self, y: Array) -> Array:
        """`y` in the dtype of the results."""
        return y if self.dtype is None else self.backend.cast(y, self.dtype)

    def apply(self, op: Op, options: Options = ()) -> Arrays:
        """`run`, with the outputs as results."""
        outputs = self.run(op, options)
        if self.dtype is None:
            return outputs
        return tuple([self.backend.cast(y, self.dtype) for y in outputs])


def rerun(op: Op, inputs: Arrays, options: Options) -> Arrays | None:
    """The outputs of `op`, if the core has run it on operands just like these; else None.

    Such operands need no check and no conversion, which cost more than a small kernel does.
    """
    backend = find_backend(inputs[0])
    return None if backend is None else backend.rerun(op, inputs, options, current_route())


def apply_in_place(function: str, op: Op, x: Stored, options: Options = ()) -> Arrays:
    """Run an op of `CONJUGATED` on `x`, leaving the flags for the core to apply as it reads."""
    form = x.form
    view = dense(x.base, Form(form.structure, form.unit_diagonal, form.transposed))
    operands = Operands(function, op.inputs, (view,))
    return operands.apply(CONJUGATED[op.name] if form.conjugated else op, options)


def _adopt(function: str, name: str, x: Any) -> tuple[Backend, Array]:
    """The backend of `x`, and `x` as a dense array of it."""
    if isinstance(x, Stored):
        x = x.to_dense()
    backend = find_backend(x)
    if backend is not None:
        storage = backend.storage(x)
    else:  # the sparse types of SciPy, CuPy and JAX count their stored elements
        storage = "sparse" if hasattr(x, "nnz") or hasattr(x, "nse") else "foreign"
    if storage == "dense" and backend is not None:
        return backend, x
    if storage != "foreign":
        raise TypeError(
            f"{function}: {name} must be a dense array, got a {storage} one. Convert it first."
        )
    import numpy as np

    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{function}: {name} must be a rectangular array: {error}") from None
    if array.dtype == object and array.ndim == 0:
        raise TypeError(f"{function}: {name} must be an array, got {type(x).__name__}.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return _adopt(function, name, array)


def _working_dtype(backend: Backend, dtype: Any, like: Array) -> Any:
    """The dtype that `dtype` is computed in, or None if it has none."""
    if dtype in backend.precisions:
        return dtype
    name = backend.dtype_name(dtype)
    if name in _HALF:
        return backend.dtype("float32")
    if name.startswith(("bool", "int", "uint")):
        return backend.default_float(like)
    return None
