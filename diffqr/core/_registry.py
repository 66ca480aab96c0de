"""The one target of each device."""

import functools

from diffqr.core.cpu._target import HostTarget
from diffqr.core.cuda._target import CudaTarget
from diffqr.core.runtime._calls import forget_calls
from diffqr.core.runtime._target import Target

_gpus: dict[int, Target] = {}
_stand_in: list[Target] = []


@functools.cache
def host_target() -> HostTarget:
    """The CPU kernels. Raises CoreUnavailable."""
    return HostTarget()


def get_target(platform: str, index: int = 0) -> Target:
    """The target for device `index` of "cuda", or for "cpu". Raises CoreUnavailable."""
    if platform == "cpu":
        return _stand_in[0] if _stand_in else host_target()
    if index not in _gpus:
        _gpus.setdefault(index, CudaTarget(index))
    return _gpus[index]


def set_host_target(target: Target) -> None:
    """Let `target` serve host memory under use_core("always"), in place of the CPU kernels."""
    _stand_in[:] = [target]
    forget_calls()
