"""The operators of stored format 1 whose results have other dtypes today.

Exported torch programs call them by name. They gave every result in the working dtype.
"""

from typing import Any

from diffqr.ops._op import Op
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Arrays, Spec
from diffqr.ops.qr._lstsq import LSTSQ
from diffqr.ops.qr._pivoted import QR_PIVOTED, QR_PIVOTED_R


def _in_one_dtype(name: str, op: Op) -> Op:
    count = len(op.inputs)

    def portable(scope: Scope, *arguments: Any) -> Arrays:
        outputs = scope.apply(op, arguments[:count], arguments[count:])
        # A number for each matrix had an axis of length 1.
        pairs = zip(outputs, op.outputs, strict=True)
        outputs = tuple(y if spec.axes else y[..., None] for y, spec in pairs)
        return tuple(scope.library.cast(y, arguments[0].dtype) for y in outputs)

    return Op(
        name=name,
        inputs=op.inputs,
        outputs=tuple(Spec(spec.name, spec.axes or "u") for spec in op.outputs),
        options=op.options,
        defaults=op.defaults,
        sizes=lambda **call: {"u": 1, **(op.sizes(**call) if op.sizes else {})},
        portable=portable,
        composite=True,
    )


_in_one_dtype("lstsq", LSTSQ)
_in_one_dtype("qr_pivoted", QR_PIVOTED)
_in_one_dtype("qr_pivoted_r", QR_PIVOTED_R)
