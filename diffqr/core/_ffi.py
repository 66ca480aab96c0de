"""The core as a custom call of XLA."""

import json
from collections.abc import Sequence
from typing import Any

from diffqr.core._registry import get_target, host_target
from diffqr.core.runtime._planner import Layout, Options, get_plan
from diffqr.core.runtime._target import Plan, Target, launcher


def ffi_version() -> tuple[int, int]:
    """The version of XLA's FFI headers that the launcher was built on."""
    return launcher().ffi_version()


def ffi_handler(platform: str) -> Any:
    """The capsule to register with JAX, for "cuda" or "cpu"."""
    return launcher().ffi_handler(platform == "cuda", _plan)


def ffi_problem(target: Target, name: str, present: Sequence[bool], options: Options) -> str:
    """The call's `problem` attribute. It holds no address, so compiled programs can be stored."""
    return json.dumps([target.automatic, name, list(present), list(options)])


def _plan(problem: str, device: int, dtype: Any, shapes: list[list[int]]) -> Plan:
    automatic, name, present, options = json.loads(problem)
    if device >= 0:
        target = get_target("cuda", device)
    else:
        target = host_target() if automatic else get_target("cpu")
    remaining = iter(shapes)
    inputs = tuple(Layout.dense(next(remaining)) if given else None for given in present)
    outputs = tuple(map(tuple, remaining))
    return get_plan(target, name, dtype.name, inputs, outputs, tuple(map(tuple, options)))
