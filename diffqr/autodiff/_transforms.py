"""The public transforms."""

from collections.abc import Callable, Sequence
from typing import Any

from diffqr.autodiff._arrays import find_engine
from diffqr.autodiff._dtypes import Kind, dtype_kind
from diffqr.autodiff._invocation import Invocation, describe
from diffqr.autodiff._jacobian import blocks
from diffqr.backends._masks import merge
from diffqr.frontend._form import backend_of
from diffqr.frontend.checks._options import flag
from diffqr.ops import Array, Arrays

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def require_function(function: str, f: Any) -> None:
    """Raise unless `f` can be called."""
    if not callable(f):
        raise TypeError(f"{function}: f must be a function, got {describe(f)}.")


def _positions(function: str, argnums: Argnums, count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, (tuple, list)) else [argnums]
    positions = [i % count for i in numbers if type(i) is int and -count <= i < count]
    if not numbers or len(set(positions)) != len(numbers):
        raise ValueError(
            f"{function}: argnums must name positional arguments, each once, and the call has "
            f"{count}; got {argnums!r}."
        )
    return positions


def _per_argnum(argnums: Argnums, results: tuple[Any, ...]) -> Any:
    return results[0] if isinstance(argnums, int) else results


def _loss(call: Invocation, outputs: Arrays) -> Array:
    loss = call.outputs.value(outputs)
    if loss is not outputs[0] or loss.ndim or dtype_kind(loss.dtype) is not Kind.REAL:
        raise TypeError(
            f"{call.function}: f must return a real scalar, got {describe(loss)}. For "
            "any other result use vjp, and to return more beside the loss, has_aux=True."
        )
    return loss


def _as_loss(function: str, f: Function, x: Array, result: Any) -> Array:
    """`_loss` of what a function of the one array `x` has returned."""
    call = Invocation(function, f, (x,), {}, [0], like=None)
    return _loss(call, call.collect(result)[0])


def _value_and_grad(
    function: str, f: Function, argnums: Argnums, has_aux: bool, like: Any
) -> Function:
    require_function(function, f)
    has_aux = flag(function, "has_aux", has_aux)
    plain = type(argnums) is int and argnums == 0 and not has_aux and like is None

    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        if plain and len(args) == 1 and not kwargs and (engine := find_engine(args[0])):
            (x,) = args
            if dtype_kind(x.dtype) is not Kind.EXACT and backend_of(x).storage(x) == "dense":
                # With no nest to take apart, the device starts sooner.
                return engine.gradient(f, x, lambda result: _as_loss(function, f, x, result))
        positions = _positions(function, argnums, len(args))
        call = Invocation(function, f, args, kwargs, positions, like=like, has_aux=has_aux)
        outputs, pullback, aux = call.engine.vjp(call.flat, call.primals, once=True)
        loss = _loss(call, outputs)
        gradients = call.inputs.derivative(pullback((call.engine.seed(loss),)))
        return (loss, call.aux.value(aux)) if has_aux else loss, _per_argnum(argnums, gradients)

    return value_and_gradient


def value_and_grad(
    f: Function, argnums: Argnums = 0, *, has_aux: bool = False, like: Any = None
) -> Function:
    """As `grad`, for a function that gives ``(loss, gradient)`` or ``((loss, aux), gradient)``.

    Examples
    --------
    >>> import diffqr
    >>> diffqr.value_and_grad(lambda x: x**2)(3.0)[1]
    array(6.)
    """
    return _value_and_grad("value_and_grad", f, argnums, has_aux, like)


def grad(f: Function, argnums: Argnums = 0, *, has_aux: bool = False, like: Any = None) -> Function:
    """Make the function that gives the gradient of `f`, on any backend.

    Parameters
    ----------
    f : function
        Returns a real scalar. It gets copies of its arguments, which may be arrays, Python scalars,
        or nests of tuples, lists, dicts, dataclasses, registered pytrees and structured operands.
    argnums : int or tuple of ints
        The positional arguments to differentiate by. A tuple gives a tuple of gradients.
    has_aux : bool
        `f` returns ``(loss, aux)``, and the new function ``(gradient, aux)``.
    like : array, optional
        Python scalars take its library, device and precision. The default is the first array of
        the arguments, those in `argnums` first, and else NumPy's float64.

    Returns
    -------
    function
        It takes the arguments of `f`. A gradient is nested like its argument, with None for each
        leaf that is not floating. A complex one is ``dL/dRe + i dL/dIm``.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> def loss(x):
    ...     xp = diffqr.array_namespace(x)
    ...     return xp.sum(diffqr.qr(x).R ** 2)
    >>> diffqr.grad(loss)(np.array([[1.0, 2.0], [2.0, 4.0]])).round(12)
    array([[2., 4.],
           [4., 8.]])
    """
    both = _value_and_grad("grad", f, argnums, has_aux, like)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def vjp(f: Function, /, *primals: Any, has_aux: bool = False, like: Any = None) -> tuple[Any, ...]:
    """Evaluate `f`, and make the map from a cotangent of its result to those of its arguments.

    Parameters
    ----------
    f : function
        Returns an array or a nest of them.
    *primals
        Its arguments, as for `grad`.
    has_aux, like
        As for `grad`.

    Returns
    -------
    output
    pullback : function
        ``pullback(cotangent, *, into=None)`` gives a tuple with one entry per primal, and may be
        called many times. The cotangent is nested like the output, with None for any part that is
        zero. `into` is such a tuple too: the results are added to its arrays, which are returned.
        JAX's arrays cannot change, so there the sums are new.
    aux
        Only if `has_aux`.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> xp = diffqr.array_namespace(np.ones(1))
    >>> _, pullback = diffqr.vjp(lambda a: xp.full((10, 10), a), 2.1)
    >>> pullback(np.ones((10, 10)))
    (array(100.),)
    """
    require_function("vjp", f)
    has_aux = flag("vjp", "has_aux", has_aux)
    call = Invocation("vjp", f, primals, {}, range(len(primals)), like=like, has_aux=has_aux)
    outputs, pull, aux = call.engine.vjp(call.flat, call.primals, once=False)

    def pullback(cotangent: Any, *, into: Any = None) -> tuple[Any, ...]:
        gradients = pull(call.vectors("the cotangent", call.outputs, cotangent, outputs))
        return call.inputs.derivative(gradients) if into is None else _add(call, into, gradients)

    results = call.outputs.value(outputs), pullback
    return (*results, call.aux.value(aux)) if has_aux else results


def _add(call: Invocation, into: Any, gradients: Arrays) -> tuple[Any, ...]:
    """Add to every buffer, or raise before changing any."""
    inputs = call.inputs
    buffers = inputs.layout.match("vjp: into", into, in_place=True)
    pairs = list(zip(buffers, merge(inputs.mask, gradients), strict=True))
    for buffer, g in pairs:
        if buffer is None or g is None:
            continue
        if find_engine(buffer) is not call.engine or dtype_kind(buffer.dtype) < dtype_kind(g.dtype):
            raise TypeError(
                f"vjp: into must hold arrays of {call.engine.backend.name} that can take "
                f"{describe(g)}, got {describe(buffer)}."
            )
        if tuple(buffer.shape) != tuple(g.shape):
            raise ValueError(f"vjp: into must have shape {tuple(g.shape)}, got {describe(buffer)}.")
    sums = []
    for buffer, g in pairs:
        if buffer is not None and g is not None:
            buffer += g
        sums.append(g if buffer is None else buffer)
    results, end = [], 0
    for given, layout in zip(into, call.arguments, strict=True):
        start, end = end, end + layout.count
        same = all(sums[i] is buffers[i] for i in range(start, end))
        results.append(given if same else layout.rebuild(sums[start:end], derivative=True))
    return tuple(results)


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], *, like: Any = None
) -> tuple[Any, Any]:
    """Evaluate `f`, and its derivative in one direction.

    Parameters
    ----------
    f : function
        Returns an array or a nest of them.
    primals : tuple
        Its arguments, as for `grad`.
    tangents : tuple
        Nested like `primals`, with None for any part that is zero.
    like : array, optional
        As for `grad`.

    Returns
    -------
    output, tangent
        Nested alike.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.jvp(lambda x: x**2, (np.array([1.0, 2.0]),), (np.ones(2),))
    (array([1., 4.]), array([2., 4.]))
    """
    require_function("jvp", f)
    if not isinstance(primals, (tuple, list)):
        raise TypeError(f"jvp: primals must be a tuple of arguments, got {describe(primals)}.")
    call = Invocation("jvp", f, primals, {}, range(len(primals)), like=like)
    directions = call.vectors("tangents", call.inputs, tangents, call.primals)
    engine = call.engine
    outputs, moved = engine.jvp(call.flat, call.primals, engine.filled(directions, call.primals))
    return call.outputs.value(outputs), call.outputs.derivative(moved)


def jacobian(f: Function, argnums: Argnums = 0, *, like: Any = None) -> Function:
    """Make the function that gives all first derivatives of `f`.

    It takes forward mode if the result is much larger than the argument and `f` has that mode, and
    else reverse mode, a few rows at a time. On torch and JAX, forward mode runs `f` a second time.

    Parameters
    ----------
    f : function
        Returns an array or a nest of them. A structured result counts as dense.
    argnums, like
        As for `grad`.

    Returns
    -------
    function
        Its result is nested like that of `f`, and then like the argument. Each block has the axes
        of the output and then those of the input. For a complex input, each row is a gradient as
        from `grad`, so the output must be real.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.jacobian(lambda x: x * x[0])(np.array([1.0, 3.0]))
    array([[2., 0.],
           [3., 1.]])
    """
    require_function("jacobian", f)

    def derivatives(*args: Any, **kwargs: Any) -> Any:
        positions = _positions("jacobian", argnums, len(args))
        call = Invocation("jacobian", f, args, kwargs, positions, like=like, densify=True)
        rows = [_per_argnum(argnums, call.inputs.derivative(row)) for row in blocks(call)]
        return call.outputs.derivative(rows)

    return derivatives
