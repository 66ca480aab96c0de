"""What the contract's table of input leaves out: objects of other libraries, and old spellings."""

import numpy as np
import pytest
import scipy.sparse

import diffqr
from tests.support.references import assert_close, gaussian, lapack_qr


class Table:
    """Offers its columns as attributes, as a DataFrame does."""

    def __init__(self, **columns):
        self.columns = columns

    def __getattr__(self, name):
        if name not in self.columns:
            raise AttributeError(name)
        return self.columns[name]

    def __array__(self, dtype=None, copy=None):
        return np.stack(list(self.columns.values()), axis=-1)


def test_a_table_is_dense_whatever_its_columns_are_called():
    a = gaussian((5, 3))
    table = Table(nse=a[:, 0], nnz=a[:, 1], shape=a[:, 2])
    assert_close(diffqr.qr(table, "r"), lapack_qr(a, "r")[0])


@pytest.mark.parametrize("form", ["csr", "coo", "dia", "dok", "lil"])
def test_sparse_arrays_are_still_told_apart(form):
    with pytest.raises(TypeError, match="qr: x must be a dense array, got a sparse one"):
        diffqr.qr(scipy.sparse.eye_array(2, format=form))


@pytest.mark.libraries("jax")
@pytest.mark.routes("portable")
def test_so_are_those_of_jax(lib):
    from jax.experimental import sparse

    for kind in sparse.BCOO, sparse.BCSR:
        with pytest.raises(TypeError, match="got a sparse one"):
            diffqr.qr(kind.fromdense(lib.asarray(np.eye(2))))


@pytest.mark.parametrize("name", ["qr", "lq", "rq", "ql", "qr_pivoted"])
def test_mode_may_be_positional(name):
    f, a = getattr(diffqr, name), gaussian((3, 5) if name[0] in "lr" else (5, 3))
    np.testing.assert_equal(f(a, "complete"), f(a, mode="complete"))
    assert f(a, "complete").Q.shape == (5, 5)
