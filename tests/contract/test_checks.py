"""The checks can fail: each of these faults is caught by the one that is meant for it."""

import dataclasses

import numpy as np
import pytest

import diffqr
from tests.support.contract import CHECKS
from tests.support.entries.blas import MATMUL

pytestmark = [pytest.mark.libraries("numpy"), pytest.mark.routes("portable")]


def changes_an_operand(a, b):
    c = diffqr.matmul(a, b)
    a *= 2
    return c


def mixes_the_batch(a, b):
    xp = diffqr.array_namespace(a, b)
    return diffqr.matmul(a, b) + 0 * xp.sum(a)


def flat_to_second_order(a, b):
    still_a, still_b = diffqr.stop_gradient(a), diffqr.stop_gradient(b)
    return diffqr.matmul(a, still_b) + diffqr.matmul(still_a, b - still_b)


def copies_a_shared_matrix(a, b):
    xp = diffqr.array_namespace(a, b)
    return diffqr.matmul(a + xp.zeros((len(b), 1, 1)), b)


FAULTS = [
    ("values", lambda a, b: diffqr.matmul(a, b) * (1 + 1e-12)),
    ("values", lambda a, b: diffqr.matmul(a, b).astype("complex128")),
    ("values", changes_an_operand),
    ("half_precision", lambda a, b: diffqr.matmul(a.astype("float32"), b)),
    ("integers", np.matmul),
    ("views", lambda a, b: diffqr.matmul(a.ravel("K").reshape(a.shape), b)),
    ("a_spoilt_neighbour", mixes_the_batch),
    ("complex_derivatives", lambda a, b: diffqr.matmul(a, diffqr.stop_gradient(b))),
    ("real_second_order", flat_to_second_order),
    ("memory_with_a_shared_matrix", copies_a_shared_matrix),
    ("shapes_that_do_not_fit", lambda a, b: diffqr.einsum("...ij,...jk", a, b)),
]


@pytest.mark.parametrize(("name", "call"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_fault_is_caught(lib, name, call):
    with pytest.raises(AssertionError):
        CHECKS[name].function(dataclasses.replace(MATMUL, call=call), lib)
