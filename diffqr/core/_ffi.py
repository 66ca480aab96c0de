"""The core as a custom call of XLA."""

from collections.abc import Callable
from typing import Any

from diffqr.core.runtime._target import Plan, launcher

Buffers = list[tuple[str, list[int]]]
"""The dtype's name and the shape of each input that is present, and of each output."""


def ffi_version() -> tuple[int, int]:
    """The version of XLA's FFI headers that the launcher was built on."""
    return launcher().ffi_version()


def ffi_handler(platform: str, plan: Callable[[str, int, Buffers], Plan]) -> dict[str, Any]:
    """The capsules to register with JAX for "cuda" or "cpu", by the name of their stage.

    `plan` gets the call's `problem` attribute, its GPU or else -1, and its buffers.
    """
    return launcher().ffi_handler(platform == "cuda", plan)
