"""Ops as torch operators, ``torch.ops.diffqr.*``, whose last argument is the route.

Tensors are exported inside an operator, where the dispatcher has already resolved lazy
conjugation, lazy negation and zero tensors. DLPack would drop them.
"""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from diffqr.backends._backend import Backend
from diffqr.backends._launch import choose_target, find_problem, inner_route
from diffqr.ops import QR, Arrays, Op, Options, Scope

LIBRARY = torch.library.Library("diffqr", "DEF")
OPERATORS: dict[Op, Any] = {}

_SCHEMA_TYPES = {bool: "bool", int: "int", str: "str", float: "float", float | None: "float?"}
_GPU_PLATFORM = "rocm" if torch.version.hip else "cuda"
# The portable route with column-major results, which spares a copy of LAPACK's factors.
_LAPACK = "lapack"


def define_operator(backend: Backend, op: Op) -> None:
    """Give `op` its schema, its kernel for every device, and its shapes."""
    count = len(op.inputs)

    def kernel(*arguments: Any) -> Any:
        outputs = _run(backend, op, arguments[:count], arguments[count:-1], arguments[-1])
        return outputs if len(outputs) > 1 else outputs[0]

    def fake(*arguments: Any) -> Any:
        inputs = [None if x is None else tuple(x.shape) for x in arguments[:count]]
        shapes = op.shapes(*inputs, *arguments[count:-1])
        outputs = tuple(_lay_out(arguments[0].new_empty(s), arguments[-1]) for s in shapes)
        return outputs if len(outputs) > 1 else outputs[0]

    parameters = [f"Tensor{'?' if name in op.optional else ''} {name}" for name in op.inputs]
    parameters += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in op.options.items()]
    results = ", ".join("Tensor" for _ in op.outputs)
    LIBRARY.define(
        f"{op.name}({', '.join(parameters)}, str route) -> ({results})",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    LIBRARY.impl(op.name, kernel, "CompositeExplicitAutograd")
    OPERATORS[op] = getattr(torch.ops.diffqr, op.name).default
    torch.library.register_fake(OPERATORS[op], fake, lib=LIBRARY)


def run_operator(op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
    """Call the operator of `op`."""
    x = inputs[0]
    eager_qr = x.is_cpu and op is QR and route == "auto" and type(x) is torch.Tensor
    if eager_qr and choose_target(op, inputs, "cpu", 0, route) is None:
        route = _LAPACK
    outputs = OPERATORS[op](*inputs, *options, route)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _lay_out(y: torch.Tensor, route: str) -> torch.Tensor:
    return y.mT.contiguous().mT if route == _LAPACK else y.contiguous()


def _run(backend: Backend, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
    first = inputs[0]
    if first.is_cuda:
        index = first.get_device()
        target = choose_target(op, inputs, _GPU_PLATFORM, index, route)
        if target is not None:
            stream = torch.cuda.current_stream(index).cuda_stream
            return _launch(backend, target, op, inputs, options, stream)
    elif route != _LAPACK and (target := choose_target(op, inputs, first.device.type, 0, route)):
        return _launch(backend, target, op, inputs, options, stream=0)
    # Compiled graphs count on the layout that the fake kernel states, and on owning the result.
    outputs = op.portable(Scope(backend, inner_route(first.device.type, route)), *inputs, *options)
    return tuple(_lay_out(y.resolve_conj(), route).detach() for y in outputs)


def _launch(
    backend: Backend, target: Any, op: Op, inputs: Arrays, options: Options, stream: int
) -> Arrays:
    first = inputs[0]
    dtype = first.dtype
    layouts: list[Any] = []
    operands = []
    for x in inputs:
        if x is None:
            layouts.append(None)
            continue
        if x.data_ptr() % dtype.itemsize:  # the core reads whole, aligned elements
            x = x.clone()
        layouts.append((x.shape, x.stride()))
        operands.append(x)
    problem = find_problem(target, op, backend.precisions[dtype], tuple(layouts), options)
    outputs = tuple([first.new_empty(shape) for shape in problem.shapes])
    operands += outputs
    plan = problem.plan
    if plan.workspace:
        operands.append(first.new_empty(plan.workspace, dtype=torch.uint8))
    plan.run([to_dlpack(x) for x in operands], stream, torch.get_num_threads())
    return outputs
