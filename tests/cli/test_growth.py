"""The rows of the scaling suite that need no GPU."""

import json

import numpy as np
import pytest

from diffqr.cli._main import main
from diffqr.cli.bench import _command
from diffqr.cli.bench.works import _growth


@pytest.fixture
def scaling(monkeypatch, tmp_path):
    """Run the suite on some tasks without a GPU, and give its status and rows."""
    monkeypatch.setattr(_command, "has_gpu", lambda: False)
    monkeypatch.setattr(_growth, "_ROUNDS", 1)

    def run(tasks, *, jax=False):
        monkeypatch.setattr(_growth, "TASKS", tasks)
        monkeypatch.setattr(_growth, "JAX_BATCH", 1)
        if not jax:
            monkeypatch.setattr(_growth, "_measure_jax", dict)
        status = main(["bench", "--scaling", "--json", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text())["rows"]

    return run


def test_every_task_is_checked_and_measured(scaling):
    status, rows = scaling([task._replace(size=2) for task in _growth.TASKS], jax=True)
    assert status == 0
    assert len(rows) == len(_growth.TASKS) + 1
    assert all(row["time_growth"] > 0 and row["memory_growth"] > 0 for row in rows)


def test_quadratic_memory_and_a_wrong_result_are_noticed(scaling):
    def square(n):
        return lambda: np.ones((n, n)).sum(), n * n

    tasks = [_growth.Task("sum", "ones", "side", 50, make) for make in (square, lambda n: (int, 1))]
    status, (quadratic, wrong, _) = scaling(tasks)
    assert status == 1
    assert quadratic["verdict"] == "MISS" and quadratic["memory_growth"] > 50
    assert wrong["failure"].startswith("WrongResult")
