"""Compiled JAX programs of commit 1b9ae6b describe their calls of the core as these do.

XLA reads an executable only in the jaxlib that wrote it, so the calls are built here.
"""

import numpy as np
import pytest

import diffqr
from tests.support.references import assert_close, gaussian, lapack_qr

pytestmark = [pytest.mark.libraries("jax"), pytest.mark.routes("core")]


def call(lib, problem, shapes, *inputs):
    diffqr.register("jax")
    results = [lib.jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    function = lib.jax.ffi.ffi_call("diffqr_core", results)
    return [np.asarray(y) for y in function(*map(lib.asarray, inputs), problem=problem)]


def test_a_factorisation_and_its_pullback(lib):
    a = gaussian((2, 4, 3), "float32")
    problem = '[true, "qr", [true], [["mode", "r"], ["positive", false]]]'
    assert_close(call(lib, problem, [(2, 3, 3)], a)[0], lapack_qr(a)[1])
    q, r = call(lib, problem.replace('"r"', '"reduced"'), [a.shape, (2, 3, 3)], a)
    problem = '[true, "qr_pullback", [true, true, false, true], [["rtol", 3.814697265625e-06]]]'
    assert_close(call(lib, problem, [a.shape], q, r, r)[0], a)


def test_an_op_whose_dtypes_have_changed_is_refused_with_the_remedy(lib):
    problem = '[false, "qr_pivoted", [true], [["mode", "reduced"], ["positive", false]]]'
    with pytest.raises((RuntimeError, ValueError), match=r"older qr_pivoted.*Compile it again"):
        call(lib, problem, [(4, 3), (3, 3), (3,)], gaussian((4, 3), "float32"))
