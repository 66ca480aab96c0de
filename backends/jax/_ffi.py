"""Calling the core from a compiled JAX program."""

import functools
import re
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import mlir

from diffqr import core
from diffqr.ops import Shape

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
    jax.ffi.register_ffi_target_as_batch_partitionable(_TARGET)


def register_handlers() -> None:
    """`register_handler` for each platform. It starts no backend and opens no GPU."""
    for platform in _XLA_PLATFORMS:
        register_handler(platform)


def first_gpu() -> int:
    """The CUDA index of this process's first GPU, which stands for all while a call is lowered."""
    try:
        return jax.local_devices(backend="cuda")[0].local_hardware_id or 0
    except RuntimeError:  # the program is for another machine
        return 0


def _factor_name(index: int) -> str:
    """As Shardy spells them: i to z, and then z_1 onwards."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def _sharding_rule(inputs: list[Shape], outputs: list[Shape]) -> str:
    """Shardy's rule that the operands share their batch axes, and that the rest must be whole."""
    rank = len(inputs[0]) - 2
    sizes = list(inputs[0][:rank])

    def factors(shape: Shape) -> str:
        indices = [*range(rank), *range(len(sizes), len(sizes) + len(shape) - rank)]
        sizes.extend(shape[rank:])
        return f"[{', '.join(map(_factor_name, indices))}]"

    left, right = [", ".join(map(factors, shapes)) for shapes in (inputs, outputs)]
    lengths = ", ".join(f"{_factor_name(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(_factor_name, range(rank, len(sizes))))
    rule = f"({left})->({right}) {{{lengths}}} need_replication={{{whole}}}, custom"
    return f"#sdy.op_sharding_rule<{rule}>"


def _batch_attributes(ctx: Any) -> dict[str, Any]:
    """What lets XLA run the call on each device's part of the batch, under automatic axes."""
    inputs, outputs = [[aval.shape for aval in avals] for avals in (ctx.avals_in, ctx.avals_out)]
    rank = len(inputs[0]) - 2
    if rank == 0 or not all(type(n) is int and n > 0 for s in inputs + outputs for n in s):
        return {}
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(inputs, outputs)),
    }


def lower_to_core(ctx: Any, operands: tuple[Any, ...], problem: str) -> Any:
    """Emit the custom call. It holds no pointer, so the persistent cache can keep the program."""
    lowering = jax.ffi.ffi_lowering(_TARGET, extra_attributes=_batch_attributes(ctx))
    return lowering(ctx, *operands, problem=problem)
