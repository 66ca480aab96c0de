"""Calling the core from a compiled JAX program."""

import functools
import re
from pathlib import Path
from typing import Any

import jax

from diffqr import core

_TARGET = "diffqr_core"
_XLA_PLATFORMS = {"cuda": "CUDA", "cpu": "cpu"}


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


@functools.cache
def register_handler(platform: str) -> None:
    """Hand the core's handler to XLA, or raise CoreUnavailable."""
    # Registering a handler that is too new would stop JAX's whole backend from starting.
    built, installed = tuple(core.ffi_version()), _jaxlib_ffi_version()
    if built > installed:
        raise core.CoreUnavailable(
            f"the core was built for version {built} of XLA's FFI, and this jaxlib has "
            f"{installed}. Upgrade JAX."
        )
    handler = core.ffi_handler(platform)
    jax.ffi.register_ffi_target(_TARGET, handler, platform=_XLA_PLATFORMS[platform])


def lower_to_core(ctx: Any, operands: tuple[Any, ...], problem: str) -> Any:
    """Emit the custom call. It holds no pointer, so the persistent cache can keep the program."""
    return jax.ffi.ffi_lowering(_TARGET)(ctx, *operands, problem=problem)
