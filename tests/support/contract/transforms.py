"""Mapped, compiled, exported, without data, and split over devices.

JAX's jit and vmap of derivatives, and the tape, are how the checks of derivatives run.
"""

import numpy as np

from tests.support.contract.derivatives import assert_gradients, differentiable, line, pick
from tests.support.contract.problems import (
    answers,
    assert_agree,
    assert_right,
    draw,
    host,
    narrow,
    native,
)
from tests.support.contract.schedule import check, core, on, portable
from tests.support.contract.values import can_broadcast
from tests.support.engines import ALL
from tests.support.libraries import JAX, TORCH


def batched(entry):
    """The axis to map, for each operand."""
    return tuple(None if name in entry.unbatched else 0 for name in entry.sample)


@check(main=on(*TORCH), slow=on(*JAX))
def check_vmap(entry, lib):
    """Over the last axis of all the operands, and of each one alone."""
    vmap, names = lib.jax.vmap if hasattr(lib, "jax") else lib.torch.func.vmap, list(entry.sample)
    for mapped in [names, *([name] for name in names if can_broadcast(entry))]:
        arrays = draw(entry, "float64", (), batches=dict.fromkeys(mapped, (3,)))
        axes = tuple(entry.sample[name].ndim if name in mapped else None for name in names)
        moved = [
            a if i is None else np.moveaxis(a, 0, i) for a, i in zip(arrays, axes, strict=True)
        ]
        results = lib.jit(vmap(entry.bound(), axes))(*native(lib, moved))
        assert_right(entry, lib, results, arrays, "float64")


@check(every=portable("torch"), main=core(*TORCH))
def check_vmap_of_a_gradient(entry, lib):
    func, path = lib.torch.func, line(entry, "float64")

    def gradients(operands, weights):
        pullback = func.vjp(differentiable(entry, operands), *pick(operands, entry.floating))[1]
        return pullback(tuple(weights))

    mapped = func.vmap(gradients, (list(batched(entry)), 0))
    found = host(lib, mapped(native(lib, path.operands), native(lib, path.weights)))
    shared = [axis is None for axis in pick(batched(entry), entry.floating)]
    found = [g.sum(0) if is_shared else g for g, is_shared in zip(found, shared, strict=True)]
    assert_gradients(entry, found, path, "float64")


def assert_trains(entry, lib, f):
    """`f` is the entry's function, with its gradients."""
    path = line(entry, "float64")
    xs = native(lib, path.operands)
    moving = [x.requires_grad_() for x in pick(xs, entry.floating)]
    with lib.expect_runs(entry.runs):
        results = f(*xs)
    assert_right(entry, lib, results, path.operands, "float64")
    outputs, weights = pick(results, entry.floating_results), native(lib, path.weights)
    gradients = lib.torch.autograd.grad(outputs, moving, weights)
    assert_gradients(entry, host(lib, gradients), path, "float64")


@check(main=core(*TORCH))
def check_compile(entry, lib):
    """As one graph. Inductor would add nothing: it leaves diffqr's operators as they are."""
    lib.torch.compiler.reset()
    assert_trains(entry, lib, lib.torch.compile(entry.bound(), fullgraph=True, backend="aot_eager"))


@check(slow=portable("torch"))
def check_compile_portably(entry, lib):
    """The route is only an argument of the operators, so few entries need this."""
    check_compile(entry, lib)


@check(main=core("torch"), slow=portable("torch") + core("torch-cuda"))
def check_export(entry, lib):
    """The program serves another size of batch than the one that it was traced with."""
    torch, f = lib.torch, entry.bound()

    class Model(torch.nn.Module):
        def forward(self, operands):
            return f(*operands)

    batch = torch.export.Dim("batch", min=2)
    dynamic = (tuple(None if axis is None else {0: batch} for axis in batched(entry)),)
    example = tuple(native(lib, draw(entry, "float64", (7,))))
    program = torch.export.export(Model(), (example,), dynamic_shapes=dynamic).module()
    assert_trains(entry, lib, lambda *operands: program(operands))


def described(lib, arrays):
    return [(tuple(x.shape), lib.dtype_name(x)) for x in arrays]


@check(every=on("torch"))
def check_meta_device(entry, lib):
    for dtype in "float32", "complex128":
        arrays = draw(entry, dtype)
        xs = [x.to("meta") for x in native(lib, arrays)]
        moving = [x.requires_grad_() for x in pick(xs, entry.floating)]
        results = entry.bound()(*xs)
        outputs = pick(results, entry.floating_results)
        gradients = lib.torch.autograd.grad(outputs, moving, outputs)
        expected = [narrow(y, dtype) for y in answers(entry, arrays)]
        assert described(lib, results) == described(lib, expected)
        assert described(lib, gradients) == described(lib, moving)
        assert all(y.is_meta for y in (*results, *gradients))


@check(every=core("jax"))
def check_abstract_values(entry, lib):
    """JAX knows the results' shapes and dtypes, with 32-bit indices unless 64 bits are enabled."""
    arrays = draw(entry, "complex64")
    expected = [narrow(y, "complex64") for y in answers(entry, arrays)]
    for wide, index in (True, "int64"), (False, "int32"):
        with lib.jax.enable_x64(wide):
            results = lib.jax.eval_shape(entry.bound(), *native(lib, arrays))
        typed = [y.astype(index) if y.dtype.kind == "i" else y for y in expected]
        assert described(lib, results) == described(lib, typed)


@check(every=portable("jax"))
def check_strict_rank_promotion(entry, lib):
    """Values and both derivatives can be lowered where JAX is told to add no axis by itself."""
    jax, xs = lib.jax, native(lib, draw(entry, "complex64"))
    f, moving = differentiable(entry, xs), pick(xs, entry.floating)

    def both_modes(*moving):
        outputs, pullback = jax.vjp(f, *moving)
        return pullback(outputs), jax.jvp(f, moving, moving)

    with jax.numpy_rank_promotion("raise"):
        lowered = jax.jit(both_modes).lower(*moving)
    assert described(lib, lowered.out_info[0]) == described(lib, moving)


def check_split_batch(entry, engine):
    """Results and gradients are split like the operands, and nothing travels."""
    path = line(entry, "float64", batch=(4,))
    xs = [engine.put(a, ALL) for a in path.operands]
    results, traffic = engine.run(entry.bound(), *xs)
    assert_agree([engine.get(y) for y in results], answers(entry, path.operands), "float64")
    assert not traffic
    assert all(engine.split_axes(y) == [0] for y in results)
    if hasattr(engine, "mesh"):  # Dask has no autodiff
        bars = [engine.put(w, ALL) for w in path.weights]
        f, moving = differentiable(entry, xs), pick(xs, entry.floating)
        _, gradients, traffic = engine.pull(f, moving, bars)
        assert_gradients(entry, [engine.get(g) for g in gradients], path, "float64")
        assert not traffic
        assert all(engine.split_axes(g) == [0] for g in gradients)
