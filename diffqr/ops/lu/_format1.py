"""The operators `solve` and `slogdet` of stored format 1, which exported torch programs call."""

from diffqr.ops import _matrices
from diffqr.ops._op import Op
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.lu._determinants import SLOGDET
from diffqr.ops.lu._solve import SOLVE


def _solve(scope: Scope, a: Array, b: Array, adjoint: bool) -> Arrays:
    return scope.apply(SOLVE, (_matrices.adjoint(scope.xp, a) if adjoint else a, b))


def _slogdet(scope: Scope, x: Array, h: Array, tau: Array) -> Arrays:
    """`h` and `tau` are the QR of `x`."""
    return tuple(scope.library.cast(y[..., None], x.dtype) for y in scope.apply(SLOGDET, (x,)))


Op(
    name="solve",
    inputs=SOLVE.inputs,
    outputs=SOLVE.outputs,
    options={"adjoint": bool},
    portable=_solve,
    composite=True,
)
Op(
    name="slogdet",
    inputs=(Spec("x", "nn"), Spec("h", "nn"), Spec("tau", "n")),
    outputs=(Spec("sign", "u"), Spec("logabsdet", "u")),
    sizes=lambda n: {"u": 1},
    portable=_slogdet,
    composite=True,
)
