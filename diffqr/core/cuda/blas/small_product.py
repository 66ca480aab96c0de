"""Products of matrices that would fill little of a tile of the tensor cores."""

from collections.abc import Iterator

from diffqr.core.runtime._kernel import Kernel, instance
from diffqr.core.runtime._program import Program, ceil_div, power_of_two
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

_THREADS, _ROWS = 256, 4
_MOST_SIDE, _MOST_DEPTH = 16, 32


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    yield Kernel("blas/small_product.cuh", instance("SmallProduct", dtype), _THREADS)


def try_launch(program: Program, out: View, a: View, b: View) -> bool:
    """Add out = a b, if that is small. `out` may not share memory with the others."""
    m, k, n = a.rows, a.columns, b.columns
    if out.empty or max(m, n) > _MOST_SIDE or k > _MOST_DEPTH:
        return False
    (kernel,) = kernels(program.limits, program.dtype)
    team = power_of_two(n) * power_of_two(ceil_div(m, _ROWS))
    shifts = power_of_two(n).bit_length() - 1, team.bit_length() - 1
    blocks = ceil_div(program.batch * team, _THREADS)
    program.launch(kernel, blocks, a, b, out, program.batch, m, k, n, *shifts)
    return True
