"""What JAX does not promise to keep. tests/backends/test_internals.py checks each of these."""

import re
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import mlir

from diffqr.ops import Shape


def is_exporting(ctx: Any) -> bool:
    """Whether a lowering is for ``jax.export``."""
    return ctx.module_context.lowering_parameters.for_export


def jaxlib_ffi_version() -> tuple[int, ...]:
    """That of the FFI which the installed jaxlib speaks."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _factor_name(index: int) -> str:
    """As Shardy spells them: i to z, and then z_1 onwards."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def _sharding_rule(inputs: list[Shape], outputs: list[Shape], rank: int) -> str:
    """Shardy's rule that the operands share their batch axes, and that the rest must be whole."""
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


def batch_attributes(ctx: Any, rank: int) -> dict[str, Any]:
    """What lets XLA run the call on each device's part of the batch, under automatic axes."""
    inputs, outputs = [[aval.shape for aval in avals] for avals in (ctx.avals_in, ctx.avals_out)]
    if rank == 0 or not all(type(n) is int and n > 0 for s in inputs + outputs for n in s):
        return {}
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(inputs, outputs, rank)),
    }
