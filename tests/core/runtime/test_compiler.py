"""NVRTC and the disk cache. None of this needs a GPU."""

import errno
import itertools
import os
import stat
import tempfile
from types import SimpleNamespace

import pytest

from diffqr import core, ops
from diffqr.core.runtime import _compiler, _nvrtc
from diffqr.core.runtime._cache import cached
from diffqr.core.runtime._compiler import compile_kernel
from diffqr.core.runtime._kernel import Kernel
from tests.support.compile_all import one_of_each_kind
from tests.support.devices import DEVICES
from tests.support.emulator import HOPPER, Emulator
from tests.support.machines import DTYPES, every_kernel
from tests.support.processes import run_python

IN_EVERY_DTYPE = "T4", "H100"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFQR_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


# A sample of what `python -m tests.support.compile_all` checks.
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(IN_EVERY_DTYPE, DTYPES),
        *zip(["RTX5090", "A100", "B200", "RTX3060"], DTYPES, strict=True),
    ],
)
def test_every_kernel_compiles(name, dtype, monkeypatch):
    """To machine code. For speed, each header is read once, and the optimiser does little."""
    pytest.importorskip("cuda.pathfinder")
    if _nvrtc.version() >= (12, 9):
        quick = b"--Ofast-compile=max", b"--minimal"
        monkeypatch.setattr(_compiler, "_OPTIONS", _compiler._OPTIONS + quick)
    device = DEVICES[name]
    kernels = set(one_of_each_kind(device.limits, dtype))
    for other in DTYPES[: DTYPES.index(dtype)] if name in IN_EVERY_DTYPE else ():
        kernels -= set(one_of_each_kind(device.limits, other))  # some serve several dtypes
    for header, (*group,) in itertools.groupby(sorted(kernels), lambda kernel: kernel.header):
        parts = [kernel.source.partition("\n") for kernel in group]
        bodies = [f"namespace of_{i} {{\n{part[2]}}}" for i, part in enumerate(parts)]
        joined = SimpleNamespace(name=header, source="\n".join([parts[0][0], *bodies]))
        image = _compiler.compile_afresh(joined, _compiler.architecture(*device.capability))
        assert image.startswith(b"\x7fELF")
        assert all(kernel.symbol.encode() in image for kernel in group)


def test_a_kernel_is_compiled_once_for_each_architecture():
    pytest.importorskip("cuda.pathfinder")
    kernel = next(k for k in every_kernel(HOPPER, "float32") if "Copy" in k.name)
    before = core.compile_count()
    first, again, other = (compile_kernel(kernel, a) for a in ("sm_90a", "sm_90a", "sm_80"))
    assert first == again != other
    assert core.compile_count() - before == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    cached("key", lambda: b"first")
    assert cached("key", lambda: b"second") == b"first"
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("key", lambda: b"second") == b"second"
    assert cached("key", lambda: b"third") == b"second"
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("a file, where the folder should be")
    assert cached("key", lambda: b"made") == b"made"


def test_a_full_disk_costs_only_time_and_leaves_no_entry(cache):
    script = """
import resource
from diffqr.core.runtime._cache import cached
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(len(cached("key", lambda: bytes(1000))))
"""
    assert run_python(script) == "1000\n"
    assert not any(cache.iterdir())


def test_a_read_only_cache_is_still_read(cache, monkeypatch):
    def refuse(**options):  # root would not be stopped by the folder's mode
        raise OSError(errno.EROFS, "read-only file system")

    cached("old", lambda: b"stored")
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    assert [cached(key, lambda: b"made") for key in ("old", "new")] == [b"stored", b"made"]


def test_an_entry_that_another_user_could_have_written_is_not_used(cache, monkeypatch):
    cached("key", lambda: b"first")
    (entry,) = cache.iterdir()
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    entry.chmod(0o666)
    assert cached("key", lambda: b"second") == b"second"
    if os.geteuid() == 0:
        os.chown(entry, 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert cached("key", lambda: b"third") == b"third"


@pytest.mark.parametrize(("module", "changed"), [(_compiler, "source_digest"), (_nvrtc, "version")])
def test_an_entry_of_other_sources_or_another_compiler_is_stale(monkeypatch, module, changed):
    pytest.importorskip("cuda.pathfinder")
    kernel = next(k for k in every_kernel(HOPPER, "float32") if "Copy" in k.name)
    compile_kernel(kernel, "sm_90a")
    before = core.compile_count()
    monkeypatch.setattr(module, changed, lambda *header: "other")
    compile_kernel(kernel, "sm_90a")
    assert core.compile_count() == before + 1


def test_precompile_builds_each_kernel_and_reports_progress():
    built, reports = [], []
    target = Emulator()
    target.build = built.append
    count = core.precompile(
        target, ops.all_recipes("cuda"), ["float64"], lambda *report: reports.append(report)
    )
    assert sorted(built) == every_kernel(HOPPER, "float64")
    assert reports[-1] == (count, count) == (len(built), len(reports))


@pytest.mark.parametrize(
    ("device", "arch"), [((8, 6), "sm_86"), ((9, 0), "sm_90a"), ((10, 3), "sm_100")]
)
def test_a_device_gets_the_newest_code_that_it_runs(monkeypatch, device, arch):
    known = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 1)]
    monkeypatch.setattr(_nvrtc, "capabilities", lambda: known)
    assert _compiler.architecture(*device) == arch


def test_a_kernel_that_does_not_compile_is_reported_with_the_log_and_not_kept(cache):
    pytest.importorskip("cuda.pathfinder")
    with pytest.raises(core.CoreUnavailable, match=r"Probe \(.*wrong number of threads") as caught:
        compile_kernel(Kernel("common/probe.cuh", "Probe", 64), "sm_80")
    assert "\n" not in str(caught.value) and "static_assert(" in caught.value.__notes__[0]
    assert not cache.exists()


def test_nvrtc_compiles_when_other_code_has_loaded_it_first():
    pytest.importorskip("cuda.pathfinder")
    script = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
from diffqr.core.runtime._compiler import Kernel, compile_afresh
print(compile_afresh(Kernel("common/probe.cuh", "Probe", 32), "sm_80")[1:4].decode())
"""
    assert run_python(script, _nvrtc.nvidia_library("nvrtc")) == "ELF\n"
