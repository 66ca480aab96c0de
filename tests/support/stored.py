"""Writes the files that a release lets users store, with the results that it gives for them.

Run it once for each stored format, with that release on the path: ``python stored.py FOLDER``.
"""

import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import diffqr


class Model(torch.nn.Module):
    """Reaches every operator that the public functions export."""

    def forward(self, a, b):
        square, adjoint = a[..., :4, :], diffqr.Adjoint(a)
        (q, r), (h, tau) = diffqr.qr(a), diffqr.geqrf(a)
        results = [
            (q, r, h, tau),
            diffqr.qr(a, mode="complete", positive=True, rtol=1e-4),
            (diffqr.qr(a, mode="r"), diffqr.ql(a, mode="l"), diffqr.qr(adjoint, mode="r")),
            (*diffqr.qr(adjoint), *diffqr.geqrf(adjoint)),
            (*diffqr.lq(a), *diffqr.rq(a), *diffqr.ql(a)),
            (*diffqr.qr_pivoted(a), *diffqr.qr_pivoted(a, mode="r")),
            (diffqr.householder_product(h, tau), diffqr.apply_q(h, tau, b, adjoint=True)),
            (diffqr.qr_pullback(q, r, a, None), *diffqr.qr_pushforward(q, r, a.flip(-1))),
            (*diffqr.lstsq(a, b), *diffqr.lstsq(a, b, damp=0.5, assume_full_rank=True)),
            (diffqr.solve(square, b[..., :4, :]), *diffqr.slogdet(square)),
            (diffqr.solve_triangular(r, b[..., :4, :], upper=True), diffqr.matmul(adjoint, b)),
            (diffqr.qr_insert(None, r, a, 0, positive=True).R,),
        ]
        return [y for group in results for y in group]


def run(program, a, b):
    """The outputs of a program, and then the gradients of a loss of them all."""
    inputs = a.clone().requires_grad_(), b.clone().requires_grad_()
    outputs = program.module()(*inputs)
    loss = sum((y + 1).abs().square().sum() for y in outputs if y.requires_grad)
    return [y.numpy(force=True) for y in (*outputs, *torch.autograd.grad(loss, inputs))]


def objects(a):
    """Every class of result, and every form of structured operand."""
    q, r = diffqr.qr(a)
    results = [f(a) for f in (diffqr.qr, diffqr.lq, diffqr.rq, diffqr.ql, diffqr.geqrf)]
    results += [diffqr.qr_pivoted(a, mode=mode) for mode in ("reduced", "r")]
    results += [diffqr.qr_pushforward(q, r, a), diffqr.lstsq(a, a), diffqr.slogdet(r)]
    operands = [diffqr.Diagonal(a[0]), diffqr.Transpose(a).T]
    for upper, unit in itertools.product((False, True), repeat=2):
        operands.append(diffqr.Triangular(a, upper=upper, unit_diagonal=unit))
    return results, [y for x in operands for y in (x, x.T, x.conj(), x.H)]


def describe(results, operands):
    """What a user can see of them, in plain containers."""
    return (
        [(type(y).__name__, y._asdict()) for y in results],
        [(type(x).__name__, repr(x), x.to_dense()) for x in operands],
    )


def write(folder):
    torch.manual_seed(0)
    for dtype in ("float64", "complex128"):
        inputs = tuple(torch.randn(2, 6, n, dtype=getattr(torch, dtype)) for n in (4, 2))
        program = torch.export.export(Model(), inputs, strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the writer's paths
        torch.export.save(program, folder / f"{dtype}.pt2")
        np.savez_compressed(folder / f"{dtype}.npz", *inputs, *run(program, *inputs))
    operators = [getattr(torch.ops.diffqr, name) for name in sorted(diffqr.ops.OPS)]
    schemas = [str(operator.default._schema) for operator in operators]
    (folder / "schemas.txt").write_text("\n".join(schemas) + "\n")
    stored = objects(inputs[0][0].numpy())
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    (folder / "descriptions.pickle").write_bytes(pickle.dumps(describe(*stored)))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
