"""The core: plans an op for one device, and runs it on DLPack tensors or XLA's buffers."""

from diffqr.core._ffi import ffi_handler, ffi_problem, ffi_version
from diffqr.core._registry import get_target, host_target, set_host_target
from diffqr.core.runtime._cache import cache_dir
from diffqr.core.runtime._compiler import compile_count
from diffqr.core.runtime._planner import Layout, get_plan, run_count
from diffqr.core.runtime._precompile import precompile
from diffqr.core.runtime._target import CoreUnavailable, Limits, Plan, Target

__all__ = [
    "CoreUnavailable",
    "Layout",
    "Limits",
    "Plan",
    "Target",
    "cache_dir",
    "compile_count",
    "ffi_handler",
    "ffi_problem",
    "ffi_version",
    "get_plan",
    "get_target",
    "host_target",
    "precompile",
    "run_count",
    "set_host_target",
]
