"""The benchmark's --products suite, at small sizes on the host."""

import json

import pytest

import diffqr
from diffqr.cli._main import main
from diffqr.cli.bench.works import _products


@pytest.fixture
def run(device, monkeypatch, tmp_path):
    def run():
        status = main(["bench", "--products", "--json", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text())["rows"]

    monkeypatch.setattr(_products, "WORKS", {(2, 3, 4, 5): 0.0, (1, 9, 2, 3): 1e9})
    return run


def test_each_product_is_checked_and_judged_by_its_rate(run):
    status, rows = run()
    assert status == 0 and [row["verdict"] for row in rows] == ["ok", "MISS"]
    assert rows[0]["tflops"] == pytest.approx(2 * 120 / rows[0]["device_ms"] / 1e9)


def test_a_product_at_lower_precision_fails_its_row(run, monkeypatch):
    monkeypatch.setattr(diffqr, "matmul", lambda a, b: a.half().float() @ b)
    status, rows = run()
    assert status == 1 and all("WrongResult" in row["failure"] for row in rows)
