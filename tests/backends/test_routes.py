"""Choosing the route, doing without the core, and what importing costs."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import diffqr
from diffqr import core
from diffqr.backends import _prepare, current_route
from diffqr.core.runtime._calls import forget_calls
from tests.support.processes import run_python
from tests.support.references import assert_close, gaussian, lapack_qr


def test_import_loads_no_framework_and_writes_no_file(tmp_path):
    script = """
import sys, diffqr
print(sorted({"torch", "jax", "cupy", "cuda", "scipy"} & set(sys.modules)))
diffqr.qr([[1.0]])
print(sorted({"torch", "jax", "cupy", "cuda"} & set(sys.modules)))
"""
    assert run_python(script, DIFFQR_CACHE_DIR=str(tmp_path / "cache")).split() == ["[]", "[]"]
    assert not any(tmp_path.iterdir())


def test_the_first_torch_call_may_be_a_compiled_one():
    pytest.importorskip("torch")
    script = """
import torch, diffqr
x = torch.tensor([[3.0], [4.0]], requires_grad=True)
f = torch.compile(lambda x: diffqr.qr(x).R.square().sum(), fullgraph=True, backend="aot_eager")
f(x).backward()
torch.testing.assert_close(x.grad, 2 * x)
"""
    run_python(script)


def test_a_block_entered_before_jax_is_imported_still_keys_jit():
    pytest.importorskip("jax")
    script = """
import diffqr
with diffqr.use_core("never"):
    import jax
    traces = []
    f = jax.jit(lambda x: (traces.append(1), diffqr.qr(x))[1])
    x = jax.numpy.eye(2)
    f(x), f(x)
before = len(traces)
f(x)
print(len(traces) - before)
"""
    assert run_python(script, JAX_PLATFORMS="cpu").split() == ["1"]


def test_the_environment_sets_the_default_route():
    script = """
try:
    import diffqr
    print(diffqr.backends.current_route())
except ValueError as error:
    print(error)
"""
    assert run_python(script, DIFFQR_CORE="never") == "never\n"
    assert "DIFFQR_CORE must be 'auto', 'always' or" in run_python(script, DIFFQR_CORE="yes")


def test_blocks_nest_unwind_and_belong_to_their_thread():
    default = current_route()
    with diffqr.use_core("always"):
        with pytest.raises(KeyError), diffqr.use_core("never"):
            assert current_route() == "never"
            raise KeyError
        assert current_route() == "always"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(current_route).result() == default
    assert current_route() == default


def test_an_unknown_route_is_refused():
    with pytest.raises(ValueError, match="use_core: when must be 'auto', 'always' or 'never'"):
        diffqr.use_core(True)


@pytest.mark.routes("core")
def test_auto_takes_the_core_for_a_small_matrix(lib):
    with diffqr.use_core("auto"), lib.expect_runs(1):
        lib.call(diffqr.qr, gaussian((3, 2)))


@pytest.mark.libraries("strict")
def test_always_raises_for_a_library_without_an_adapter(lib):
    with diffqr.use_core("always"), pytest.raises(RuntimeError, match=r"qr: .*array_api_strict"):
        diffqr.qr(lib.asarray(np.eye(2)))


@pytest.fixture
def broken_core(monkeypatch):
    def get_target(platform, index=0):
        raise core.CoreUnavailable("NVRTC is missing. Install diffqr[cuda13].")

    monkeypatch.setattr(core, "get_target", get_target)
    monkeypatch.setattr(_prepare, "_warned", threading.Lock())
    monkeypatch.setattr(_prepare, "_unavailable", set())
    forget_calls()
    yield
    forget_calls()


@pytest.mark.usefixtures("broken_core")
@pytest.mark.libraries("numpy", "torch", "jax", "torch-cuda", "cupy", "jax-cuda")
@pytest.mark.routes("portable")
def test_without_the_core_cuda_arrays_get_one_warning_and_the_portable_route(lib):
    a = gaussian((7, 3, 2))  # a shape for which JAX has no program yet
    with diffqr.use_core("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(lib.call(diffqr.qr, a, mode="r"), lapack_qr(a, "r")[0])
        assert_close(lib.qr_gradient(a, lambda q, r: (None, 2 * r)), 2 * a)
    messages = [str(w.message) for w in caught if "diffqr" in str(w.message)]
    assert len(messages) == (1 if lib.on_gpu else 0)
    assert all("NVRTC is missing. Install" in message for message in messages)
    with diffqr.use_core("always"), pytest.raises(RuntimeError, match="NVRTC is missing"):
        lib.call(diffqr.qr, a)


@pytest.mark.usefixtures("broken_core")
def test_the_warning_comes_once_for_all_ops_and_devices():
    with pytest.warns(RuntimeWarning, match="portable route: NVRTC is missing") as caught:
        for op in diffqr.ops.OPS.values():
            assert _prepare.choose_target(op, "float32", (), (), ("cuda", 0), "auto") is None
            assert _prepare.choose_target(op, "float32", (), (), ("cuda", 1), "auto") is None
    assert len(caught) == 1


@pytest.mark.libraries("jax")
@pytest.mark.routes("core")
def test_a_handler_newer_than_jaxlib_is_never_registered(lib, monkeypatch):
    from diffqr.backends.jax._ffi import register_handler

    monkeypatch.setattr(core, "ffi_version", lambda: (99, 0))
    with pytest.raises(core.CoreUnavailable, match="Upgrade JAX"):
        register_handler.__wrapped__("cpu")


@pytest.mark.usefixtures("broken_core")
def test_show_config_names_the_backends_and_what_is_missing(capsys):
    diffqr.show_config()
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert {"torch", "jax", "cupy", "route", "cache"} <= set(rows)
    assert rows["numpy"] == f"{np.__version__}, on cpu"
    assert rows["core"] == "unavailable: NVRTC is missing. Install diffqr[cuda13]."
