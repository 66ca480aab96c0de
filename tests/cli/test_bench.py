import json
from xml.etree import ElementTree

import pytest

import diffqr
from diffqr.cli._frameworks import Jax, usable
from diffqr.cli._main import main
from diffqr.cli.bench import _devices
from diffqr.cli.bench._harness import Harness
from diffqr.cli.bench._problem import OPS, Problem
from diffqr.cli.bench.works import _autodiff, _growth, _structured
from diffqr.cli.bench.works.qr import _cpu, _scaling, _startup, _sweep, _values, _workloads

SMALL = [Problem(3, 6, 4), Problem(2, 3, 5, "complex128", transposed=True)]


@pytest.fixture
def bench(tmp_path):
    """Run the command, and give its status and the rows of its report."""

    def run(*options, output="--json"):
        path = tmp_path / "report.json"
        status = main(["bench", *options, output, str(path)])
        return status, json.loads(path.read_text())["rows"]

    return run


@pytest.fixture
def small(device, monkeypatch):
    workloads = [
        _workloads.Workload(1, "chip", SMALL[0], "test", {"qr": (1e9, 1e8)}),
        _workloads.Workload(2, "tall", SMALL[1], "test", {"qr": (1e-8, 1e-9)}),
    ]
    monkeypatch.setattr(_workloads, "load", lambda: workloads)
    monkeypatch.setattr(_sweep, "problems", lambda: SMALL)


def spoil(monkeypatch, name, change):
    """Make the first float32 result of a public function wrong."""
    right = getattr(diffqr, name)

    def wrong(x, *args):
        result = right(x, *args)
        if "float32" in str(x.dtype):
            change((result[0] if isinstance(result, tuple) else result)[-1])
        return result

    monkeypatch.setattr(diffqr, name, wrong)


def test_workloads_are_checked_timed_and_judged(small, bench, capsys):
    status, rows = bench()
    assert status == 0
    assert [(row["row"], row["op"]) for row in rows] == [(i, op) for i in (1, 2) for op in OPS]
    assert [row.get("verdict") for row in rows] == ["aim", None, None, "MISS", None, None]
    assert all({"error_eps", "device_ms", "roofline_ms", "call_ms"} <= set(row) for row in rows)
    assert "6 rows: 1 aim, 4 without a target, 1 MISS." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [(["--class", "tall"], [2]), (["--rows", "1"], [1]), (["--rows", "1-2,7"], [1, 2])],
)
def test_filters_choose_rows(small, bench, options, expected):
    assert [row["row"] for row in bench("--ops", "qr", *options)[1]] == expected


def test_a_filter_that_matches_nothing_is_an_error(small):
    with pytest.raises(SystemExit, match="no row"):
        main(["bench", "--rows", "1", "--class", "tall"])


@pytest.mark.parametrize("factor", [1.0001, float("nan")])
@pytest.mark.parametrize(
    ("op", "name"), [("qr", "qr"), ("pullback", "qr_pullback"), ("geqrf", "geqrf")]
)
def test_a_wrong_result_fails_its_row_alone(small, bench, monkeypatch, capsys, op, name, factor):
    spoil(monkeypatch, name, lambda last: last.mul_(factor))
    status, (wrong, right) = bench("--ops", op)
    assert status == 1
    assert wrong["failure"].startswith("WrongResult")
    assert "device_ms" not in wrong
    assert "device_ms" in right
    assert wrong["failure"] in capsys.readouterr().out


def test_peers_stand_side_by_side(small, bench):
    status, rows = bench("--peers", "--rows", "2")
    assert status == 0
    for row in rows:
        peers = [row[key] for key in ("torch_ms", "jax_ms", "numpy_ms") if key in row]
        assert {"torch_ms", "jax_ms"} <= set(row)
        assert row["speedup"] == min(peers) / row["alike_ms"]
        assert (row["alike_ms"] == row["call_ms"]) == (row["torch_ms"] == min(peers))


def test_a_failing_peer_does_not_fail_the_row(small, bench, monkeypatch, capsys):
    monkeypatch.setattr(Jax, "prepare", lambda *args: 1 / 0)
    status, (row,) = bench("--peers", "--rows", "1", "--ops", "qr")
    assert status == 0
    assert "torch_ms" in row
    assert "jax_ms" not in row
    assert "jax failed" in capsys.readouterr().err


def test_the_sweep_resumes_and_retries_failures(small, bench, monkeypatch):
    assert bench("--seconds", "0", output="--sweep") == (0, [])
    with monkeypatch.context() as patch:
        spoil(patch, "qr", lambda last: last.zero_())
        status, (_, second) = bench(output="--sweep")
    assert status == 1
    status, rows = bench(output="--sweep")
    assert status == 0
    assert rows[0] == second
    assert [row["row"] for row in rows] == [2, 1]


def test_the_sweep_leaves_another_file_alone(small, bench, device, tmp_path):
    bench("--seconds", "0", output="--sweep")
    device.card = "another"
    with pytest.raises(SystemExit, match="its card is host"):
        bench(output="--sweep")
    (tmp_path / "report.json").write_text("notes")
    with pytest.raises(SystemExit, match="not a report"):
        bench(output="--sweep")
    assert (tmp_path / "report.json").read_text() == "notes"


def test_values_notices_time_that_depends_on_them(device, bench, monkeypatch):
    monkeypatch.setattr(_values, "PROBLEMS", [Problem(25, 5, 4)])
    status, rows = bench("--values")
    assert (status, len(rows)) == (0, 3)
    monkeypatch.setattr(Harness, "device_ms", lambda self, op, args: 2.0 if args[0][0].any() else 1)
    (row,) = bench("--values", "--ops", "qr")[1]
    assert (row["zero"], row["mixed"], row["verdict"]) == (0.5, 1, "MISS")


@pytest.mark.parametrize(("power", "verdict"), [(1, "ok"), (2, "MISS")])
def test_scaling_notices_growth_beyond_linear(device, bench, monkeypatch, power, verdict):
    monkeypatch.setattr(_scaling, "PROBLEMS", [(SMALL[0], "batch"), (Problem(1, 16, 2), "m")])
    monkeypatch.setattr(Harness, "device_ms", lambda self, op, args: args[0][0].numel() ** power)
    monkeypatch.setattr(_growth, "cases", list)
    status, rows = bench("--scaling")
    assert status == 0
    assert {(r["time_growth"], r["workspace_MiB"], r["verdict"]) for r in rows} == {
        (10**power, 0, verdict)
    }


def test_startup_runs_new_processes_on_one_new_cache(device, bench, monkeypatch, tmp_path):
    monkeypatch.setattr(_startup, "PROBLEMS", [("chip", SMALL[0], 4.0)])
    log = tmp_path / "caches"
    device.bare_setup += (
        f"; import os; print(os.environ['DIFFQR_CACHE_DIR'], file=open({str(log)!r}, 'a'))"
    )
    status, rows = bench("--startup")
    assert status == 0
    assert [(r["cache"], r["must_s"], r["compiled"]) for r in rows] == [
        ("empty", 4, 0),
        ("warm", 0.5, 0),
    ]
    cold, warm = log.read_text().splitlines()
    assert cold == warm != str(diffqr.core.cache_dir())


def test_autodiff_is_checked_and_timed_against_steps_by_hand(device, bench, monkeypatch):
    monkeypatch.setattr(_autodiff, "PROBLEM", SMALL[0])
    monkeypatch.setattr(_autodiff, "STEPS", 2)
    status, (chain, _, loss) = bench("--autodiff")
    assert status == 0
    assert chain["added_us"] == (chain["grad_ms"] - chain["by_hand_ms"]) * 1e3 / 6
    assert loss["ratio"] == loss["grad_ms"] / loss["by_hand_ms"]
    spoil(monkeypatch, "qr_pullback", lambda last: last.zero_())
    assert bench("--autodiff")[0] == 1


def test_a_report_prints_as_markdown(small, bench, tmp_path, capsys):
    bench("--ops", "qr")
    capsys.readouterr()
    assert main(["bench", "--markdown", str(tmp_path / "report.json")]) == 0
    caption, table, _ = capsys.readouterr().out.split("\n\n")
    header, _, first, _ = (line.strip("| ").split(" | ") for line in table.splitlines())
    assert caption.startswith("host, through torch (python 3.")
    assert dict(zip(header, first, strict=True))["problem"] == "3x6x4 float32"
    assert "torch ms" not in header


def test_a_report_is_plotted(small, bench, tmp_path):
    pytest.importorskip("matplotlib")
    bench()
    main(["bench", "--plot", str(tmp_path / "report.json"), str(tmp_path / "plot.svg")])
    words = set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {"host", "diffqr, through torch", "geqrf", *map(str, SMALL)} <= words


def test_without_a_gpu_the_benchmark_says_so(monkeypatch):
    monkeypatch.setattr(_devices, "usable", lambda kind, gpu: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        main(["bench", "--values"])


def test_without_a_gpu_the_benchmark_takes_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(_devices, "usable", lambda kind, gpu: False)
    monkeypatch.setattr(_cpu, "installed", lambda gpu: [_cpu.Framework(gpu=False)])
    monkeypatch.setattr(_cpu, "_WORKLOADS", {(40, 5, 3): 2})
    assert main(["bench", "--json", str(tmp_path / "cpu.json")]) == 0
    rows = json.loads((tmp_path / "cpu.json").read_text())["rows"]
    assert [row["op"] for row in rows] == ["qr", "pullback"] * 2 + ["qr"] * 2
    assert all(0 < row["error_eps"] < 16 and row["diffqr_numpy_ms"] > 0 for row in rows)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [_devices.TorchDevice, _devices.CupyDevice])
def test_the_benchmark_runs_on_the_gpu(kind, bench):
    if not usable(kind, gpu=True):
        pytest.skip(f"{kind.name} has no GPU")
    status, rows = bench("--framework", kind.name, "--rows", "7")
    assert (status, len(rows)) == (0, 3)
    device = kind()
    assert device.peak_bytes(lambda: device.random((512, 256), "complex64")) == 2**20


def test_structured_checks_and_times_the_product_on_each_framework(device, bench, monkeypatch):
    monkeypatch.setattr(_structured, "SIZE", 8)
    status, rows = bench("--structured")
    assert status == 0
    assert [row["framework"] for row in rows] == ["torch", "jax"]
    assert all(row["ratio"] == row["product_ms"] / row["copy_ms"] for row in rows)
    monkeypatch.setattr(diffqr.Diagonal, "H", diffqr.Diagonal.T)
    assert bench("--structured")[0] == 1
