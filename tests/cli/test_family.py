"""The benchmark's --family suite, at small sizes on the host."""

import json

import pytest

from diffqr.cli._frameworks import Jax, Torch
from diffqr.cli._main import main
from diffqr.cli.bench import _command
from diffqr.cli.bench.works.qr import _family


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
    works[-1] = works[-1]._replace(draw=lambda random, *_: _family._triangles(random, 3, 4, 4))
    status, found = rows(works, [Torch, Jax])
    assert status == 0 and len(found) == 6
    for row in found:
        rivals = [row[key] for key in ("qr_ms", "torch_ms", "jax_ms") if key in row]
        assert ("qr_ms" in row) == (row["op"] in ("qr_pivoted", "qr_insert"))
        assert row["gain"] == min(rivals) / row.get("alike_ms", row["call_ms"])
        assert (row["verdict"] == "ok") == (row["gain"] >= row["must"])


def test_a_wrong_result_fails_its_row(rows):
    work = _family.WORKS[0]
    status, (row,) = rows([work._replace(ours=lambda a, b: 1.001 * work.ours(a, b))], [])
    assert status == 1 and "WrongResult" in row["failure"]


def test_the_report_is_plotted(rows, tmp_path):
    pytest.importorskip("matplotlib")
    rows(_family.WORKS[:1], [])
    main(["bench", "--plot", str(tmp_path / "report.json"), str(tmp_path / "plot.svg")])
    assert "lstsq" in (tmp_path / "plot.svg").read_text()
