"""Blocks of `use_core` that overlap, end out of order, or are interrupted."""

import asyncio
import itertools
import random
import sys

import pytest

import diffqr
from diffqr.backends import ROUTES, _route, current_route
from tests.support.references import gaussian


def in_overlapping_tasks(observe):
    """What `observe` gives in three tasks: outside any block, under "always" and under "never".

    The first two look while both blocks are open, and the last after the older one has ended.
    """

    async def task(route, rounds):
        seen = []
        with diffqr.use_core(route):
            for _ in range(rounds):
                await asyncio.sleep(0)
                seen.append(observe())
        return seen

    async def outside():
        await asyncio.sleep(0)
        return [observe()]

    async def main():
        return await asyncio.gather(outside(), task("always", 1), task("never", 2))

    return asyncio.run(main())


@pytest.mark.parametrize("seed", range(5))
def test_each_task_has_its_own_nest_of_blocks(seed):
    rng, default = random.Random(seed), current_route()

    async def task(route, depth):
        for _ in range(3):
            await asyncio.sleep(0)
            assert current_route() == route
            if depth and rng.random() < 0.7:
                with diffqr.use_core(inner := rng.choice(ROUTES)):
                    await asyncio.gather(task(inner, depth - 1), task(inner, 0))
                    await task(inner, depth - 1)

    async def main():
        await asyncio.gather(*(task(default, 2) for _ in range(4)))

    asyncio.run(main())
    assert current_route() == default


def test_a_block_does_not_reach_another_thread_or_outlast_its_end():
    async def later():
        return current_route()

    async def main():
        with diffqr.use_core("never"):
            threaded = await asyncio.to_thread(current_route)
            started = asyncio.create_task(later())
        return threaded, await started

    assert asyncio.run(main()) == (current_route(), current_route())


def test_generators_may_leave_their_blocks_in_any_order():
    def hold(route):
        with diffqr.use_core(route):
            yield

    default, first, second = current_route(), hold("always"), hold("never")
    next(first), next(second)
    first.close()
    assert current_route() == "never"
    second.close()
    assert current_route() == default


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
def test_a_compiled_torch_function_takes_the_route_of_its_task(lib):
    def scaled(x):
        return x * ROUTES.index(current_route())

    def with_a_block(x):
        with diffqr.use_core("always"):
            inside = scaled(x)
        return 10 * inside + scaled(x)

    f = lib.torch.compile(with_a_block, fullgraph=True, backend="eager")
    with diffqr.use_core("auto"):
        assert in_overlapping_tasks(lambda: f(lib.torch.ones(())).item()) == [[10], [11], [12, 12]]


@pytest.mark.libraries("jax")
@pytest.mark.routes("portable")
def test_jit_never_keeps_a_program_under_another_routes_key(lib):
    f = lib.jax.jit(lambda: ROUTES.index(current_route()))
    with diffqr.use_core("auto"):
        seen = in_overlapping_tasks(lambda: (current_route(), ROUTES[f()]))
        assert seen == [[("auto", "never")], [("always", "never")], [("never", "never")] * 2]
        assert ROUTES[f()] == "auto"
    for route in ROUTES:
        with diffqr.use_core(route):
            assert ROUTES[f()] == route


@pytest.mark.libraries("jax")
@pytest.mark.routes("core")
def test_an_eager_jax_call_takes_the_route_of_its_task(lib):
    def runs():
        before = diffqr.core.run_count()
        diffqr.qr(x, mode="r").block_until_ready()
        return diffqr.core.run_count() - before

    x = lib.asarray(gaussian((3, 2)))
    assert in_overlapping_tasks(runs) == [[1], [1], [0, 0]]


@pytest.mark.libraries("jax")
@pytest.mark.routes("portable")
def test_an_interrupt_at_any_line_leaves_the_route_and_jits_key_as_they_were(lib):
    def interrupt(frame, event, argument):
        if frame.f_code.co_filename != _route.__file__:
            return None
        if event == "line" and next(lines) == fatal:
            raise KeyboardInterrupt
        return interrupt

    f, previous = lib.jax.jit(lambda: ROUTES.index(current_route())), sys.gettrace()
    with diffqr.use_core("always"):
        f()
    for fatal in itertools.count():
        lines = itertools.count()
        sys.settrace(interrupt)
        try:
            with diffqr.use_core("always"):
                pass
            break
        except KeyboardInterrupt:
            assert current_route() == ROUTES[f()] == "never", fatal
        finally:
            sys.settrace(previous)
    assert fatal > 10
