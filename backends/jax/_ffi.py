"""Calling the core from a compiled JAX program."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax

from diffqr import core
from diffqr.backends._masks import merge
from diffqr.backends._prepare import find_plan
from diffqr.backends.jax._internals import batch_attributes, jaxlib_ffi_version
from diffqr.ops import OPS, Op, Options

_TARGET = "diffqr_core"
_XLA_PLATFORMS = {"cuda": "CUDA", "cpu": "cpu"}


@functools.cache
def register_handler(platform: str) -> None:
    """Hand the core's handler to XLA, or raise CoreUnavailable."""
    # Registering a handler that is too new would stop JAX's whole backend from starting.
    built, installed = tuple(core.ffi_version()), jaxlib_ffi_version()
    if built > installed:
        raise core.CoreUnavailable(
            f"the core was built for version {built} of XLA's FFI, and this jaxlib has "
            f"{installed}. Upgrade JAX."
        )
    handler = core.ffi_handler(platform, _plan)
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


@functools.cache
def _check_compiler(target: core.Target) -> None:
    target.check_compiler()


def lower_to_core(
    ctx: Any,
    operands: Sequence[Any],
    target: core.Target,
    op: Op,
    present: Sequence[bool],
    options: Options,
) -> Any:
    """Emit the custom call. It holds no pointer, so the persistent cache can keep the program.

    A compiled program cannot change its route, so this raises CoreUnavailable if it would.
    """
    if target.gpu:
        _check_compiler(target)  # a batch that XLA splits may need other kernels than these
        buffers = [(x.dtype.name, x.shape) for x in (*ctx.avals_in, *ctx.avals_out)]
        if all(type(size) is int for _, shape in buffers for size in shape):
            _plan_for(target, op, present, options, buffers)
    attributes = batch_attributes(ctx, op.batch_rank(ctx.avals_in[0].shape, options))
    problem = json.dumps([target.automatic, op.name, present, options])
    return jax.ffi.ffi_lowering(_TARGET, extra_attributes=attributes)(
        ctx, *operands, problem=problem
    )


def _plan(problem: str, device: int, buffers: core.Buffers) -> core.Plan:
    """The plan for what `lower_to_core` described, once XLA knows each device's buffers."""
    automatic, name, present, options = json.loads(problem)
    if device >= 0:
        target = core.get_target("cuda", device)
    else:
        target = core.host_target() if automatic else core.get_target("cpu")
    if any(isinstance(option, list) for option in options):
        name, options = _from_format1(name, dict(options), len(buffers) - sum(present))
    return _plan_for(target, OPS[name], present, options, buffers)


def _from_format1(recipe: str, named: dict[str, Any], results: int) -> tuple[str, Options]:
    """The op and its options, for a saved program that names a recipe and that one's options."""
    op = OPS[recipe]
    if len(op.outputs) != results:  # its twin for the triangle alone had the same recipe
        op = OPS[f"{recipe}_r"]
    if not op.recipes:
        raise core.CoreUnavailable(
            f"this program holds an older {recipe}, which has no kernel now. Compile it again."
        )
    defaults = dict(zip(reversed(list(op.options)), reversed(op.defaults), strict=False))
    return op.name, tuple(named.get(name, defaults.get(name)) for name in op.options)


def _plan_for(
    target: core.Target, op: Op, present: Sequence[bool], options: Options, buffers: core.Buffers
) -> core.Plan:
    operands = [(dtype, tuple(shape), None) for dtype, shape in buffers]
    mask = *present, *(True for _ in op.outputs)
    return find_plan(target, op, merge(mask, operands), tuple(options))
