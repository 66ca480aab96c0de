"""The NumPy adapter."""

import math
from typing import Any

import array_api_compat.numpy as xp
import numpy as np

from diffqr import core
from diffqr.backends._ndarray import NdarrayBackend
from diffqr.backends._prepare import choose_target, inner_route
from diffqr.ops import Array, Arrays, Op, Options


class NumpyBackend(NdarrayBackend):
    def storage(self, x: Array) -> str:
        if type(x) is np.ndarray and x.dtype.isnative:
            return "dense"
        return "masked" if isinstance(x, np.ma.MaskedArray) else "foreign"

    def address(self, x: Array) -> int:
        return x.ctypes.data

    def export(self, x: Array) -> Any:
        return x.__dlpack__(max_version=(1, 0))  # the legacy capsule refuses read-only arrays

    def target(self, op: Op, inputs: Arrays, options: Options, route: str) -> core.Target | None:
        return choose_target(op, inputs, options, "cpu", 0, route)

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        target = self.target(op, inputs, options, route)
        if target is None:
            return self.run_portable(op, inputs, options, inner_route("cpu", route))
        return self.rerun(op, inputs, options, route) or self.launch(target, op, inputs, options)

    def uses_lapack(self, x: Array) -> bool:
        return True

    def pivot_order(self, x: Array) -> Array:
        # LAPACK takes a Python call per matrix, and the array steps a few dozen per column.
        if math.prod(x.shape[:-2]) > 16 * x.shape[-1] and x.shape[-1] <= 8:
            return super().pivot_order(x)
        from scipy.linalg import qr  # slow to import, and plain qr does without it

        order = np.empty((*x.shape[:-2], x.shape[-1]), np.intp)
        for index in np.ndindex(x.shape[:-2]):
            order[index] = qr(x[index], mode="raw", pivoting=True, check_finite=False)[-1]
        return order

    def solve_triangular(self, t: Array, b: Array, upper: bool, unit_diagonal: bool) -> Array:
        # BLAS takes a Python call per matrix, and the substitution a few per row.
        if math.prod(b.shape[:-2]) > 2 * t.shape[-1]:
            return super().solve_triangular(t, b, upper, unit_diagonal)
        from scipy.linalg import get_blas_funcs  # slow to import, and qr does without it

        # Unlike scipy.linalg.solve_triangular, trsm does not raise at a zero pivot.
        trsm = get_blas_funcs("trsm", dtype=b.dtype)
        x = np.empty(b.shape, b.dtype)
        for index in np.ndindex(b.shape[:-2]):
            x[index] = trsm(1.0, t[index], b[index], lower=not upper, diag=unit_diagonal)
        return x


BACKEND = NumpyBackend(np, xp)
