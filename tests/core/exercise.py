"""Runs every kind of kernel once on the GPU, on ragged sizes: a workload for compute-sanitizer."""

import functools
import itertools
import sys

from diffqr import core
from diffqr.core._cuda import CudaTarget
from tests.core.machines import DTYPES

SHAPES = [(5, 7, 5), (3, 30, 30), (2, 32, 90), (2, 75, 70), (2, 700, 4), (1, 1100, 40)]
SHAPES += [(1, 20001, 9), (1, 270, 261), (1, 20, 300), (1, 125, 125), (2, 60, 60), (9, 15, 15)]


def run_plan(cupy, target, name, inputs, shapes, **options):
    dtype = inputs[0].dtype
    outputs = [cupy.empty(shape, dtype) for shape in shapes]
    layouts = tuple(core.Layout(x.shape, tuple(s // x.itemsize for s in x.strides)) for x in inputs)
    problem = name, dtype.name, layouts, tuple(shapes), tuple(options.items())
    plan = core.get_plan(target, *problem)
    workspace = [cupy.empty(plan.workspace, "uint8")] * bool(plan.workspace)
    plan.run([x.__dlpack__(stream=-1) for x in (*inputs, *outputs, *workspace)], 0)
    return outputs


def exercise_family(cupy, run, dtype):
    for batch, m, n in [(5, 7, 5), (3, 30, 30), (2, 100, 60), (2, 70, 90), (1, 200, 197)]:
        x, k = cupy.random.standard_normal((batch, m, n)).astype(dtype), min(m, n)
        shapes = [(batch, m, k), (batch, k, n), (batch, n)]
        run("qr_pivoted", [x], shapes, mode="reduced", positive=True)
        if m < 100:
            shapes = [(batch, n, 2), (batch, 2), (batch, 1)]
            run("lstsq", [x, x[..., :2]], shapes, rtol=1e-5, noise=1e-5, full_rank=False)
    for n, rows in (41, 3), (41, 19), (263, 3), (263, 19):
        x = cupy.random.standard_normal((2, n, n)).astype(dtype)
        run("qr_stacked", [x, x[:, :rows]], [x.shape], mode="r", positive=True)


def main(dtypes):
    import cupy

    cupy.cuda.set_allocator(None)  # a pool would hide an overrun
    # Limits under which small problems take the large tiles, double panels and cuBLAS.
    eager = CudaTarget(0)
    eager.limits = eager.limits._replace(multiprocessors=2, double_panels=256, blas_work=2**21)
    for dtype, target in itertools.product(dtypes, [core.get_target("cuda"), eager]):
        run = functools.partial(run_plan, cupy, target)
        for batch, m, n in SHAPES:
            x, k = cupy.random.standard_normal((batch, m, n)).astype(dtype), min(m, n)
            q, r = run("qr", [x], [(batch, m, k), (batch, k, n)], mode="reduced", positive=True)
            run("qr_pullback", [q, r, q, r], [x.shape], rtol=1e-6)
            h, tau = run("geqrf", [x], [x.shape, (batch, k)])
            run("householder_product", [h[..., :k], tau], [q.shape])
            run("apply_q", [h, tau, x], [x.shape], left=True, adjoint=True)
            options = {"upper": True, "left": True, "unit_diagonal": False}
            run("solve_triangular", [r[..., :k], r], [r.shape], **options)
        exercise_family(cupy, run, dtype)
        permuted = cupy.ones((2, 3, 4, 4), dtype).swapaxes(0, 1)
        run("qr", [permuted], [permuted.shape], mode="r", positive=False)
        cupy.cuda.runtime.deviceSynchronize()
        print(dtype, "done")


if __name__ == "__main__":
    main(sys.argv[1:] or DTYPES)
