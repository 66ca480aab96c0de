"""How one kind of target computes one op."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from diffqr.core.runtime._kernel import Kernel
from diffqr.core.runtime._target import Limits, Target


class Recipe(NamedTuple):
    """An algorithm, with the kernels that it may launch and the sizes that it suits.

    Attributes
    ----------
    write
        ``(program, *inputs, *outputs, **options)``, which adds the steps. Operands are views.
    kernels
        Functions ``(limits, dtype)`` that together list every kernel to compile for it.
    suits
        ``(limits, dtype, input_shapes, **options)``: whether it beats the library's own routines,
        and so serves the default route. Without it, it always does.
    """

    write: Callable[..., None]
    kernels: tuple[Callable[[Limits, str], Iterable[Kernel]], ...] = ()
    suits: Callable[..., bool] | None = None


def every_kernel(recipes: Iterable[Recipe], limits: Limits, dtype: str) -> list[Kernel]:
    """All that these recipes can choose from."""
    lists = {kernels for recipe in recipes for kernels in recipe.kernels}
    return sorted({kernel for kernels in lists for kernel in kernels(limits, dtype)})


def precompile(
    target: Target,
    recipes: Iterable[Recipe],
    dtypes: Iterable[str],
    progress: Callable[[int, int], object] | None = None,
) -> int:
    """Build every kernel for `dtypes`, and return their number. Reports (done, total)."""
    recipes = list(recipes)
    kernels = sorted({k for dtype in dtypes for k in every_kernel(recipes, target.limits, dtype)})
    for done, _ in enumerate(target.build_all(kernels), 1):
        if progress:
            progress(done, len(kernels))
    return len(kernels)
