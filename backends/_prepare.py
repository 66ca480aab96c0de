"""From an op to the core: whether it runs there, and with which plan."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from diffqr import core
from diffqr.ops import Arrays, Op, Options, Shape

_REMEDY = "Move the arrays to a CUDA device, or use use_core('auto')."

_warned = threading.Lock()  # taken, and never released, by the one call that warns
_unavailable: set[tuple[int, object]] = set()


def refuse_core(op: Op, where: str, route: str) -> None:
    """Raise if `route` demands the core at a place that it does not serve."""
    if route == "always" and op.plan is not None:
        raise core.CoreUnavailable(
            f"{op.plan}: use_core('always') is set, but the core does not run on {where}. "
            + _REMEDY
        )


@functools.lru_cache(maxsize=256)
def _suits_host(op: Op, dtype: object, shapes: tuple[Shape, ...], options: Options) -> bool:
    assert op.plan is not None
    mode = dict(zip(op.options, options, strict=True)).get("mode")
    return core.host_target().suits(op.plan, str(dtype).rpartition(".")[2], shapes, mode)


def choose_target(
    op: Op,
    inputs: Arrays,
    options: Options,
    platform: str,
    index: int,
    route: str,
    connect: Callable[[str], None] | None = None,
) -> core.Target | None:
    """The core's target for these inputs on this device, or None for the portable form.

    `connect` readies a framework for the platform's core, and may find it unavailable too.
    """
    if route == "never" or op.plan is None:
        return None
    if platform not in ("cuda", "cpu"):
        refuse_core(op, platform, route)
        return None
    if route == "auto" and platform == "cuda" and (index, connect) in _unavailable:
        return None
    try:
        target = core.get_target(platform, index)
        if platform == "cpu" and route == "auto":
            shapes = tuple([x.shape for x in inputs if x is not None])
            if not _suits_host(op, inputs[0].dtype, shapes, options):
                return None
            target = core.host_target()
        elif target.recipes and op.plan not in target.recipes:
            raise core.CoreUnavailable(
                f"{op.plan}: use_core('always') is set, but this op has no kernel for the CPU. "
                + _REMEDY
            )
        if connect is not None:
            connect(platform)
    except core.CoreUnavailable as error:
        if route == "always":
            raise
        if platform == "cuda":
            _unavailable.add((index, connect))
            if _warned.acquire(blocking=False):
                message = f"diffqr is taking its slower, portable route: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return target


def inner_route(platform: str, route: str) -> str:
    """The route of the ops within a portable form. The CPU has kernels for parts of a solver."""
    return "auto" if platform == "cpu" and route == "auto" else "never"


def pushforward_route(route: str) -> str:
    """The route of the ops within a pushforward rule, which may use the core but need not."""
    return "auto" if route == "always" else route


def plan_options(
    op: Op, dtype: str, shapes: tuple[Shape | None, ...], options: Options
) -> tuple[tuple[str, Any], ...]:
    """The options of an op, as the core takes them."""
    if op.plan_options is None:
        return tuple(zip(op.options, options, strict=True))
    return tuple(op.plan_options(dtype, shapes, *options).items())


class Problem:
    """One call of an op in the core, given each input's (shape, element strides) or None.

    Allocate outputs of these `shapes` before asking for the `plan`, so that a problem too large
    for memory meets the framework's own error.
    """

    def __init__(
        self, target: core.Target, op: Op, dtype: str, layouts: tuple[Any, ...], options: Options
    ) -> None:
        assert op.plan is not None
        conj = op.conjugate_of is not None
        inputs = tuple(None if x is None else core.Layout(tuple(x[0]), x[1], conj) for x in layouts)
        shapes = tuple(None if x is None else x.shape for x in inputs)
        self.shapes = op.shapes(*shapes, *options)
        settings = plan_options(op, dtype, shapes, options)
        self.target = target
        self._key = (target, op.plan, dtype, inputs, self.shapes, settings)
        self._plan: core.Plan | None = None

    @property
    def plan(self) -> core.Plan:
        # Before Python 3.12, cached_property holds one lock for all instances.
        if self._plan is None:
            self._plan = core.get_plan(*self._key)
        return self._plan


find_problem = functools.lru_cache(maxsize=256)(Problem)


class Precedent:
    """The `problem` that operands of one description made in the core, if any have reached it.

    Those had passed the frontend's checks, so others like them need none. A GPU that has served
    them serves every route but "never"; on the CPU, the target depends on the route.
    """

    problem: Problem | None = None


@functools.lru_cache(maxsize=256)
def find_precedent(op: Op, options: Options, *description: Any) -> Precedent:
    """The record for operands whose dtypes, devices, shapes and strides are in `description`."""
    return Precedent()
