"""What torch does not promise to keep. tests/backends/test_internals.py checks each of these."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap

# Tracers, dispatch modes and torch.func each turn on a key of the dispatcher for their thread. An
# operator without arguments tells whether any is on, and none of them sees it.
_PROBE = torch.library.Library("diffqr", "FRAGMENT")
_PROBE.define("_is_watched() -> bool")
_PROBE.impl("_is_watched", lambda: False, "CompositeExplicitAutograd")
for _key in (
    "PythonTLSSnapshot",
    "Python",
    "PreDispatch",
    "Tracer",
    "Functionalize",
    "FuncTorchDynamicLayerFrontMode",
):
    _PROBE.impl("_is_watched", lambda: True, _key)
is_watched = torch.ops.diffqr._is_watched.default


def unwrap(x: Tensor, *, every_level: bool = False) -> Tensor:
    """What a wrapper of torch.func holds, or `x` itself. Only its class and axes may be read."""
    return debug_unwrap(x, recurse=every_level)


def may_have_tangent(x: Tensor) -> bool:
    """False only if forward mode takes `x` for a constant."""
    try:
        return unpack_dual(x).tangent is not None
    except RuntimeError:  # the batched tensors of jacobian(vectorize=True) cannot be asked
        return True
