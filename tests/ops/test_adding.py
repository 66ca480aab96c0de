"""An op that is declared outside diffqr gets all that diffqr's own have."""

import re
from pathlib import Path

import numpy as np
import pytest

from diffqr import core, ops
from tests.support import toy
from tests.support.contract import CHECKS, Entry, Misfit, cases, check_split_batch
from tests.support.processes import run_python

ROOT = Path(__file__).parents[2]


def reference(x):
    norms = np.linalg.norm(x, axis=0)
    return norms.max(), norms.argmax(), x / norms.max()


PEAK = Entry(
    toy.peak,
    # The second column is the longest by far, so that rounding cannot choose another.
    lambda random, m, n: {"x": random(m, n) + 9 * (np.arange(n) == 1)},
    {"m": 4, "n": 3},
    reference,
    gradient_runs=1,
    empty=["m"],
    misfits=[Misfit([(2, 0)], message="n > 0")],
    thorough=list(CHECKS),
)


@pytest.mark.parametrize(("check", "entry", "lib"), cases([PEAK]), indirect=["lib"])
def test_it_keeps_the_contract(check, entry, lib):
    check(entry, lib)


@pytest.mark.engines("mesh", "dtensor", "dask")
def test_it_takes_a_split_batch(engine):
    check_split_batch(PEAK, engine)


def test_it_may_be_declared_after_torchs_adapter_has_loaded():
    pytest.importorskip("torch")
    script = """
import torch, diffqr
diffqr.qr(torch.eye(2))
from tests.support.toy import peak
print(*[y.dtype for y in peak(torch.empty(2, 2, dtype=torch.complex64, device="meta"))])
"""
    assert run_python(script).split() == ["torch.float32", "torch.int64", "torch.complex64"]


def test_its_kernel_is_precompiled_with_the_others():
    limits = core.Limits(multiprocessors=1, shared_bytes=2**16, cluster=1)
    (kernel,) = toy.kernels(limits, "float32")
    assert kernel in core.every_kernel(ops.all_recipes("cuda"), limits, "float32")


def test_a_second_op_cannot_take_its_name():
    with pytest.raises(ValueError, match="peak is declared already"):
        ops.Op("peak", toy.PEAK.inputs, toy.PEAK.outputs, toy.portable)


def test_the_manual_quotes_it_to_the_letter():
    steps = (ROOT / "docs" / "architecture.md").read_text().partition("## Adding an op")[2]
    quotations = re.findall(r"```python\n(.*?)```", steps, re.DOTALL)
    source = Path(toy.__file__).read_text()
    assert len(quotations) == 5 and all(quotation in source for quotation in quotations)
