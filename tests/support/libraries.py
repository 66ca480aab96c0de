"""The array libraries under test, behind one small interface whose data are NumPy arrays."""

import contextlib
import functools

import numpy as np
import pytest

import diffqr
from diffqr import core

TORCH = ("torch", "torch-cuda")
JAX = ("jax", "jax-cuda")
AUTODIFF = TORCH + JAX
EAGER = ("numpy", "strict", "cupy", *TORCH)  # JAX compiles each new shape, which is slow
ON_GPU = {"torch": "torch-cuda", "cupy": "cupy", "jax": "jax-cuda"}
# For XLA on a CPU, where optimising the machine code takes far longer than running it. Eager calls
# and jax.jit follow `Jax.compiling` instead.
UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}


class Library:
    on_gpu = False
    route = "portable"
    uses_core = False

    def context(self):
        return contextlib.nullcontext()

    def asarray(self, a):
        return self.xp.asarray(np.array(a))

    def to_numpy(self, x):
        return np.from_dlpack(x)

    def astype(self, x, name):
        return self.xp.astype(x, getattr(self.xp, name))

    def dtype_name(self, x):
        return str(x.dtype).rpartition(".")[2]

    def call(self, function, *arrays, **options):
        """Call `function` on this library's copies of `arrays`, and bring the results back."""
        inputs = [None if a is None else self.asarray(a) for a in arrays]
        results = function(*inputs, **options)
        for x, a in zip(inputs, arrays, strict=True):
            if a is not None:
                np.testing.assert_array_equal(self.to_numpy(x), a, "an input was changed")
        for y in as_tuple(results):
            assert type(y) is type(inputs[0]) or (self.xp is np and isinstance(y, np.generic))
            assert y.device == inputs[0].device
        if isinstance(results, tuple):
            return tuple(self.to_numpy(y) for y in results)
        return self.to_numpy(results)

    def qr_gradient(self, a, cotangents, **options):
        """The gradient of a loss, given ``cotangents(*outputs)`` in torch's convention."""
        outputs, pullback = self.qr_vjp(self.asarray(a), **options)
        bars = as_tuple(cotangents(*map(self.to_numpy, outputs)))
        bars = [None if bar is None else self.asarray(np.asarray(bar, a.dtype)) for bar in bars]
        return self.to_numpy(pullback(bars))

    def qr_vjp(self, x, *, mode="reduced", positive=False, rtol=None):
        q, r = diffqr.qr(x, mode="reduced" if mode == "r" else mode, positive=positive)
        if mode == "r":
            return (r,), lambda bars: diffqr.qr_pullback(q, r, None, *bars, rtol=rtol)
        return (q, r), lambda bars: diffqr.qr_pullback(q, r, *bars, rtol=rtol)

    @contextlib.contextmanager
    def expect_runs(self, count):
        """The block runs `count` of the core's plans, or some for None; portably it runs none."""
        before = core.run_count()
        yield
        runs = core.run_count() - before
        if self.uses_core:
            assert runs > 0 if count is None else runs == count, f"{runs} plans ran"
        elif self.route == "portable":
            assert runs == 0, f"{runs} plans ran"

    def jit(self, f):
        return f

    def forward(self, f):
        """The derivative of a real function of one real number, by forward mode."""
        return lambda s: diffqr.jvp(f, (s,), (self.asarray(1.0),))[1]

    def reverse(self, f):
        return diffqr.grad(f)


class Numpy(Library):
    xp = np

    def to_numpy(self, x):
        return x

    def astype(self, x, name):
        return x.astype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


class Strict(Library):
    def __init__(self):
        self.xp = pytest.importorskip("array_api_strict")


class Cupy(Numpy):
    on_gpu = True

    def __init__(self):
        self.xp = pytest.importorskip("cupy", exc_type=ImportError)
        if not self.xp.cuda.is_available():
            pytest.skip("CuPy finds no CUDA device")

    def to_numpy(self, x):
        return x.get()


class Torch(Library):
    device = "cpu"

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if self.on_gpu and not self.torch.cuda.is_available():
            pytest.skip("torch finds no CUDA device")
        self.xp = pytest.importorskip("array_api_compat.torch")

    def asarray(self, a):
        return self.torch.from_numpy(np.array(a)).to(self.device)

    def to_numpy(self, x):
        return x.numpy(force=True)

    def qr_vjp(self, x, **options):
        outputs = as_tuple(diffqr.qr(x.requires_grad_(), **options))

        def pullback(bars):
            pairs = [(y, bar) for y, bar in zip(outputs, bars, strict=True) if bar is not None]
            return self.torch.autograd.grad([y for y, _ in pairs], x, [bar for _, bar in pairs])[0]

        return outputs, pullback

    def forward(self, f):
        return lambda s: self.torch.func.jvp(f, (s,), (self.torch.ones_like(s),))[1]

    def reverse(self, f):
        return self.torch.func.grad(f)


class TorchCuda(Torch):
    device = "cuda"
    on_gpu = True


class Jax(Library):
    platform = "cpu"
    holds_unoptimised = False

    def __init__(self):
        self.jax = pytest.importorskip("jax")
        self.xp = self.jax.numpy
        try:
            self.device = self.jax.devices(self.platform)[0]
        except RuntimeError:
            pytest.skip(f"JAX finds no {self.platform} device")

    @contextlib.contextmanager
    def context(self):
        with self.jax.enable_x64(True), self.jax.default_device(self.device):
            yield

    @contextlib.contextmanager
    def compiling(self, *, optimised):
        if optimised and self.holds_unoptimised:  # the setting is no part of JAX's keys
            self.jax.clear_caches()
        self.holds_unoptimised = not optimised
        self.jax.config.update("jax_disable_most_optimizations", not optimised)
        yield
        self.jax.config.update("jax_disable_most_optimizations", False)

    def asarray(self, a):
        return self.jax.device_put(np.array(a), self.device)

    def to_numpy(self, x):
        return np.asarray(x)

    def qr_vjp(self, x, **options):
        outputs, pullback = self.jax.vjp(lambda x: as_tuple(diffqr.qr(x, **options)), x)

        def conjugated(bars):
            pairs = zip(outputs, bars, strict=True)
            bars = [np.zeros(y.shape, y.dtype) if bar is None else bar for y, bar in pairs]
            return np.conj(pullback(tuple(self.asarray(np.conj(bar)) for bar in bars))[0])

        return outputs, conjugated

    def jit(self, f):
        return self.jax.jit(f, compiler_options=None if self.on_gpu else UNOPTIMISED)

    def forward(self, f):
        return lambda s: self.jax.jvp(f, (s,), (self.xp.ones_like(s),))[1]

    def reverse(self, f):
        return self.jax.grad(f)


class JaxCuda(Jax):
    platform = "cuda"
    on_gpu = True


LIBRARIES = {
    "numpy": Numpy,
    "strict": Strict,
    "torch": Torch,
    "jax": Jax,
    "torch-cuda": TorchCuda,
    "cupy": Cupy,
    "jax-cuda": JaxCuda,
}


@functools.cache
def load(name):
    """The library of that name; skips the test if this machine lacks it."""
    return LIBRARIES[name]()


def side_stream(name):
    """A context in which that library's work on a GPU does not wait for the default stream."""
    if name == "torch":
        cuda = load(ON_GPU[name]).torch.cuda
        return cuda.stream(cuda.Stream())
    if name == "cupy":
        return load(name).xp.cuda.Stream(non_blocking=True)
    return contextlib.nullcontext()


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)
