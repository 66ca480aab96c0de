"""What NumPy and CuPy share: eager arrays with byte strides, and the same LAPACK wrappers."""

from abc import abstractmethod
from typing import Any

import numpy as np

from diffqr import core
from diffqr.backends._backend import Backend
from diffqr.backends._prepare import Precedent, Problem, find_precedent, find_problem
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

    @abstractmethod
    def target(self, op: Op, inputs: Arrays, options: Options, route: str) -> core.Target | None:
        """`choose_target` for the device of the inputs."""

    def stream(self) -> int:
        """The handle of the current stream."""
        return 0

    def is_at_hand(self, x: Array) -> bool:
        """Whether `x` starts at a whole element's address, on the current device."""
        return x.itemsize > 0 and not self.address(x) % x.itemsize

    def readable(self, x: Array) -> Array:
        """`x`, or a copy if a kernel could not address its elements where they lie."""
        offsets = self.address(x)
        for stride in x.strides:
            offsets |= stride
        if offsets % x.itemsize:  # copied as bytes, since CuPy's own kernels would fault too
            return x[..., None].view(np.uint8).copy().view(x.dtype)[..., 0]
        return x

    def rerun(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays | None:
        precedent = None if route == "never" else self._precedent(op, inputs, options)
        if precedent is None or (problem := precedent.problem) is None:
            return None
        if not problem.target.gpu and self.target(op, inputs, options, route) is not problem.target:
            return None
        return self._run(problem, inputs)

    def launch(self, target: core.Target, op: Op, inputs: Arrays, options: Options) -> Arrays:
        """Run `op` in the core."""
        dtype = inputs[0].dtype
        inputs = tuple([None if x is None else self.readable(x) for x in inputs])
        layouts = [
            None if x is None else (x.shape, tuple([s // dtype.itemsize for s in x.strides]))
            for x in inputs
        ]
        problem = find_problem(target, op, self.precisions[dtype], tuple(layouts), options)
        if precedent := self._precedent(op, inputs, options):
            precedent.problem = problem
        return self._run(problem, inputs)

    def _precedent(self, op: Op, inputs: Arrays, options: Options) -> Precedent | None:
        description: list[Any] = [self]
        for x in inputs:
            if x is None:
                description.append(None)
            elif type(x) is self.module.ndarray and self.is_at_hand(x):
                description += x.dtype, x.shape, x.strides
            else:
                return None
        return find_precedent(op, options, *description)

    def _run(self, problem: Problem, inputs: Arrays) -> Arrays:
        dtype, empty = inputs[0].dtype, self.module.empty
        outputs = tuple([empty(shape, dtype) for shape in problem.shapes])
        plan = problem.plan
        capsules = [self.export(x) for x in inputs + outputs if x is not None]
        if plan.workspace:
            capsules.append(self.export(empty(plan.workspace, np.uint8)))
        plan.run(capsules, self.stream())
        return outputs
