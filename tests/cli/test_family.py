"""The benchmark's --family suite, at small sizes on the host."""

import json

import pytest

from diffqr.cli._frameworks import Jax, Torch
from diffqr.cli._main import main
from diffqr.cli.bench import _command
from diffqr.cli.bench.works.qr import _cpu, _cpu_family, _family


@pytest.fixture
def rows(device, monkeypatch, tmp_path):
    def run(works, peers):
        monkeypatch.setattr(_family, "WORKS", [work._replace(sizes=(3, 4, 6)) for work in works])
        monkeypatch.setattr(_command, "installed", lambda gpu: [kind(gpu=gpu) for kind in peers])
        status = main(["bench", "--family", "--json", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text())["rows"]

    return run


def test_each_row_is_checked_and_timed_beside_its_rivals(rows):
    works = list(_family.WORKS)
    works[5] = works[5]._replace(draw=lambda random, *_: _family._triangles(random, 3, 4, 4))
    works = list({(work.name, work.draw.__code__): work for work in works}.values())
    status, found = rows(works, [Torch, Jax])
    assert status == 0 and len(found) == len(works)
    own = "qr_pivoted", "qr_insert", "qr_pushforward", "lstsq, gradient"
    for row in found:
        rivals = [row[key] for key in ("qr_ms", "torch_ms", "jax_ms") if key in row]
        assert ("qr_ms" in row) == (row["op"] in own)
        assert row["gain"] == min(rivals) / row.get("alike_ms", row["call_ms"])
        in_time = row["call_ms"] <= row.get("must_ms", row["call_ms"])
        assert (row["verdict"] == "ok") == (row["gain"] >= row["must"] and in_time)


def test_a_wrong_result_fails_its_row(rows):
    work = _family.WORKS[0]
    status, (row,) = rows([work._replace(ours=lambda a, b: 1.001 * work.ours(a, b))], [])
    assert status == 1 and "WrongResult" in row["failure"]


def test_the_report_is_plotted(rows, tmp_path):
    pytest.importorskip("matplotlib")
    rows(_family.WORKS[:1], [])
    main(["bench", "--plot", str(tmp_path / "report.json"), str(tmp_path / "plot.svg")])
    assert "lstsq" in (tmp_path / "plot.svg").read_text()


def test_the_cpus_rows_are_checked_and_judged(monkeypatch, tmp_path):
    monkeypatch.setattr(_cpu, "installed", lambda gpu: [_cpu.Framework(gpu=gpu), Torch(gpu=gpu)])
    monkeypatch.setattr(_cpu_family, "in_rounds", lambda all: [[1, 2][: len(c[1])] for c in all])
    monkeypatch.setattr(_cpu_family, "SHAPE", (9, 12, 4))
    monkeypatch.setattr(_cpu_family, "MANY", (5, 2, 9))
    assert main(["bench", "--cpu", "--rows", "10-16", "--json", str(tmp_path / "cpu.json")]) == 0
    found = json.loads((tmp_path / "cpu.json").read_text())["rows"]
    assert len(found) == 13 and all(0 < row["error_eps"] < 16 for row in found)
    assert [row["verdict"] == "ok" for row in found if row.get("ratio") == 2] == [0] * 2 + [1] * 8
