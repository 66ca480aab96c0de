"""torch as a backend: its dtypes, its dense routines, and every op registered with it."""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from diffqr.backends import register_backend
from diffqr.backends._backend import Backend
from diffqr.backends._containers import CONTAINERS
from diffqr.backends.torch._autograd import Call, register_derivative
from diffqr.backends.torch._core import launch_constants
from diffqr.backends.torch._operators import define_operator, evaluate
from diffqr.ops import OPS, Arrays, Op, Options

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_MATMUL_SETTINGS: dict[str, Any] = {
    "cuda": torch.backends.cuda.matmul,
    "cpu": torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
}


_linalg_lock, _linalg_loaded = threading.Lock(), threading.Event()


def _linalg(routine: Callable[..., Any], x: Tensor, *args: Any, **options: Any) -> Any:
    """Call a routine. The first on CUDA loads a library, and fails if two do so at once."""
    if not x.is_cuda or _linalg_loaded.is_set() or type(x) is not Tensor:
        return routine(x, *args, **options)
    with _linalg_lock:
        result = routine(x, *args, **options)
        _linalg_loaded.set()
    return result


def _exact_dtype(x: Tensor) -> torch.dtype:
    """A dtype in which BLAS keeps the precision of `x`.

    The TF32 and bfloat16 settings belong to the whole process, so they are avoided, not changed.
    """
    settings = _MATMUL_SETTINGS.get(x.device.type)
    if settings is None or settings.fp32_precision in ("none", "ieee"):
        return x.dtype
    return _WIDER.get(x.dtype, x.dtype)


class TorchBackend(Backend):
    def default_float(self, x: Tensor) -> torch.dtype:
        return torch.get_default_dtype()

    def index_dtype(self, x: Tensor) -> torch.dtype:
        return torch.int64

    def promote_types(self, a: torch.dtype, b: torch.dtype) -> torch.dtype:
        try:
            return torch.promote_types(a, b)
        except RuntimeError as error:
            raise TypeError(*error.args) from None

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def broadcast(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.expand(shape)

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return a / b

    def storage(self, x: Tensor) -> str:
        if x.is_nested:
            return "nested"
        if x.layout != torch.strided:
            return "sparse"
        if type(x) is not Tensor and isinstance(x, torch.masked.MaskedTensor):
            return "masked"
        return "dense"

    def rerun(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays | None:
        if torch.compiler.is_dynamo_compiling():
            return None
        return launch_constants(op, inputs, options, route, checked=False)

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        if torch.compiler.is_dynamo_compiling():
            from diffqr.backends.torch._dynamo import apply_in_graph

            return apply_in_graph(op.name, inputs, options, route)
        return Call(self, op, options, route).apply(inputs)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x.detach()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        device, dtype = a.device.type, _exact_dtype(a)
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.matmul(a, b)
        return (a.to(dtype) @ b.to(dtype)).to(a.dtype)

    def uses_lapack(self, x: Tensor) -> bool:
        return type(x) is Tensor and x.is_cpu

    def qr(self, x: Tensor, mode: str) -> Arrays:
        q, r = _linalg(torch.linalg.qr, x, mode=mode)
        return (r,) if mode == "r" else (q, r)

    def geqrf(self, x: Tensor) -> Arrays:
        return tuple(_linalg(torch.geqrf, x))

    def solve_triangular(self, t: Tensor, b: Tensor, upper: bool, unit_diagonal: bool) -> Tensor:
        return _substitute(t, b, upper=upper, left=True, unitriangular=unit_diagonal)

    def solve_from_right(self, t: Tensor, b: Tensor, upper: bool, unit_diagonal: bool) -> Tensor:
        if b.is_cpu and b.stride(-1) == 1:  # BLAS then takes its transpose as it lies
            return super().solve_from_right(t, b, upper, unit_diagonal)
        return _substitute(t, b, upper=upper, left=False, unitriangular=unit_diagonal)


class _WithinOperator(TorchBackend):
    """Runs the parts of a portable form, which no transform sees, without their own operators."""

    def apply(self, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
        return evaluate(self, op, inputs, options, route)


def _substitute(t: Tensor, b: Tensor, **options: bool) -> Tensor:
    dtype = _exact_dtype(t)
    return _linalg(torch.linalg.solve_triangular, t.to(dtype), b.to(dtype), **options).to(t.dtype)


def _conj(x: Tensor) -> Tensor:
    return x.conj().resolve_conj()  # vmap has no rule for the namespace's own, conj_physical


def _eye(m: int, n: int | None = None, /, *, k: int = 0, **options: Any) -> Tensor:
    # The namespace's own writes to a view, which torch.func.linearize loses.
    n = m if n is None else n
    if k == 0:
        return torch.eye(m, n, **options)
    return torch.ones(m, n, **options).triu(k).tril(k)


# Batched gradients (is_grads_batched, vectorize=True) know torch.cat, but not its alias concat.
_REPLACED = {"concat": torch.cat, "conj": _conj, "eye": _eye}
BACKEND = TorchBackend("torch", SimpleNamespace(**vars(array_api_compat.torch) | _REPLACED))
_WITHIN = _WithinOperator("torch", BACKEND.xp)

for _op in OPS.values():
    define_operator(_WITHIN, _op)
    register_derivative(BACKEND, _op)

for _container in CONTAINERS:
    torch.export.register_dataclass(_container)  # torch.func reads the same registry

register_backend(Tensor, BACKEND)
