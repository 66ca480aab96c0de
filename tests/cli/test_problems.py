import numpy as np
import pytest

import diffqr
from diffqr.cli._frameworks import DTYPES
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench.works.qr import _sweep, _workloads


def test_every_workload_has_its_targets():
    workloads = _workloads.load()
    assert [w.row for w in workloads] == list(range(1, 30))
    assert {w.kind for w in workloads} == set(_workloads.CLASSES)
    for w in workloads:
        assert {"qr", "pullback"} <= set(w.targets)
        assert all(0 < aim < must for must, aim in w.targets.values())


@pytest.mark.parametrize(
    ("ms", "word"), [(1.0, "aim"), (1.5, "must"), (2.0, "must"), (2.1, "MISS")]
)
def test_a_verdict_is_the_best_target_met(ms, word):
    assert _workloads.judge(ms, must=2.0, aim=1.0)["verdict"] == word


def test_the_sweep_covers_what_it_promises():
    problems = _sweep.problems()
    assert problems == _sweep.problems()
    assert len(set(problems)) == 150
    sizes = {1, 3000} | {edge + side for edge in _sweep.EDGES for side in (-1, 1)}
    assert sizes <= {p.m for p in problems} & {p.n for p in problems}
    assert {(p.dtype, p.transposed) for p in problems} == {
        (dtype, transposed) for dtype in DTYPES for transposed in (False, True)
    }
    assert (min(p.batch for p in problems), max(p.batch for p in problems)) == (1, 10_000)
    assert all(p.nbytes <= 256e6 and max(p.m, p.n) <= 3000 for p in problems)


@pytest.mark.parametrize("peers", ["torch", "jax", "cupy", "jax cupy", "torch jax cupy"])
def test_the_sweep_never_skips_every_peer(peers):
    assert all(_sweep.contenders(problem, peers.split()) for problem in _sweep.problems())


@pytest.mark.parametrize("problem", [Problem(2, 7, 3), Problem(3, 2, 5, "complex128")], ids=str)
def test_traffic_is_the_size_of_arguments_and_results(problem):
    x = np.ones(problem[:3], problem.dtype)
    factors = sum(a.nbytes for a in np.linalg.qr(x))
    assert problem.traffic("qr") == x.nbytes + factors
    assert problem.traffic("pullback") == x.nbytes + 2 * factors
    assert problem.traffic("geqrf") == x.nbytes + sum(a.nbytes for a in np.linalg.qr(x, "raw"))


def test_the_roofline_is_the_slower_of_memory_and_arithmetic(device):
    harness = Harness(device)
    harness.rates |= {"copy": 1e12, "float32": 1e13}
    assert harness.roofline_ms("qr", Problem(10**6, 10, 10)) == pytest.approx(1.2)
    assert harness.roofline_ms("geqrf", Problem(1, 3000, 3000)) == pytest.approx(3.6)
    assert harness.roofline_ms("qr", Problem(1, 3000, 3000, "complex64")) == pytest.approx(28.8)


def test_a_graph_rotates_through_more_than_the_l2(device, monkeypatch):
    device.l2_bytes = 1000
    harness, problem, seen = Harness(device), Problem(2, 6, 4, transposed=True), []
    arguments = harness.arguments("qr", problem)
    assert all(x.shape == (2, 6, 4) and x.mT.is_contiguous() for (x,) in arguments)
    monkeypatch.setattr(diffqr, "qr", seen.append)
    monkeypatch.setattr(device, "elapsed_ms", lambda work: 42.0)
    assert harness.device_ms("qr", arguments) == 42 / len(arguments)
    assert len({x.data_ptr() for x in seen}) * problem.nbytes >= 4000
