"""The core: plans an op for one device, and runs it on DLPack tensors or XLA's buffers."""

from diffqr.core._ffi import Buffers, ffi_handler, ffi_version
from diffqr.core._registry import get_target, host_target, set_host_target
from diffqr.core.runtime._cache import cache_dir
from diffqr.core.runtime._calls import Prepared, prepared_calls
from diffqr.core.runtime._compiler import compile_count
from diffqr.core.runtime._planner import Layout, Problem, get_plan, run_count
from diffqr.core.runtime._recipe import Recipe, every_kernel, precompile
from diffqr.core.runtime._target import CoreUnavailable, Limits, Plan, Target

__all__ = [
    "Buffers",
    "CoreUnavailable",
    "Layout",
    "Limits",
    "Plan",
    "Prepared",
    "Problem",
    "Recipe",
    "Target",
    "cache_dir",
    "compile_count",
    "every_kernel",
    "ffi_handler",
    "ffi_version",
    "get_plan",
    "get_target",
    "host_target",
    "precompile",
    "prepared_calls",
    "run_count",
    "set_host_target",
]
