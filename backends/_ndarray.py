"""What NumPy and CuPy share: eager arrays with byte strides, and the same LAPACK wrappers."""

from abc import abstractmethod
from typing import Any

import numpy as np

from diffqr.backends._backend import Backend
from diffqr.backends._launch import find_problem
from diffqr.ops import Array, Arrays, Op, Options


class NdarrayBackend(Backend):
    """An adapter for `module`, which is NumPy or CuPy."""

    def __init__(self, module: Any, xp: Any) -> None:
        super().__init__(module.__name__, xp)
        self.module = module

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def default_float(self, x: Array) -> Any:
        return self.dtype("float64")

    def qr(self, x: Array, mode: str) -> Arrays:
        factors = self.module.linalg.qr(x, mode=mode)
        return (factors,) if mode == "r" else tuple(factors)

    def geqrf(self, x: Array) -> Arrays:
        transposed, tau = self.module.linalg.qr(x, mode="raw")
        return transposed.swapaxes(-1, -2), tau

    @abstractmethod
    def address(self, x: Array) -> int:
        """The pointer to the first element of `x`."""

    @abstractmethod
    def export(self, x: Array) -> Any:
        """A DLPack capsule of `x`, made without ordering any streams."""

    def readable(self, x: Array) -> Array:
        """`x`, or a copy if a kernel could not address its elements where they lie."""
        offsets = self.address(x)
        for stride in x.strides:
            offsets |= stride
        if offsets % x.itemsize:  # copied as bytes, since CuPy's own kernels would fault too
            return x[..., None].view(np.uint8).copy().view(x.dtype)[..., 0]
        return x

    def launch(self, target: Any, op: Op, inputs: Arrays, options: Options, stream: int) -> Arrays:
        """Run `op` in the core."""
        dtype, empty = inputs[0].dtype, self.module.empty
        size = dtype.itemsize
        layouts: list[Any] = []
        operands = []
        for x in inputs:
            if x is None:
                layouts.append(None)
                continue
            x = self.readable(x)
            layouts.append((x.shape, tuple([stride // size for stride in x.strides])))
            operands.append(x)
        problem = find_problem(target, op, self.precisions[dtype], tuple(layouts), options)
        outputs = tuple([empty(shape, dtype) for shape in problem.shapes])
        operands += outputs
        plan = problem.plan
        if plan.workspace:
            operands.append(empty(plan.workspace, np.uint8))
        plan.run([self.export(x) for x in operands], stream)
        return outputs
