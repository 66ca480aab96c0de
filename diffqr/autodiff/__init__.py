"""One set of derivative transforms for every backend."""

from diffqr.autodiff._arrays import array_namespace, stop_gradient
from diffqr.autodiff._transforms import grad, jacobian, jvp, value_and_grad, vjp

__all__ = ["array_namespace", "grad", "jacobian", "jvp", "stop_gradient", "value_and_grad", "vjp"]
