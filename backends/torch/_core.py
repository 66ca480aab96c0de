"""Running the core on tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import has_torch_function
from torch.utils.dlpack import to_dlpack

from diffqr import core
from diffqr.backends._prepare import Problem, choose_target, find_precedent, find_problem
from diffqr.ops import Arrays, Op, Options

_GPU_PLATFORM = "rocm" if torch.version.hip else "cuda"
_PLAIN = (Tensor, torch.nn.Parameter)

# Tracers, dispatch modes and torch.func each turn on a key of the dispatcher for their thread. An
# operator without arguments tells whether any is on, and none of them sees it.
_PROBE = torch.library.Library("diffqr", "FRAGMENT")
_PROBE.define("_is_watched() -> bool")
_PROBE.impl("_is_watched", lambda: False, "CompositeExplicitAutograd")
for _key in (
    "PythonTLSSnapshot",
    "Python",
    "PreDispatch",
    "Tracer",
    "Functionalize",
    "FuncTorchDynamicLayerFrontMode",
):
    _PROBE.impl("_is_watched", lambda: True, _key)
_is_watched = torch.ops.diffqr._is_watched.default

if hasattr(torch.Stream, "native_handle"):  # the quicker way, which older versions lack

    def _stream(index: int) -> int:
        return torch.accelerator.current_stream(index).native_handle  # type: ignore[attr-defined]

else:

    def _stream(index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream


def target_for(op: Op, inputs: Arrays, options: Options, route: str) -> core.Target | None:
    """`choose_target` for the device of the inputs."""
    first = inputs[0]
    if first.is_cuda:
        return choose_target(op, inputs, options, _GPU_PLATFORM, first.get_device(), route)
    platform = "cpu" if first.is_cpu else first.device.type
    return choose_target(op, inputs, options, platform, 0, route)


def may_have_tangent(x: Tensor) -> bool:
    """False only if forward mode takes `x` for a constant."""
    try:
        return unpack_dual(x).tangent is not None
    except RuntimeError:  # the batched tensors of jacobian(vectorize=True) cannot be asked
        return True


def launch(target: core.Target, op: Op, inputs: Arrays, options: Options) -> Arrays:
    """Run `op` from within its operator."""
    inputs = tuple([None if x is None else _readable(x) for x in inputs])
    return _run(_problem(target, op, inputs, options), inputs)


def _readable(x: Tensor) -> Tensor:
    """`x` with its values in memory, as whole, aligned elements."""
    x = x.resolve_conj().resolve_neg()
    return x.clone() if x.data_ptr() % x.dtype.itemsize else x


def launch_constants(
    op: Op, inputs: Arrays, options: Options, route: str, *, checked: bool
) -> Arrays | None:
    """Run `op` without its operator, which costs more than a small kernel, or else give None.

    That takes ordinary tensors that nothing is tracing or differentiating. If they are not
    `checked`, it also takes a precedent.
    """
    if route == "never" or op.plan is None or has_torch_function(inputs) or _is_watched():
        return None
    if (description := _describe(inputs)) is None:
        return None
    precedent = find_precedent(op, options, *description)
    problem = precedent.problem
    if problem is None and not checked:
        return None
    if problem is None or not problem.target.gpu:
        if (target := target_for(op, inputs, options, route)) is None:
            return None
        if problem is None or problem.target is not target:
            problem = precedent.problem = _problem(target, op, inputs, options)
    return _run(problem, inputs)


def _describe(inputs: Arrays) -> list[Any] | None:
    """The description of constants whose memory holds their values, or None for anything else."""
    description: list[Any] = []
    for x in inputs:
        if x is None:
            description.append(None)
            continue
        if type(x) not in _PLAIN or (x.requires_grad and torch.is_grad_enabled()):
            return None
        try:
            dtype, address = x.dtype, x.data_ptr()
            description += dtype, x.device, x.shape, x.stride()
        except RuntimeError:  # it is sparse, nested or wrapped, or has no storage
            return None
        # Zero tensors and meta tensors have no address.
        if not address or address % dtype.itemsize or x.is_neg() or x.is_conj():
            return None
        if may_have_tangent(x):
            return None
    return description


def _problem(target: core.Target, op: Op, inputs: Arrays, options: Options) -> Problem:
    layouts = tuple([None if x is None else (x.shape, x.stride()) for x in inputs])
    return find_problem(target, op, str(inputs[0].dtype).removeprefix("torch."), layouts, options)


def _run(problem: Problem, inputs: Arrays) -> Arrays:
    first = inputs[0]
    outputs = tuple([first.new_empty(size=shape) for shape in problem.shapes])
    plan = problem.plan
    capsules = [to_dlpack(x) for x in inputs + outputs if x is not None]
    if plan.workspace:
        capsules.append(to_dlpack(first.new_empty(plan.workspace, dtype=torch.uint8)))
    if first.is_cuda:
        plan.run(capsules, _stream(first.get_device()))
    else:
        plan.run(capsules, 0, torch.get_num_threads())
    return outputs
