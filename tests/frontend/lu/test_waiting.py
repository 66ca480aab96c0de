"""On a GPU, no route waits for the device."""

import pytest

import diffqr
from tests.support.lu import pivoted


def everything(a):
    results = diffqr.lu_solve(*diffqr.lu_factor(a), a), diffqr.solve(a, a), diffqr.inv(a)
    return sum(y.sum() for y in (*results, diffqr.det(a), diffqr.slogdet(a).logabsdet))


@pytest.mark.libraries("cupy")
@pytest.mark.filterwarnings("ignore:cupyx.allow_synchronize")
def test_cupy_reads_no_value(lib):
    from cupyx import allow_synchronize

    a = lib.asarray(pivoted((3, 6, 6), "float32"))
    expected = diffqr.grad(everything)(a)
    with allow_synchronize(False):
        found = diffqr.grad(everything)(a)
    assert (found == expected).all()


@pytest.mark.libraries("torch-cuda")
def test_torch_returns_while_the_device_is_busy(lib):
    cuda, a = lib.torch.cuda, lib.asarray(pivoted((20, 40, 40), "float32"))
    expected, done = diffqr.solve(a, a), cuda.Event()
    cuda._sleep(1_000_000_000)
    done.record()
    found = diffqr.solve(a, a)
    assert not done.query()
    assert (found == expected).all()
