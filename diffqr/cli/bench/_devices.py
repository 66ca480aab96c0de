"""The GPU as the benchmark sees it, through torch or CuPy: random data, events, graphs, memory."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from diffqr.cli._frameworks import Cupy, Framework, Torch, usable

Work = Callable[[], Any]


class Device(Framework, abc.ABC):
    """The framework that runs diffqr, with the clocks of its GPU."""

    route = "always"
    """For `diffqr.use_core`: a core that cannot load is an error, never a slow result."""
    gemm_size = 4096
    """A square product of this size runs at the GPU's full rate."""
    bare_setup: str
    """Statements that define an array `x` of shape `shape`, and `wait`, without using diffqr."""
    card: str
    l2_bytes: int

    @abc.abstractmethod
    def random(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Gaussian entries, drawn on the device."""

    @abc.abstractmethod
    def elapsed_ms(self, work: Work) -> float:
        """The time between events queued before and after `work`."""

    @abc.abstractmethod
    def capture(self, work: Work) -> Work:
        """A function that replays `work` as a graph. It keeps alive what `work` returned."""

    @abc.abstractmethod
    def peak_bytes(self, work: Work) -> int:
        """The most memory that `work` holds at once, its results included."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Restart the random numbers, and return unused memory to the driver."""


class TorchDevice(Torch, Device):
    bare_setup = (
        "import torch; x = torch.randn(shape, device='cuda'); wait = torch.cuda.synchronize"
    )

    def __init__(self) -> None:
        super().__init__(gpu=True)
        properties = self.xp.cuda.get_device_properties(0)
        self.card, self.l2_bytes = properties.name, properties.L2_cache_size
        self._capture_stream = self.xp.cuda.Stream()
        self.rng = self.xp.Generator(self.place)

    def random(self, shape: tuple[int, ...], dtype: str) -> Any:
        kind = getattr(self.xp, dtype)
        return self.xp.randn(shape, dtype=kind, device=self.place, generator=self.rng)

    def elapsed_ms(self, work: Work) -> float:
        start, end = (self.xp.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def capture(self, work: Work) -> Work:
        graph = self.xp.cuda.CUDAGraph()
        self.wait()
        # Unlike torch.cuda.graph, this restores the current stream when a capture fails.
        with self.xp.cuda.stream(self._capture_stream):
            graph.capture_begin()
            try:
                results = work()
            finally:
                graph.capture_end()
        return lambda: (graph.replay(), results)

    def peak_bytes(self, work: Work) -> int:
        # The requested sizes, because the allocator rounds its blocks up.
        cuda = self.xp.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return cuda.memory_stats()["requested_bytes.all.peak"] - before

    def reset(self) -> None:
        self.rng.manual_seed(0)
        self.xp.cuda.empty_cache()


class CupyDevice(Cupy, Device):
    bare_setup = (
        "import cupy; x = cupy.random.standard_normal(shape, dtype='float32'); "
        "wait = cupy.cuda.runtime.deviceSynchronize"
    )

    def __init__(self) -> None:
        super().__init__(gpu=True)
        properties = self.xp.cuda.runtime.getDeviceProperties(0)
        self.card, self.l2_bytes = properties["name"].decode(), properties["l2CacheSize"]
        self._capture_stream = self.xp.cuda.Stream(non_blocking=True)
        self.rng = self.xp.random.RandomState()

    def random(self, shape: tuple[int, ...], dtype: str) -> Any:
        real = np.finfo(dtype).dtype
        parts = np.dtype(dtype).itemsize // real.itemsize
        return self.rng.standard_normal((*shape[:-1], shape[-1] * parts), dtype=real).view(dtype)

    def elapsed_ms(self, work: Work) -> float:
        start, end = self.xp.cuda.Event(), self.xp.cuda.Event()
        start.record()
        work()
        end.record()
        end.synchronize()
        return self.xp.cuda.get_elapsed_time(start, end)

    def capture(self, work: Work) -> Work:
        # The graph has a pool of its own, so that nothing else is given its workspace.
        pool = self.xp.cuda.MemoryPool()
        self.wait()
        with self._capture_stream as stream, self.xp.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                results = work()
            finally:
                graph = stream.end_capture()
        return lambda: (graph.launch(), results, pool)

    def peak_bytes(self, work: Work) -> int:
        pool = self.xp.cuda.MemoryPool()
        with self.xp.cuda.using_allocator(pool.malloc):
            work()
        self.wait()
        return pool.total_bytes()

    def reset(self) -> None:
        self.rng.seed(0)
        self.xp.get_default_memory_pool().free_all_blocks()


def has_gpu() -> bool:
    """Whether the benchmark can reach a GPU."""
    return any(usable(kind, gpu=True) for kind in (TorchDevice, CupyDevice))


def open_device(name: str | None) -> Device:
    """The first GPU through the named framework, or else through the first that can reach it."""
    kinds = [kind for kind in (TorchDevice, CupyDevice) if name in (None, kind.name)]
    for kind in kinds:
        if usable(kind, gpu=True):
            return kind()
    names = " or ".join(kind.name for kind in kinds)
    raise SystemExit(
        f"bench: needs an NVIDIA GPU and a CUDA build of {names}, and found none. "
        "`python -m diffqr` shows what is installed; `python -m diffqr bench --cpu` needs no GPU."
    )
