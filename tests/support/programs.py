"""Random short programs full of views, aliases and writes, as source that any library can run."""

import copy
import random
import warnings

import numpy as np

import diffqr

# Every program starts so. `x` and `a` are differentiated; `fixed` is an argument that is not.
_OPENING = """
w, i, m = plain([0.5, -1.0, 2.0]), plain([2, 0, 1]), plain([True, False, True])
k = xp.asarray(0)
v0, v1, v2, v3, v4 = x, a, fixed, xp.zeros((3, 3), dtype=x.dtype), xp.zeros((), dtype=x.dtype)
"""
_START = 5

# In these, p and q are variables, s and t are random indices, and `wave` is a bounded function.
_NEW = """
{p}
{p}[{s}]
{p}[{s}, ...]
{p}[{s}, {t}]
{p}[..., {s}]
{p}[None, ...]
{p}[k::2, ...]
{p}[i]
{p}[i, i]
{p}[m]
{p}[..., i]
{p}.T
{p}.mT
{p}.real
{p}.conj()
{p}.copy()
{p}.ravel()
{p}.flatten()
{p}.swapaxes(0, -1)
{p}.diagonal()
{p}.squeeze()
{p}.reshape(-1)
copy.deepcopy({p})
xp.real({p})
xp.imag({p})
xp.reshape({p}, (-1,))
xp.reshape({p}, (3, -1))
xp.reshape({p}, (-1,), copy=True)
xp.flip({p})
xp.moveaxis({p}, 0, -1)
xp.expand_dims({p}, axis=0)
xp.broadcast_to({p}, (3, 3))
xp.broadcast_arrays({p}, {q})[0]
xp.unstack({p})[-1]
xp.asarray({p})
xp.asarray({p}, copy=True)
xp.asarray([{p}, {q}])
xp.astype({p}, x.dtype, copy=False)
xp.ravel({p})
xp.transpose({p})
xp.atleast_2d({p})
xp.array_split({p}, 2)[0]
xp.rot90({p})
xp.take({p}, i, axis=0)
xp.zeros_like({p})
xp.full_like({p}, xp.sum({q}))
xp.stack([{p}, {q}])
xp.sum({p})
xp.sum({p}, axis=0)
wave({p})
xp.where(m, {p}, {q})
{p} * wave({q})
{p} + {q}
{p} * 0.5
-{p}
{p} * w
{p} @ w
{p} * xp.asarray(w)
{p} * xp.flip(w)
""".strip().splitlines()

_WRITES = """
{p} += {q}
{p} *= 0.5
{p} *= wave({q})
{p} -= w
{p} += xp.sum(wave({q}))
{p}[...] = {q}
{p}[{s}, ...] = {q}
{p}[{s}, ...] = 0.25
{p}[{s}, ...] = {q}[{t}, ...]
{p}[{s}, ...] += {q}[{t}, ...]
{p}[{s}, {t}] = xp.sum(wave({q}))
{p}[..., {s}] *= wave({q})
{p}[k, ...] = {q}
{p}[i] = {q}
{p}[i, i] = {q}
{p}[..., i] += {q}
{p}[m] = xp.sum(wave({q}))
{p}.fill(0.75)
for row in {p}: row *= wave(xp.sum({q}))
w[:] = plain([{n} / 4, 1.5, -0.5])
w *= -0.5
i[...] = plain({indices})
m[...] = ~m
k += 1 - 2 * int(k)
""".strip().splitlines()

_INDICES = ("0", "1", "-1", ":", "1:", ":-1", "::-1", "::2")


def _run(code, library, x, a, fixed):
    """The program's namespace and its variables at the end."""
    xp = diffqr.array_namespace(x)
    scope = {"xp": xp, "x": x, "a": a, "fixed": fixed, "copy": copy, "plain": library.asarray}
    scope["wave"] = lambda y: (y + 0.5) / (1 + abs(y) ** 2)
    exec(code, scope)
    return xp, [y for name, y in scope.items() if name[0] == "v"]


def function_of(source, library):
    """The function ``(x, a, fixed)`` that gives a real loss of all variables at the end."""
    code = compile(source, "<program>", "exec")

    def f(x, a, fixed):
        xp, variables = _run(code, library, x, a, fixed)
        total = xp.asarray(0.0)
        for j, y in enumerate(variables):
            y = xp.astype(xp.asarray(y), xp.complex128)
            weights = np.cos(j + np.arange(y.size)).reshape(y.shape) * (1 + 0.5j)
            total = total + xp.sum(xp.sin(xp.real(y * library.asarray(weights))))
        return total

    return f


def generate(seed, library, arguments, *, length=12, repeats=True):
    """A program that `library` can run on ``arguments()``. With `repeats`, indices may repeat."""
    rng, source, count = random.Random(seed), _OPENING, _START
    for _ in range(length):
        writes = rng.random() < 0.5
        for _ in range(20):
            p, q = (f"v{max(rng.randrange(count), rng.randrange(count))}" for _ in range(2))
            indices = rng.choices(range(3), k=3) if repeats else rng.sample(range(3), 3)
            s, t = rng.choices(_INDICES, k=2)
            line = rng.choice(_WRITES if writes else _NEW)
            line = line.format(p=p, q=q, s=s, t=t, n=rng.randrange(8), indices=indices)
            line = f"{line}\n" if writes else f"v{count} = {line}\n"
            if _runs(source + line, library, arguments):
                source, count = source + line, count + (not writes)
                break
    return source


def _runs(source, library, arguments):
    try:
        with warnings.catch_warnings(action="error"):
            _run(source, library, *arguments())
    except (AttributeError, IndexError, TypeError, ValueError, Warning):
        return False
    return True
