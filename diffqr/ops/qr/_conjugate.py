"""The factorisations that the core can apply to an adjoint where it lies."""

from diffqr.ops._conjugate import CONJUGATED, declare_conjugated
from diffqr.ops.qr._op import QR, QR_R
from diffqr.ops.qr._reflectors import GEQRF

__all__ = ["CONJUGATED"]

declare_conjugated(GEQRF, QR, QR_R)
