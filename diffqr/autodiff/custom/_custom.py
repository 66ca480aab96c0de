"""The public function."""

from collections.abc import Callable
from typing import Any

from diffqr.autodiff._arrays import stop_gradient
from diffqr.autodiff._graph_keys import make_key
from diffqr.autodiff._invocation import describe
from diffqr.autodiff._pytrees import is_compiling
from diffqr.autodiff.custom._call import Call


def _under_dynamo(key: str | None, eager: Callable[..., Any], once: Call, args: Any) -> Any:
    """Dynamo traces an ``autograd.Function`` well for one backward pass of plain autograd.

    Under torch.func it drops the rule, or the derivatives of what is saved, and says nothing.
    """
    from diffqr.autodiff._dynamo import in_the_graph, outside_the_graph
    from diffqr.backends.torch._internals import in_forward_mode, in_torch_func

    if not (in_torch_func() or in_forward_mode()):
        return once.run(args)
    if key is None:
        return outside_the_graph(eager, args)
    return in_the_graph(key, args, once.run(stop_gradient(args)))


def custom_vjp(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function whose reverse-mode derivative is your own rule, on every backend.

    Parameters
    ----------
    forward : function
        ``forward(*args)`` gives ``(output, saved)``, two nests. It gets constant copies of the
        arrays, so it need not be differentiable. It must not close over a differentiated array.
    backward : function
        ``backward(saved, cotangent)`` gives a tuple with one cotangent for each argument, nested
        like it, where None stands for zero. `cotangent` is nested like the output. Complex ones are
        ``dL/dRe + i dL/dIm``.

    Returns
    -------
    function
        From the positional arguments to the output. Forward mode over it is an error.

    Notes
    -----
    A second derivative differentiates `backward`. A saved output then has the rule's derivative,
    and any other saved array that of the code in `forward`.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> rounded = diffqr.custom_vjp(lambda x: (np.round(x), None), lambda _, g: (g,))
    >>> diffqr.grad(lambda x: rounded(x) ** 2)(2.6)
    array(6.)
    """
    for name, f in (("forward", forward), ("backward", backward)):
        if not callable(f):
            raise TypeError(f"custom_vjp: {name} must be a function, got {describe(f)}.")

    def eager(*args: Any) -> Any:
        return Call(forward, backward).run(args)

    key = None if is_compiling() else make_key(eager)

    def function(*args: Any, **keywords: Any) -> Any:
        if keywords:
            raise TypeError(f"custom_vjp: pass {', '.join(keywords)} by position, not by keyword.")
        if is_compiling():
            return _under_dynamo(key, eager, Call(forward, backward, once=True), args)
        return eager(*args)

    return function
