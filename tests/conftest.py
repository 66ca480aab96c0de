"""The fixtures that run one test body on every library, device and route."""

import contextlib
import os
from importlib import metadata
from pathlib import Path

import pytest

import diffqr
from tests.support.collector import start_afresh
from tests.support.entries import FAMILIES
from tests.support.libraries import LIBRARIES, load

# For the workers, which have a core each: idle BLAS threads spin, and make small calls wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
# Several workers, and three frameworks in each, share one GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# JAX would copy pytest's deep stack into each operation that it lowers.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Tuning each small product would be most of the time that JAX spends compiling for it.
XLA_FLAGS = "--xla_gpu_autotune_level=0"
XLA_FLAGS += " --xla_cpu_parallel_codegen_split_count=1"  # the other cores are busy
# Its older emitters for the CPU take half the time. Later releases refuse the flag.
if any(found.version.startswith("0.10.") for found in metadata.distributions(name="jaxlib")):
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)  # `XLA_FLAGS= make test` compiles as users do

WHEN = {"portable": "never", "core": "always", "auto": "auto"}
# These folders have no hard matrices, which would need to meet fused multiply-adds.
WELL_CONDITIONED = "autodiff", "contract", "docs", "ops"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "libraries(*names): the values of the lib fixture")
    config.addinivalue_line("markers", "routes(*names): 'portable', 'core' or 'auto', for lib")
    config.addinivalue_line("markers", "costly: on a GPU, the lib fixture takes the core alone")
    config.addinivalue_line("markers", "engines(*names): where a test of sharding runs")
    for family in FAMILIES:
        config.addinivalue_line("markers", f"{family}: tests the functions of that family")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test in a folder or a module that is named for a family has that family's marker."""
    tests = Path(__file__).parent
    for item in items:
        if item.path.is_relative_to(tests):
            names = item.path.relative_to(tests).with_suffix("").parts
            for family in {name.removeprefix("test_") for name in names} & set(FAMILIES):
                item.add_marker(family)


def pytest_runtest_setup():
    start_afresh()


def pytest_generate_tests(metafunc):
    given = [marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")]
    if "lib" not in metafunc.fixturenames or any("lib" in n for n in given if type(n) is tuple):
        return

    def marked(name, default):
        marker = metafunc.definition.get_closest_marker(name)
        return default if marker is None else marker.args

    costly = metafunc.definition.get_closest_marker("costly") is not None
    cases = [
        pytest.param(
            (name, route),
            id=f"{name}-{route}",
            marks=[pytest.mark.gpu] if LIBRARIES[name].on_gpu else [],
        )
        for name in marked("libraries", LIBRARIES)
        for route in marked("routes", ("portable", "core"))
        if (name, route) != ("strict", "core")  # the core has no adapter for it
        and not (costly and route == "portable" and LIBRARIES[name].on_gpu)
    ]
    metafunc.parametrize("lib", cases, indirect=True)


@pytest.fixture
def lib(request):
    """A library on one device, with the route set.

    On the CPU, "core" is the emulator of the CUDA kernels, and "auto" takes the CPU's own.
    """
    name, route = request.param
    library = load(name)
    if route == "core" and not library.on_gpu:
        from tests.support.emulator import install

        install()
    library.route, library.uses_core = route, route == "core"
    compiler = contextlib.nullcontext()
    if name == "jax":
        compiler = library.compiling(optimised=request.path.parent.name not in WELL_CONDITIONED)
    with library.context(), compiler, diffqr.use_core(WHEN[route]):
        yield library
