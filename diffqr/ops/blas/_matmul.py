"""The matrix product in full working precision, whatever TF32 or autocast say."""

from diffqr.ops._matrices import adjoint, is_empty, zeros
from diffqr.ops._op import Array, Arrays, Op, Rules, Scope, Shape


def matmul(
    scope: Scope, a: Array, b: Array, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> Array:
    """``a @ b``, either factor optionally replaced by its adjoint."""
    return scope.apply(MATMUL, (a, b), (adjoint_a, adjoint_b))[0]


def _shapes(a: Shape, b: Shape, adjoint_a: bool, adjoint_b: bool) -> tuple[Shape, ...]:
    return ((*a[:-2], a[-1 if adjoint_a else -2], b[-2 if adjoint_b else -1]),)


def _portable(scope: Scope, a: Array, b: Array, adjoint_a: bool, adjoint_b: bool) -> Arrays:
    if is_empty(a) or is_empty(b):
        return (zeros(scope, _shapes(a.shape, b.shape, adjoint_a, adjoint_b)[0], a),)
    a = adjoint(scope.xp, a) if adjoint_a else a
    b = adjoint(scope.xp, b) if adjoint_b else b
    return (scope.library.matmul(a, b),)


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: bool) -> Arrays:
    (a, b), (da, db) = saved, tangents
    terms = [
        scope.apply(MATMUL, (left, right), options)[0]
        for left, right in ((da, b), (a, db))
        if left is not None and right is not None
    ]
    return (sum(terms[1:], terms[0]),)


def _pullback(
    scope: Scope,
    saved: Arrays,
    cotangents: Arrays,
    wanted: tuple[bool, ...],
    adjoint_a: bool,
    adjoint_b: bool,
) -> Arrays:
    # C = A B gives Abar = Cbar B^H and Bbar = A^H Cbar. A factor that is stored as its adjoint
    # gets the adjoint of that.
    (a, b), (c_bar,) = saved, cotangents
    a_bar = b_bar = None
    if wanted[0] and adjoint_a:
        a_bar = matmul(scope, b, c_bar, adjoint_a=adjoint_b, adjoint_b=True)
    elif wanted[0]:
        a_bar = matmul(scope, c_bar, b, adjoint_b=not adjoint_b)
    if wanted[1] and adjoint_b:
        b_bar = matmul(scope, c_bar, a, adjoint_a=True, adjoint_b=adjoint_a)
    elif wanted[1]:
        b_bar = matmul(scope, a, c_bar, adjoint_a=not adjoint_a)
    return a_bar, b_bar


MATMUL = Op(
    name="matmul",
    inputs=("a", "b"),
    outputs=("c",),
    options={"adjoint_a": bool, "adjoint_b": bool},
    shapes=_shapes,
    portable=_portable,
    plan="matmul",
    rules=Rules(("a", "b"), _pushforward, _pullback),
)
