"""The launcher refuses what its plan was not made for."""

import numpy as np
import pytest

from diffqr import core
from tests.support.machines import machine, problem

SHAPE = (2, 100, 6)


def run(**changes):
    layouts = core.Layout.dense(SHAPE), core.Layout.dense((2, 6, 6))
    described = problem("qr", "cuda", "float32", layouts, mode="r", positive=False)
    plan = core.get_plan(machine("toy", "float32").target, described)
    tensors = {
        "x": np.ones(SHAPE, "float32"),
        "r": np.zeros((2, 6, 6), "float32"),
        "workspace": np.empty(plan.workspace + 1, "uint8")[1:],  # any alignment will do
    } | changes
    given = [x for x in tensors.values() if x is not None]
    plan.run([x.__dlpack__() if isinstance(x, np.ndarray) else x for x in given], 0)
    return tensors["r"]


def test_both_kinds_of_capsule_are_read():
    versioned = np.ones(SHAPE, "float32").__dlpack__(max_version=(1, 0))
    for r in run(), run(x=versioned):
        np.testing.assert_allclose(r[:, 0], -10, rtol=1e-6)


def misaligned():
    return np.zeros(4 * 1200 + 1, "uint8")[1:].view("float32").reshape(SHAPE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(SHAPE, "float64")}, "tensor 0 .* dtype"),
        ({"x": np.ones(SHAPE, "int32")}, "tensor 0 .* dtype"),
        ({"x": np.ones((2, 99, 6), "float32")}, "tensor 0 .* shape"),
        ({"x": np.ones((200, 6), "float32")}, "tensor 0 .* shape"),
        ({"x": np.ones(SHAPE, "float32", order="F")}, "tensor 0 .* strides"),
        ({"x": misaligned()}, "tensor 0 .* misaligned"),
        ({"x": "text"}, "tensor 0 .* capsule"),
        ({"r": np.ones((2, 6, 12), "float32")[..., ::2]}, "tensor 1 .* strides"),
        ({"workspace": np.empty(8, "uint8")}, "tensor 2 .* workspace"),
        ({"workspace": None}, "takes 3 tensors, got 2"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        run(**changes)


@pytest.mark.gpu
def test_host_memory_is_refused_on_a_gpu():
    target, x = machine("gpu", "float32").target, np.ones((4, 4), "float32")
    plan = core.get_plan(
        target, problem("matmul", "cuda", "float32", [core.Layout.dense((4, 4))] * 3)
    )
    with pytest.raises(ValueError, match="wrong device"):
        plan.run([x.__dlpack__() for _ in range(3)], 0)
