"""The CPU kernels, as the default route reaches them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg

import diffqr
from diffqr import core
from diffqr.cli.bench.works.qr import _accuracy as gate
from tests.support.libraries import as_tuple
from tests.support.machines import DTYPES, INSTRUCTION_SETS, assert_passes_gate, machine
from tests.support.processes import run_python
from tests.support.references import (
    adjoint,
    assert_matrices_close,
    gaussian,
    reference_pullback,
    upper_triangle,
    widen,
)

on_the_cpu = pytest.mark.libraries("numpy", "torch", "jax")
once = pytest.mark.routes("portable")  # the tests choose their own route


def counted(f):
    """The result on the default route, and how many plans ran."""
    before = core.run_count()
    with diffqr.use_core("auto"):
        result = f()
    return result, core.run_count() - before


@on_the_cpu
@once
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(37, 9, 6), (6, 9)], ids=str)
def test_small_matrices_run_both_passes_in_the_core(lib, shape, dtype):
    a = gaussian(shape, dtype) + 4 * np.eye(*shape[-2:], dtype=dtype)

    def cotangents(q, r):
        return gaussian(q.shape, dtype, 1), gaussian(r.shape, dtype, 2)

    (q, r), runs = counted(lambda: lib.call(diffqr.qr, a))
    expected = np.linalg.qr(widen(a))
    assert_matrices_close(q, expected.Q, 32)
    assert_matrices_close(r, expected.R, 32)
    gradient, more_runs = counted(lambda: lib.qr_gradient(a, cotangents))
    assert_matrices_close(gradient, lib.qr_gradient(widen(a), cotangents), 64)
    assert (runs, more_runs) == (1, 2)


@on_the_cpu
@once
def test_a_partly_broadcast_solve_runs_in_the_core(lib):
    t = np.triu(gaussian((3, 1, 5, 5), "float64")) + 4 * np.eye(5)
    b = gaussian((7, 5, 2), "float64")
    x, runs = counted(lambda: lib.call(diffqr.solve_triangular, t, b, upper=True))
    assert_matrices_close(x, scipy.linalg.solve_triangular(t, b), 16)
    assert runs == 1


@on_the_cpu
@once
def test_an_op_without_a_kernel_uses_those_of_its_parts(lib):
    x = gaussian((70, 4, 4), "float64") + 4 * np.eye(4)
    q, r = np.linalg.qr(x)
    (_, dr), runs = counted(lambda: lib.call(diffqr.qr_pushforward, q, r, x))
    assert_matrices_close(dr, r, 256)
    assert runs > 0


@pytest.mark.parametrize("shape", [(200, 9, 5), (200, 3, 8)], ids=str)
def test_numpy_pivots_a_large_batch_as_lapack_does(shape):
    a = gaussian(shape, "complex128")
    expected = [scipy.linalg.qr(x, pivoting=True)[2] for x in a]
    for route in "auto", "never":
        with diffqr.use_core(route):
            np.testing.assert_array_equal(diffqr.qr_pivoted(a).P, expected)


@on_the_cpu
@once
@pytest.mark.parametrize("exponent", [0, -1000, 1019])
def test_a_large_matrix_stays_with_lapack(lib, exponent):
    # At the top of the range LAPACK alone overflows, since each column's norm is nearly the limit.
    scale = 2.0**exponent
    a = gaussian((200, 150), "float64") + 20 * np.eye(200, 150)
    (q, r), runs = counted(lambda: lib.call(diffqr.qr, a * scale))
    assert_matrices_close(q @ (r / scale), a, 32)
    assert runs == 0


@on_the_cpu
@once
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("deficient", [False, True])
def test_a_large_pullback_masks_dead_pivots_if_there_are_any(lib, dtype, deficient):
    a, weight = gaussian((200, 150), dtype), gaussian((200, 150), dtype, seed=1)
    if deficient:
        a[:, 5] = 0

    def gradient(x, weight):  # of sum(Q R * weight), which is `weight` at any rank
        q, r = diffqr.qr(x)
        q_bar = diffqr.matmul(weight, diffqr.Adjoint(r))
        return diffqr.qr_pullback(q, r, q_bar, diffqr.matmul(diffqr.Adjoint(q), weight))

    x_bar, runs = counted(lambda: lib.call(gradient, a, weight))
    live = np.arange(150) != (5 if deficient else -1)
    assert_matrices_close(x_bar[:, live], weight[:, live], 512)
    assert np.isfinite(x_bar).all() and runs == 0


@pytest.mark.libraries("numpy", "torch")
@once
@pytest.mark.parametrize(("dtype", "dead"), [("float32", []), ("complex128", [7, 300])])
@pytest.mark.parametrize(
    "shape", [(385, 385, 385), (400, 385, 385), (385, 385, 400), (400, 400, 385)], ids=str
)
def test_a_pullback_in_halves_follows_the_rule(lib, shape, dtype, dead):
    m, p, n = shape
    q, r = np.linalg.qr(gaussian((m, p), dtype)).Q, upper_triangle(1, p, n, dtype)[0]
    r[dead, dead] = 0
    inputs = q, r, gaussian((m, p), dtype, 2), gaussian((p, n), dtype, 3)
    x_bar, _ = counted(lambda: lib.call(diffqr.qr_pullback, *inputs))
    assert_matrices_close(x_bar, reference_pullback(*map(widen, inputs), dead), 32)


@on_the_cpu
@once
@pytest.mark.parametrize("mode", ["reduced", "r"])
def test_a_very_tall_matrix_is_factored_in_the_core(lib, mode):
    a = gaussian((50_001, 8), "float32")
    factors, runs = counted(lambda: lib.call(lambda x: diffqr.qr(x, mode=mode), a))
    assert_matrices_close(as_tuple(factors)[-1], np.linalg.qr(widen(a), mode="r"), 16)
    assert runs == 1
    suits, limits = diffqr.ops.OPS["qr"].recipes["cpu"].suits, core.host_target().limits
    assert not suits(limits, "float32", [a.shape], mode="complete", positive=False)


@on_the_cpu
@once
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(6001, 1), (2, 9037, 12)], ids=str)
def test_a_tall_matrix_is_pulled_back_in_the_core(lib, shape, dtype):
    a, weight = gaussian(shape, dtype), gaussian(shape, dtype, seed=1)
    q, r = np.linalg.qr(a)
    bars = weight @ adjoint(r), adjoint(q) @ weight  # of sum(Q R * weight)
    x_bar, runs = counted(lambda: lib.call(diffqr.qr_pullback, q, r, *bars))
    assert_matrices_close(x_bar, weight, 16)
    assert runs == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("shape", [(37, 20, 17), (2, 7003, 17)], ids=str)
def test_a_pullback_gives_the_same_bits_in_any_layout(name, shape, dtype):
    q, r = np.linalg.qr(np.repeat(gaussian((1, *shape[1:]), dtype), shape[0], axis=0))
    inputs = [q, r, q[:, ::-1].copy(), r.mT.copy()]

    def pullback(lay_out):
        operands = [lay_out(x) for x in inputs]
        return machine(name, dtype).run("qr_pullback", operands, [shape], rtol=1e-4, cutoff=0.0)[0]

    expected = pullback(np.ascontiguousarray)
    for lay_out in (
        lambda x: np.ascontiguousarray(x.mT).mT,
        lambda x: np.tile(x, 2)[..., : x.shape[-1]],
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: np.ascontiguousarray(x[:, ::-1])[:, ::-1],
        lambda x: np.broadcast_to(x[:1], x.shape),
    ):
        np.testing.assert_array_equal(pullback(lay_out), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_family_passes_the_gate_in_chunks(name, dtype):
    # One at a time, since a batch of all the families would fill the lanes itself.
    for a in gate.mixed_batch(np.random.default_rng(0), 5003, 12, dtype):
        assert_passes_gate(a, *machine(name, dtype).qr(a))


@pytest.mark.libraries("torch")
@once
def test_torch_keeps_lapacks_layout_and_its_operator_says_so(lib):
    torch, x = lib.torch, lib.asarray(gaussian((200, 150), "float64"))
    (q, r), _ = counted(lambda: diffqr.qr(x))
    assert (q.stride(), r.stride()) == tuple(y.stride() for y in torch.linalg.qr(x))
    torch.library.opcheck(torch.ops.diffqr.qr.default, (x, "reduced", False, None, "lapack"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("shape", [(1, 2), (4, 4), (7, 5), (3, 11)], ids=str)
def test_a_matrix_does_not_depend_on_its_lane_or_its_neighbours(name, shape, dtype):
    a = gaussian((35, *shape), dtype)
    a[3], a[20, 0, 0] = np.nan, np.inf
    together = machine(name, dtype).qr(a)
    for i in (0, 2, 4, 17, 19, 21, 34):
        for result, alone in zip(together, machine(name, dtype).qr(a[[i, i]]), strict=True):
            np.testing.assert_array_equal(result[i], alone[1])
    assert np.isnan(together[1][3]).any()


def test_threads_change_no_bit_and_survive_a_fork():
    script = """
import hashlib, os, numpy as np, diffqr
x = np.random.default_rng(0).standard_normal((20001, 6, 6))
q, r = x[:, 0], np.triu(x[1])
def digest():
    tall = diffqr.qr_pullback(q, r, x[:, 1], x[0])
    return hashlib.sha256(diffqr.qr(x).Q.tobytes() + tall.tobytes()).hexdigest()
first = digest()
if (child := os.fork()) == 0:
    os._exit(digest() != first)
assert os.waitpid(child, 0)[1] == 0 and diffqr.core.run_count() == 2
print(first)
"""
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": n}, timeout=120
        )
        for n in ("1", "5")
    }
    assert len(digests) == 1


def test_torchs_threads_change_no_bit():
    pytest.importorskip("torch")
    script = """
import torch, diffqr
x, found = torch.randn(20001, 6, 6, requires_grad=True), []
for count in 1, 5:
    torch.set_num_threads(count)
    q, r = diffqr.qr(x)
    found.append([q, r, *torch.autograd.grad((q, r), x, (r, q))])
assert all(map(torch.equal, *found)) and diffqr.core.run_count() == 4
"""
    run_python(script)


@pytest.mark.libraries("jax", "jax-cuda")
@once
def test_an_exported_jax_program_needs_no_core(lib):
    a = gaussian((20, 4, 4), "float64")
    x, f = lib.asarray(a), lib.jax.jit(lambda x: diffqr.qr(x).R)
    export = lib.jax.export.export(f, platforms=[lib.platform])
    r, runs = counted(lambda: lib.to_numpy(export(x).call(x)))
    assert_matrices_close(r, np.linalg.qr(a).R, 64)
    assert runs == 0
