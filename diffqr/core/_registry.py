"""The one target of each device."""

from ._cuda import CudaTarget
from ._target import CoreUnavailable, Target

_targets: dict[tuple[str, int], Target] = {}


def get_target(platform: str, index: int = 0) -> Target:
    """The target for device `index` of "cuda", or for "cpu". Raises CoreUnavailable."""
    key = platform, index if platform == "cuda" else 0
    if key not in _targets:
        if platform != "cuda":
            raise CoreUnavailable(
                f"the core has no kernels for {platform} arrays. Move them to an NVIDIA GPU."
            )
        _targets.setdefault(key, CudaTarget(index))
    return _targets[key]


def set_host_target(target: Target) -> None:
    """Let `target` serve arrays in host memory."""
    _targets["cpu", 0] = target
