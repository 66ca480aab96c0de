"""DTensors under double backward and torch.compile, and what they refuse."""

import numpy as np
import pytest

import diffqr
from tests.support.engines import ALL
from tests.support.references import assert_close, gaussian, lapack_qr

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.engines("dtensor")


def hessian_product(qr, x, dx):
    q, r = qr(x.requires_grad_())
    (gradient,) = torch.autograd.grad((q, r), x, (q * q, r * r), create_graph=True)
    return torch.autograd.grad(gradient, x, dx)[0]


@pytest.mark.parametrize("layout", [(ALL,), (None, ALL)], ids=["batch", "rows"])
def test_double_backward_agrees_with_torchs_own_qr(engine, layout):
    arrays = gaussian((3, 21, 3)), gaussian((3, 21, 3), seed=1)
    actual = hessian_product(diffqr.qr, *[engine.put(a, *layout) for a in arrays])
    expected = hessian_product(torch.linalg.qr, *map(torch.tensor, arrays))
    assert_close(engine.get(actual), expected.numpy(), floor=1e-12)


@pytest.mark.engines("grid")
@pytest.mark.parametrize(
    ("layout", "levels"), [((None, ALL), 2), (("i", "j"), 1), ((None, "i"), 1)], ids=str
)
def test_each_mesh_dimension_that_splits_the_rows_is_a_level_of_the_tree(engine, layout, levels):
    a = gaussian((3, 27, 3))
    x = engine.put(a, *layout)
    q, r = lapack_qr(a)
    outputs, (x_bar,), traffic = engine.pull(diffqr.qr, [x], [x, engine.put(r, layout[0])])
    for actual, expected in zip(
        (*outputs, x_bar), (q, r, diffqr.qr_pullback(q, r, a, r)), strict=True
    ):
        assert_close(engine.get(actual), expected, 256)
    assert [kind for kind, _ in traffic] == ["all-gather"] * levels + ["all-reduce"] * levels


@pytest.mark.parametrize("shape", [(1, 4, 3), (1, 1)], ids=["batch", "rows"])
def test_a_rank_may_hold_nothing(engine, shape):
    a = gaussian(shape)
    x = engine.put(a, ALL).requires_grad_()
    q, r = diffqr.qr(x)
    (q @ r).square().sum().backward()
    assert_close(engine.get(r), lapack_qr(a)[1])
    assert_close(engine.get(x.grad), 2 * a)


@pytest.mark.parametrize("shape", [(40, 3), (40, 4, 3)], ids=["rows", "batch"])
def test_shards_that_torch_would_cut_otherwise_are_refused(engine, shape):
    whole, tensor = torch.tensor(gaussian(shape)), engine.tensor
    local = whole.split([38, 2])[engine.mesh.get_local_rank()]
    x = tensor.DTensor.from_local(
        local, engine.mesh, [tensor.Shard(0)], shape=whole.shape, stride=whole.stride()
    )
    with pytest.raises(ValueError, match=r"^qr: .*torch\.chunk.*\(20, .*got \((38|2), "):
        diffqr.qr(x)


@pytest.mark.parametrize("layout", [(ALL,), (None, ALL)], ids=["batch", "rows"])
def test_a_result_that_was_changed_in_place_stops_the_backward_pass(engine, layout):
    q, _ = diffqr.qr(engine.put(gaussian((2, 8, 3)), *layout).requires_grad_())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.mul_(2).sum().backward()


def test_operands_that_meet_entry_by_entry_must_be_split_alike(engine):
    a = gaussian((4, 4))
    v, rows, columns = engine.put(a[0], ALL), engine.put(a, ALL), engine.put(a, None, ALL)
    assert_close(engine.get(diffqr.matmul(diffqr.Diagonal(v), rows)), a[0][:, None] * a)
    for call in (
        lambda: diffqr.matmul(diffqr.Diagonal(v), columns),
        lambda: diffqr.Transpose(rows) + rows,
        lambda: diffqr.einsum("bi,bi->bi", rows, columns),
    ):
        with pytest.raises(ValueError, match=r"split alike.*redistribute"):
            call()


def test_a_compiled_function_may_factor_split_rows(engine):
    a = gaussian((21, 3))
    x = engine.put(a, ALL).requires_grad_()
    torch.compile(lambda x: diffqr.qr(2 * x).R.square().sum(), backend="eager")(x).backward()
    assert_close(engine.get(x.grad), 8 * a)


def test_what_cannot_work_is_refused_with_a_remedy(engine):
    x = engine.put(gaussian((8, 3)), ALL)
    with pytest.raises(ValueError, match=r"Shard or Replicate.*Partial.*redistribute"):
        diffqr.qr(x.mT @ x)
    with pytest.raises(TypeError, match=r"b must be a DTensor.*from_local"):
        diffqr.lstsq(x, torch.ones(8))
    with pytest.raises(TypeError, match=r"torch\.func cannot transform a DTensor"):
        torch.func.grad(lambda x: diffqr.qr(x).R.sum())(x)
    with pytest.raises(TypeError, match=r"use backward"):
        diffqr.grad(lambda x: diffqr.qr(x).R.sum())(x)
    with pytest.raises(TypeError, match=r"to_local"):
        diffqr.from_dlpack(x, backend=np)
