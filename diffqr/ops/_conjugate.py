"""Ops that read their input conjugated, so that the core can factor an adjoint where it lies."""

from dataclasses import replace
from typing import Any

from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays

CONJUGATED: dict[str, Op] = {}
"""By the name of an op ``f`` of one input, the op ``f(conj(x))``."""


def _rules(rules: Rules) -> Rules:
    # Conjugation is its own adjoint. The rules must have saved outputs alone.
    def pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
        return rules.pushforward(scope, saved, (scope.xp.conj(tangents[0]),), *options)

    def pullback(scope: Scope, *arguments: Any) -> Arrays:
        return (scope.xp.conj(rules.pullback(scope, *arguments)[0]),)

    return Rules(rules.saved, pushforward, pullback)


def _conjugated(op: Op) -> Op:
    def portable(scope: Scope, x: Array, *options: Any) -> Arrays:
        return op.portable(scope, scope.xp.conj(x), *options)

    def stand_in(*options: Any) -> Any:
        assert op.stand_in is not None
        other, options = op.stand_in(*options)
        return CONJUGATED[other.name], options

    return replace(
        op,
        name=f"{op.name}_conj",
        portable=portable,
        rules=op.rules and _rules(op.rules),
        stand_in=op.stand_in and stand_in,
        conjugate_of=op,
        column_major=False,
    )


def declare_conjugated(*ops: Op) -> None:
    """Enter these ops in `CONJUGATED`."""
    CONJUGATED.update({op.name: _conjugated(op) for op in ops})
