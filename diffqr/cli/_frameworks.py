"""Each framework as its users drive it: placing arrays, taking a gradient, timing a whole call."""

import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace, to_device

import diffqr

DTYPES = ("float32", "float64", "complex64", "complex128")

Function = Callable[..., Any]

_BUDGET_SECONDS = 0.05  # for the repeats of one measurement


def settle() -> None:
    """Wait until another library's threads, which spin after its last call, leave the cores."""
    time.sleep(0.1)


def median_ms(measure: Callable[[], float], *, least: int = 3) -> float:
    """The median of `least` to 101 results of `measure`, as many as the budget allows."""
    deadline = time.perf_counter() + _BUDGET_SECONDS
    times = [measure() for _ in range(least)]
    while len(times) < 101 and time.perf_counter() < deadline:
        times.append(measure())
    return statistics.median(times)


def to_numpy(x: Any) -> np.ndarray:
    """`x` on the host."""
    return np.asarray(x if hasattr(x, "block_until_ready") else to_device(x, "cpu"))


class Framework:
    """A framework on the CPU or on the first GPU. The defaults are NumPy's."""

    name = "numpy"
    xp: Any = np
    differentiates = False  # whether its own functions have gradients

    def __init__(self, *, gpu: bool) -> None:
        self.gpu = gpu

    @classmethod
    def supports(cls, *, gpu: bool) -> bool:
        """Whether the installed framework can use that kind of device."""
        return not gpu

    def put(self, x: Any) -> Any:
        """`x`, a NumPy array or another framework's array on this device, as this one's own."""
        return x

    def wait(self, result: Any = None) -> None:
        """Return once `result` has been computed."""

    def prepare(self, f: Function, args: Sequence[Any]) -> Function:
        """`f`, compiled for `args` where the framework's users would compile it."""
        return f

    def with_backward(self, qr: Function) -> Function:
        """``(x, q_bar, r_bar) -> x_bar``, by a forward and a backward pass through `qr`."""

        def both_passes(x: Any, q_bar: Any, r_bar: Any) -> Any:
            q, r = qr(x)
            return diffqr.qr_pullback(q, r, q_bar, r_bar)

        return both_passes

    def with_gradient(self, f: Function, varied: Sequence[int], output: int) -> Function:
        """``(*arguments, y_bar)``, giving the cotangents of the `varied` arguments of `f`.

        `y_bar` is that of its result at the place `output`.
        """

        def both_passes(*arguments: Any) -> Any:
            def part(*values: Any) -> Any:
                changed = dict(zip(varied, values, strict=True))
                results = f(*[changed.get(i, x) for i, x in enumerate(arguments[:-1])])
                return results[output] if isinstance(results, tuple) else results

            return self._pull_back(part, [arguments[i] for i in varied], arguments[-1])

        return both_passes

    def _pull_back(self, f: Function, xs: Sequence[Any], y_bar: Any) -> Any:
        return diffqr.vjp(f, *xs)[1](y_bar)

    def own(self, op: str) -> Function | None:
        """The framework's own "qr", "geqrf" or "pullback" (both passes), if it has one."""
        qr = self.xp.linalg.qr
        return {"qr": qr, "geqrf": functools.partial(qr, mode="raw")}.get(op)

    def _timer(self, f: Function, args: Sequence[Any]) -> Callable[[], float]:
        f = self.prepare(f, args)

        def once() -> float:
            start = time.perf_counter()
            self.wait(f(*args))
            return (time.perf_counter() - start) * 1e3

        return once

    def in_turns_ms(
        self, fs: Sequence[Function], args: Sequence[Any], rounds: int = 7
    ) -> list[float]:
        """`call_ms` of each function, in rounds, so that a change in load meets them all."""
        timers = [self._timer(f, args) for f in fs]
        times = [[median_ms(timer) for timer in timers] for _ in range(rounds)]
        return np.median(times, axis=0).tolist()

    def alternating_ms(self, calls: Sequence[tuple[Function, Sequence[Any]]]) -> list[float]:
        """The time of each function on its arguments. They take turns call by call, briefly."""
        timers = [self._timer(f, args) for f, args in calls]
        rounds = [[timer() for timer in timers]]  # which warms up
        deadline = time.perf_counter() + _BUDGET_SECONDS / 4
        while len(rounds) < 4 or time.perf_counter() < deadline:
            rounds.append([timer() for timer in timers])
        return np.median(rounds[1:], axis=0).tolist()

    def call_ms(self, f: Function, args: Sequence[Any], *, brief: bool = False) -> float:
        """The time of a whole call, until its result is ready.

        The first call warms up. If `brief`, a call of over 50 ms is timed only once more, and one
        of over a second, which warming up hardly changes, is itself the result.
        """
        once = self._timer(f, args)
        first = once()
        if brief and first > 50:
            return first if first > 1e3 else median_ms(once, least=1)
        return median_ms(once)


class Torch(Framework):
    name, differentiates = "torch", True

    def __init__(self, *, gpu: bool) -> None:
        import torch

        super().__init__(gpu=gpu)
        self.xp = torch
        self.place = "cuda" if gpu else "cpu"

    @classmethod
    def supports(cls, *, gpu: bool) -> bool:
        import torch

        return not gpu or torch.cuda.is_available()

    def put(self, x: Any) -> Any:
        return self.xp.from_dlpack(x).to(self.place)

    def wait(self, result: Any = None) -> None:
        if self.gpu:
            self.xp.cuda.synchronize()

    def with_backward(self, qr: Function) -> Function:
        def both_passes(x: Any, q_bar: Any, r_bar: Any) -> Any:
            x = x.detach().requires_grad_()
            return self.xp.autograd.grad(tuple(qr(x)), x, (q_bar, r_bar))[0]

        return both_passes

    def _pull_back(self, f: Function, xs: Sequence[Any], y_bar: Any) -> Any:
        xs = [x.detach().requires_grad_() for x in xs]
        return self.xp.autograd.grad(f(*xs), xs, y_bar)

    def own(self, op: str) -> Function:
        qr = self.xp.linalg.qr
        return {"qr": qr, "geqrf": self.xp.geqrf, "pullback": self.with_backward(qr)}[op]


class Jax(Framework):
    name, differentiates = "jax", True

    def __init__(self, *, gpu: bool) -> None:
        import jax

        super().__init__(gpu=gpu)
        jax.config.update("jax_enable_x64", True)
        self.jax, self.xp = jax, jax.numpy
        self.place = jax.devices("gpu" if gpu else "cpu")[0]

    @classmethod
    def supports(cls, *, gpu: bool) -> bool:
        # JAX would otherwise take most of the GPU's memory from the other frameworks.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        return not gpu or jax.default_backend() == "gpu"

    def put(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            # JAX has no strides. Flattening makes a dense copy where one is needed.
            xp = array_namespace(x)
            x = self.xp.from_dlpack(xp.reshape(xp.reshape(x, (-1,)), x.shape))
        return self.jax.device_put(x, self.place).block_until_ready()

    def wait(self, result: Any = None) -> None:
        self.jax.block_until_ready(result)

    def prepare(self, f: Function, args: Sequence[Any]) -> Function:
        return self.jax.jit(f).lower(*args).compile()

    def with_backward(self, qr: Function) -> Function:
        return lambda x, *bars: self.jax.vjp(lambda x: tuple(qr(x)), x)[1](bars)[0]

    def _pull_back(self, f: Function, xs: Sequence[Any], y_bar: Any) -> Any:
        return self.jax.vjp(f, *xs)[1](y_bar)

    def own(self, op: str) -> Function | None:
        return self.with_backward(self.xp.linalg.qr) if op == "pullback" else super().own(op)


class Cupy(Framework):
    name = "cupy"

    def __init__(self, *, gpu: bool) -> None:
        import cupy

        super().__init__(gpu=gpu)
        self.xp = cupy

    @classmethod
    def supports(cls, *, gpu: bool) -> bool:
        import cupy

        return gpu and cupy.cuda.is_available()

    def put(self, x: Any) -> Any:
        return self.xp.asarray(x) if isinstance(x, np.ndarray) else self.xp.from_dlpack(x)

    def wait(self, result: Any = None) -> None:
        self.xp.cuda.runtime.deviceSynchronize()


def usable(kind: type[Framework], *, gpu: bool) -> bool:
    """Whether the framework is installed and can use that kind of device."""
    return importlib.util.find_spec(kind.name) is not None and kind.supports(gpu=gpu)


def installed(*, gpu: bool) -> list[Framework]:
    """Every framework that is `usable`."""
    return [kind(gpu=gpu) for kind in (Framework, Torch, Jax, Cupy) if usable(kind, gpu=gpu)]
