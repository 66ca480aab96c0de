"""The CuPy adapter."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat.cupy as xp
import cupy

from diffqr import core
from diffqr.backends._ndarray import NdarrayBackend
from diffqr.backends._prepare import choose_target
from diffqr.ops import Array, Arrays, Op, Options

_PLATFORM = "rocm" if cupy.cuda.runtime.is_hip else "cuda"
_ALWAYS_QUIET = nullcontext()
_TF32 = os.environ.get("CUPY_TF32", "0") not in ("", "0")


class CupyBackend(NdarrayBackend):
    def address(self, x: Array) -> int:
        return x.data.ptr

    def export(self, x: Array) -> Any:
        return x.__dlpack__(stream=-1)  # the default records an event, which breaks graph capture

    def target(self, op: Op, inputs: Arrays, options: Options, route: str) -> core.Target | None:
        return choose_target(op, inputs, options, _PLATFORM, inputs[0].data.device_id, route)

    def stream(self) -> int:
        return cupy.cuda.get_current_stream().ptr

    def is_at_hand(self, x: Array) -> bool:
        data = x.data
        return not data.ptr % x.itemsize and data.device_id == cupy.cuda.runtime.getDevice()

    def quiet(self) -> AbstractContextManager[Any]:
        return _ALWAYS_QUIET

    def cast(self, x: Array, dtype: Any) -> Array:
        with x.device:
            return self.readable(x).astype(dtype)

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        if outputs := self.rerun(op, inputs, options, route):
            return outputs
        index = inputs[0].data.device_id
        if index != cupy.cuda.runtime.getDevice():  # CuPy allocates on the current device
            with cupy.cuda.Device(index):
                return self.apply(op, inputs, options, route)
        target = self.target(op, inputs, options, route)
        if target is None:
            inputs = tuple(None if x is None else self.readable(x) for x in inputs)
            return super().apply(op, inputs, options, "never")
        return self.launch(target, op, inputs, options)

    def matmul(self, a: Array, b: Array) -> Array:
        if not _TF32:
            return a @ b
        wide = cupy.promote_types(a.dtype, cupy.float64)
        return (a.astype(wide, copy=False) @ b.astype(wide, copy=False)).astype(a.dtype, copy=False)

    def solve_triangular(self, t: Array, b: Array, upper: bool, unit_diagonal: bool) -> Array:
        from cupyx.scipy.linalg import solve_triangular  # slow to import; the core does without it

        return solve_triangular(t, b, lower=not upper, unit_diagonal=unit_diagonal)


BACKEND = CupyBackend(cupy, xp)
