"""The benchmark's suite of factorisations, at small sizes on the host."""

import json

import pytest

import diffqr
from diffqr.cli._frameworks import Framework, Jax, Torch
from diffqr.cli._main import main
from diffqr.cli.bench import _command
from diffqr.cli.bench._problem import Problem
from diffqr.cli.bench.works import _factorisations as suite
from diffqr.cli.bench.works import _spectra
from diffqr.cli.bench.works.qr import _cpu
from diffqr.cli.bench.works.svd import _extras as svd

SMALL = Problem(3, 5, 5, "complex64")


@pytest.fixture
def rows(device, monkeypatch, tmp_path):
    whole = suite._works
    usual = {"problems": (), "cpu_musts": None}
    monkeypatch.setattr(suite, "_works", lambda f: [w._replace(**usual) for w in whole(f)])
    monkeypatch.setattr(suite, "targets", lambda family: {SMALL: (1e6, 0.0001)})
    monkeypatch.setattr(suite, "sweep", lambda any_shape: [Problem(2, 4 + any_shape, 4)])
    monkeypatch.setattr(_spectra, "_PROBLEMS", [SMALL])
    monkeypatch.setattr(svd, "_ROTATIONS", Problem(50, 3, 3))
    monkeypatch.setattr(suite, "_SCALING", [SMALL])
    monkeypatch.setattr(suite, "_ON_CPU", {(40, 3): 2})

    def run(*options):
        status = main(["bench", "--json", str(tmp_path / "a.json"), "--factorisations", *options])
        return status, json.loads((tmp_path / "a.json").read_text())["rows"]

    return run


@pytest.mark.parametrize("family", suite.families())
def test_every_part_is_checked_timed_and_judged(rows, family):
    status, found = rows(family)
    spared = set() if family in ("eigh", "svd") else {"spectra"}
    assert status == 0 and {row["part"] for row in found} == set(suite.PARTS) - spared
    assert found[0]["verdict"] == "must"
    for row in found[1:]:
        if "workspace_MiB" in row:
            assert row["workspace_MiB"] == 0 and row["verdict"] == "ok"
        elif row["part"] == "device":
            assert (row["verdict"] == "MISS") == (row["diffqr_ms"] > row["must_ms"])
        elif row["part"] == "scaling":
            assert row["memory_growth"] == 10
        else:
            assert row["ratio"] == row["own_ms"] / row["diffqr_ms"]
            assert (row["verdict"] == "ok") == (row["ratio"] >= row["must"])


@pytest.mark.parametrize("family", suite.families())
def test_the_frameworks_own_functions_do_the_same_work(device, family):
    for work in suite._works(family):
        arguments = work.arguments(lambda *shape: device.random(shape, "float64"), Problem(3, 6, 5))
        for peer in Torch(gpu=False), Jax(gpu=False):
            given = [peer.put(x) for x in arguments]
            found = work.own(peer)(*(work.convert(peer, given) if work.convert else given))
            ours, theirs = (suite._listed(y)[work.output] for y in (work.function(*given), found))
            if work.free_phases:
                ours, theirs = abs(ours), abs(theirs)
            assert float(abs(ours - theirs).max()) < 1e-10 * float(abs(ours).max())


def test_peers_race_diffqr_through_their_own_framework(rows, monkeypatch):
    monkeypatch.setattr(_command, "installed", lambda gpu: [Jax(gpu=gpu)])
    status, found = rows("cholesky", "--part", "calls", "--peers")
    assert status == 0 and [row["framework"] for row in found] == ["jax"] * 4
    assert [row["passes"] for row in found] == ["forward", "both"] * 2


def test_a_wrong_value_or_gradient_fails_its_row(rows, monkeypatch):
    right = diffqr.cholesky
    monkeypatch.setattr(diffqr, "cholesky", lambda x: right(x) * (1 + (x.itemsize < 16) / 1000))
    status, found = rows("cholesky", "--part", "calls")
    assert status == 1 and ["failure" in row for row in found] == [True, True, False, False]


def test_the_cpu_is_a_part_by_itself(rows, monkeypatch):
    monkeypatch.setattr(_cpu, "installed", lambda gpu: [Framework(gpu=False)])
    monkeypatch.setattr(_cpu, "settle", lambda: None)
    status, found = rows("--part", "cpu")
    assert status == 0 and len(found) == 2 * len(suite.families())
    with pytest.raises(SystemExit, match="by itself"):
        rows("--part", "cpu", "calls")


def test_the_sweep_is_seeded_and_varied():
    problems = suite.sweep()
    assert problems == suite.sweep() and len(set(problems)) == 60
    assert len({p.dtype for p in problems}) == 4 and max(p.n for p in problems) > 1000
    shapes = [(p.m > p.n) - (p.m < p.n) for p in suite.sweep(any_shape=True)]
    assert sorted(shapes) == sorted([-1, 0, 1] * 20)
