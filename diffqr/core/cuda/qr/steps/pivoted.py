"""Column pivoting on chip. The kernels have the layouts of plain QR's, within one block."""

from collections.abc import Iterator

from diffqr.core.cuda.qr.steps import householder
from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel
from diffqr.core.runtime._program import Program, ceil_div, power_of_two
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# Each template's header, and its most rows, columns and bytes. Past its own, NVRTC takes 2 to 7 s
# over Pivoted.
_TEMPLATES = {
    "Pivoted": ("qr/pivoted.cuh", 128, 64, 2**15),
    "PivotOrder": ("qr/pivot_order.cuh", 192, 192, 2**18),
}


def _choose(template: str, limits: Limits, dtype: str, m: int, n: int) -> Kernel | None:
    header, rows, columns, size = _TEMPLATES[template]
    bucket = power_of_two(m) * power_of_two(n) * ITEM_SIZE[dtype]
    fits = 0 < m <= rows and 0 < n <= columns and bucket <= size
    plain = householder.choose(limits, dtype, m, n) if fits else None
    if plain is None or plain.cluster > 1:
        return None
    return plain._replace(header=header, name=plain.name.replace("Householder", template))


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    for template, (_, rows, columns, _) in _TEMPLATES.items():
        for m in range(8, rows + 1, 8):
            for n in range(8, columns + 1, 8):
                if kernel := _choose(template, limits, dtype, m, n):
                    yield kernel


def try_factor(
    program: Program, a: View, q: View | None, r: View, order: View, positive: bool
) -> bool:
    """Write the factors and the order, if one kernel can."""
    q_columns, count = q.columns if q else 0, program.batch
    kernel = _choose("Pivoted", program.limits, program.dtype, a.rows, max(a.columns, q_columns))
    if kernel is None or a.empty:
        return False
    sizes = count, a.rows, a.columns, q_columns, r.rows
    program.launch(kernel, ceil_div(count, kernel.teams), a, q, r, order, *sizes, positive)
    return True


def try_order(program: Program, a: View, order: View) -> bool:
    """Write the order alone, if one kernel can."""
    count = program.batch
    if kernel := _choose("PivotOrder", program.limits, program.dtype, a.rows, a.columns):
        program.launch(kernel, ceil_div(count, kernel.teams), a, order, count, a.rows, a.columns)
    return kernel is not None
