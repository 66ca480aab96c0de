"""What `diffqr.grad` costs beyond the same steps written by hand."""

import functools
from collections.abc import Iterator
from typing import Any

import array_api_compat
import numpy as np

import diffqr
from diffqr.cli._frameworks import Framework, Function
from diffqr.cli._table import Row
from diffqr.cli.bench._devices import Device
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench._report import Case, verdict
from diffqr.cli.bench.works.qr._checks import WrongResult

PROBLEM = Problem(4096, 32, 32)
STEPS = 300  # of three operations each
_MUST_US = 15.0
_MUST_RATIO = 1.3


def _chain(x: Any) -> Any:
    xp = array_api_compat.array_namespace(x)
    for _ in range(STEPS):
        x = xp.sin(x) * 0.5 + 0.25
    return xp.sum(x)


def _chain_by_hand(x: Any) -> tuple[Any, Any]:
    xp, inputs = array_api_compat.array_namespace(x), []
    for _ in range(STEPS):
        inputs.append(x)
        x = xp.sin(x) * 0.5 + 0.25
    loss, g = xp.sum(x), xp.ones_like(x)
    while inputs:
        g = g * 0.5 * xp.cos(inputs.pop())
    return loss, g


def _factor_loss(q: Any, r: Any) -> Any:
    xp = array_api_compat.array_namespace(q)
    return xp.sum(xp.sin(q)) + xp.sum(xp.square(r))


def _qr_by_hand(x: Any) -> tuple[Any, Any]:
    xp, (q, r) = array_api_compat.array_namespace(x), diffqr.qr(x)
    return _factor_loss(q, r), diffqr.qr_pullback(q, r, xp.cos(q), 2 * r)


def _times(framework: Framework, loss: Function, by_hand: Function, x: Any) -> tuple[float, float]:
    """Whole calls by hand and by `value_and_grad`, which must agree."""
    automatic, xp = diffqr.value_and_grad(loss), array_api_compat.array_namespace(x)
    expected, found = by_hand(x)[1], automatic(x)[1]
    if not xp.max(xp.abs(found - expected)) <= 1e-4 * xp.max(xp.abs(expected)):
        raise WrongResult("the gradient differs from the one found by hand")
    hand, grad = framework.in_turns_ms([by_hand, automatic], [x])
    return hand, grad


def _per_operation(framework: Framework) -> Row:
    hand, grad = _times(framework, _chain, _chain_by_hand, framework.put(np.linspace(0, 1, 8)))
    added = (grad - hand) * 1e3 / (3 * STEPS)
    times = {"by_hand_ms": hand, "grad_ms": grad, "added_us": added}
    return times | {"must": _MUST_US, "verdict": verdict(added <= _MUST_US)}


def _qr_loss(device: Device) -> Row:
    x = device.random(PROBLEM[:3], PROBLEM.dtype)
    hand, grad = _times(device, lambda x: _factor_loss(*diffqr.qr(x)), _qr_by_hand, x)
    times = {"by_hand_ms": hand, "grad_ms": grad, "ratio": grad / hand}
    return times | {"must": _MUST_RATIO, "verdict": verdict(grad <= _MUST_RATIO * hand)}


def cases(device: Device) -> Iterator[Case]:
    """The time added to each operation of a long chain, both passes together; then a QR loss."""
    for framework in (Framework(gpu=False), device):
        label = {"task": "chain", "problem": f"8 float64 in {framework.name}"}
        yield Case(label, functools.partial(_per_operation, framework))
    yield Case({"task": "QR loss", "problem": str(PROBLEM)}, functools.partial(_qr_loss, device))
