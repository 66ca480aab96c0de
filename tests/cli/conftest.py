import time

import pytest

from diffqr.cli._frameworks import Torch
from diffqr.cli.bench import _command
from diffqr.cli.bench._devices import TorchDevice

torch = pytest.importorskip("torch")


class HostDevice(TorchDevice):
    """The CPU in the GPU's place, with the portable route in the core's."""

    route = "never"
    gemm_size = 16
    bare_setup = "import numpy; x = numpy.ones(shape, 'float32'); wait = lambda: None"
    card = "host"
    l2_bytes = 256

    def __init__(self):
        Torch.__init__(self, gpu=False)
        self.rng = torch.Generator()

    def elapsed_ms(self, work):
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e3

    def capture(self, work):
        return work

    def peak_bytes(self, work):
        results = work()
        return sum(x.nbytes for x in (results if isinstance(results, tuple) else [results]))


@pytest.fixture(autouse=True)
def one_measurement(monkeypatch):
    monkeypatch.setattr("diffqr.cli._frameworks._BUDGET_SECONDS", 0)


@pytest.fixture(autouse=True)
def restore_jax_precision():
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def device(monkeypatch):
    """A `HostDevice`, which the benchmark takes for the GPU."""
    host = HostDevice()
    monkeypatch.setattr(_command, "open_device", lambda name: host)
    monkeypatch.setattr(_command, "has_gpu", lambda: True)
    return host
