"""Running the core on tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap
from torch.overrides import has_torch_function
from torch.utils.dlpack import to_dlpack

from diffqr import core
from diffqr.backends._launch import Problem, choose_target, find_precedent, find_problem
from diffqr.ops import Arrays, Op, Options

_GPU_PLATFORM = "rocm" if torch.version.hip else "cuda"
_PLAIN = (Tensor, torch.nn.Parameter)

if hasattr(torch.Stream, "native_handle"):  # the quicker way, which older versions lack

    def _stream(index: int) -> int:
        return torch.accelerator.current_stream(index).native_handle  # type: ignore[attr-defined]

else:

    def _stream(index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream


def target_for(op: Op, inputs: Arrays, route: str) -> core.Target | None:
    """`choose_target` for the device of the inputs."""
    first = inputs[0]
    if first.is_cuda:
        return choose_target(op, inputs, _GPU_PLATFORM, first.get_device(), route)
    return choose_target(op, inputs, "cpu" if first.is_cpu else first.device.type, 0, route)


def may_have_tangent(x: Tensor) -> bool:
    """False only if forward mode takes `x` for a constant."""
    try:
        return unpack_dual(x).tangent is not None
    except RuntimeError:  # the batched tensors of jacobian(vectorize=True) cannot be asked
        return True


def launch(target: core.Target, op: Op, inputs: Arrays, options: Options) -> Arrays:
    """Run `op` from within its operator."""
    size = inputs[0].dtype.itemsize  # the core reads whole, aligned elements
    inputs = tuple([x.clone() if x is not None and x.data_ptr() % size else x for x in inputs])
    problem = _problem(target, op, inputs, options)
    return _run(problem, inputs, _allocate(problem, inputs[0]))


def launch_constants(
    op: Op, inputs: Arrays, options: Options, route: str, *, checked: bool
) -> Arrays | None:
    """Run `op` without its operator, which costs more than a small kernel, or else give None.

    That takes ordinary tensors that nothing is tracing or differentiating. If they are not
    `checked`, it also takes a precedent.
    """
    description = None if route == "never" or op.plan is None else _describe(inputs)
    if description is None or has_torch_function(inputs) or torch.jit.is_tracing():
        return None
    precedent = find_precedent(op, options, *description)
    problem = precedent.problem
    if (problem is None and not checked) or (target := target_for(op, inputs, route)) is None:
        return None
    if problem is None or problem.target is not target:
        problem = precedent.problem = _problem(target, op, inputs, options)
    outputs = _allocate(problem, inputs[0])
    # Under torch.func or a mode of fake tensors, even new tensors are not ordinary.
    return _run(problem, inputs, outputs) if _is_ordinary(outputs[0]) else None


def _is_ordinary(x: Any) -> bool:
    return type(x) in _PLAIN and debug_unwrap(x, recurse=False) is x


def _describe(inputs: Arrays) -> list[Any] | None:
    """The description of constants whose memory holds their values, or None for anything else."""
    description: list[Any] = []
    for x in inputs:
        if x is None:
            description.append(None)
            continue
        if not _is_ordinary(x) or (x.requires_grad and torch.is_grad_enabled()):
            return None
        try:
            dtype, address = x.dtype, x.data_ptr()
            description += dtype, x.device, x.shape, x.stride()
        except RuntimeError:  # it is sparse or nested, or has no storage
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


def _allocate(problem: Problem, like: Tensor) -> Arrays:
    return tuple(map(like.new_empty, problem.shapes))


def _run(problem: Problem, inputs: Arrays, outputs: Arrays) -> Arrays:
    first, plan = inputs[0], problem.plan
    capsules = [to_dlpack(x) for x in inputs + outputs if x is not None]
    if plan.workspace:
        capsules.append(to_dlpack(first.new_empty(plan.workspace, dtype=torch.uint8)))
    if first.is_cuda:
        plan.run(capsules, _stream(first.get_device()))
    else:
        plan.run(capsules, 0, torch.get_num_threads())
    return outputs
