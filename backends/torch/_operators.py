"""Ops as torch operators, ``torch.ops.diffqr.*``, whose last argument is the route.

Inside an operator, the dispatcher has already resolved lazy conjugation, lazy negation and zero
tensors. DLPack would drop them.
"""

from typing import Any

import torch

from diffqr.backends._backend import Backend
from diffqr.backends._prepare import inner_route
from diffqr.backends.torch._core import launch, target_for
from diffqr.ops import QR, Arrays, Op, Options, Scope

LIBRARY = torch.library.Library("diffqr", "DEF")
OPERATORS: dict[Op, Any] = {}

_SCHEMA_TYPES = {bool: "bool", int: "int", str: "str", float: "float", float | None: "float?"}
# The portable route with column-major results, which spares a copy of LAPACK's factors.
_LAPACK = "lapack"


def define_operator(backend: Backend, op: Op) -> None:
    """Give `op` its schema, its kernel for every device, and its shapes."""
    count = len(op.inputs)

    def kernel(*arguments: Any) -> Any:
        route = arguments[-1]
        outputs = evaluate(backend, op, arguments[:count], arguments[count:-1], route)
        # Compiled graphs count on the layout that the fake kernel states, and on owning the result.
        outputs = tuple([_lay_out(y.resolve_conj(), route).detach() for y in outputs])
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
    if eager_qr and target_for(op, inputs, options, route) is None:
        route = _LAPACK
    outputs = OPERATORS[op](*inputs, *options, route)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _lay_out(y: torch.Tensor, route: str) -> torch.Tensor:
    return y.mT.contiguous().mT if route == _LAPACK else y.contiguous()


def evaluate(backend: Backend, op: Op, inputs: Arrays, options: Options, route: str) -> Arrays:
    """The values of `op`, in any layout, from within an operator."""
    if route != _LAPACK and (target := target_for(op, inputs, options, route)):
        return launch(target, op, inputs, options)
    scope = Scope(backend, inner_route(inputs[0].device.type, route))
    return op.portable(scope, *inputs, *options)
