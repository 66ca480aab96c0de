"""The entry that torch.compile keeps whole. Importing this module imports Dynamo, which is slow."""

import torch

from diffqr.backends._registry import BY_TYPE
from diffqr.backends.torch._autograd import OpCall
from diffqr.ops import OPS, Arrays, Options


@torch.compiler.allow_in_graph
def apply_in_graph(name: str, inputs: Arrays, options: Options, route: str) -> Arrays:
    """Run an op as one node of Dynamo's graph; the next stage traces through it."""
    # A graph may open a forward-mode level that Python is not told of, so take no short cut.
    return OpCall(BY_TYPE[torch.Tensor], OPS[name], options, route).apply(inputs, record=True)
