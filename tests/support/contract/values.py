"""The right values, from arrays as users really hold them."""

import itertools
import warnings

import numpy as np

from diffqr import Adjoint, Diagonal, Transpose, Triangular
from tests.support.contract.problems import (
    BATCH,
    answers,
    answers_anywhere,
    assert_agree,
    assert_right,
    draw,
    host,
    narrow,
    native,
    on_floats,
    replaced,
)
from tests.support.contract.schedule import EVERY_ROUTE, check, core, on, portable
from tests.support.libraries import EAGER, JAX, TORCH
from tests.support.references import dense_triangle

BATCHES = {"float64": (), "float32": (2, 1), "complex64": (1,), "complex128": BATCH}
HALVES = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def has_partners(entry):
    return len(entry.floating) > 1 and not entry.independent


@check(every=on(*EAGER, routes=EVERY_ROUTE), main=on(*JAX), slow=on("jax", routes=["auto"]))
def check_values(entry, lib):
    """Every route gives the reference's results in each dtype, and leaves its arguments alone."""
    dtypes = list(BATCHES)
    if hasattr(lib, "jax"):  # each costs a compile; the derivatives check a main entry's complex128
        dtypes = ["float32", "complex128"] if entry.label else ["float64", "float32", "complex64"]
    for dtype in dtypes:
        f = entry.bound() if dtype == "float64" else lib.jit(entry.bound())
        arrays, rounds = draw(entry, dtype, BATCHES[dtype]), []
        for _ in range(2):  # a repeated call takes a shorter way
            with lib.expect_runs(entry.runs):
                rounds.append(lib.call(f, *arrays))
        np.testing.assert_equal(*rounds)
        assert_agree(rounds[0], answers(entry, arrays), dtype)
        if entry.verify:
            entry.verify(*rounds[0], **entry.options)


@check(every=on("numpy", routes=EVERY_ROUTE))
def check_results_are_the_callers_own(entry, lib):
    """A result shares no memory with an operand, and has a name if there are several."""
    arrays = draw(entry, "float64")
    for y, a in itertools.product(entry.bound()(*arrays), arrays):
        assert y.flags.writeable and not np.shares_memory(y, a)
    results = (entry.call or entry.function)(*arrays, **entry.options)
    assert not isinstance(results, tuple) or results._fields


@check(main=on("numpy", "cupy", *TORCH) + core(*JAX), slow=portable(*JAX))
def check_half_precision(entry, lib):
    """It is computed in single precision, and rounded back once."""
    for name, eps in HALVES.items():
        xs = on_floats(entry, lambda x, n=name: lib.astype(x, n), native(lib, draw(entry, "f4")))
        rounded = host(lib, on_floats(entry, lambda x: lib.astype(x, "float32"), xs))
        expected = answers_anywhere(entry, lib, rounded)
        for y, right in zip(lib.jit(entry.bound())(*xs), expected, strict=True):
            if right.dtype.kind == "i":
                np.testing.assert_array_equal(lib.to_numpy(y), narrow(right, name), strict=True)
            else:
                assert lib.dtype_name(y) == name
                found = lib.to_numpy(lib.astype(y, "float32"))
                np.testing.assert_allclose(found, right, rtol=eps / 2, atol=1e-5)


@check(main=on(*EAGER), slow=on(*JAX))
def check_integers(entry, lib):
    """Integers and booleans become the library's default float."""
    default, f = lib.to_numpy(lib.xp.ones(1)).dtype, entry.bound()
    whole = on_floats(entry, lambda a: np.round(8 * a).astype("int32"), draw(entry, "float64"))
    assert_agree(lib.call(f, *whole), answers_anywhere(entry, lib, whole), default)
    for change in lambda a: abs(a).astype("uint8"), lambda a: a > 0:  # these may be singular
        arrays = on_floats(entry, change, whole)
        floats = on_floats(entry, lambda a: a.astype(default), arrays)
        for y, right in zip(lib.call(f, *arrays), lib.call(f, *floats), strict=True):
            np.testing.assert_array_equal(y, right, strict=True)


@check(main=on(*EAGER), slow=on(*JAX), needs=has_partners)
def check_mixed_dtypes(entry, lib):
    """Whichever operand differs from the rest, they are promoted."""
    for odd, usual, common in [
        ("float32", "float64", "float64"),
        ("float64", "complex64", "complex128"),
        ("int64", "float64", "float64"),
    ]:
        others = draw(entry, usual)
        for i in entry.floating:
            a = np.round(8 * others[i]).astype(odd) if odd == "int64" else draw(entry, odd)[i]
            arrays = replaced(others, i, a)
            expected = answers_anywhere(entry, lib, arrays)
            assert_agree(lib.call(entry.bound(), *arrays), expected, common, 256)


class Convertible:
    def __init__(self, a):
        self.a = a

    def __array__(self, dtype=None, copy=None):
        return self.a


def misaligned(a, offset=1):
    buffer = bytearray(a.nbytes + offset)
    result = np.frombuffer(buffer, a.dtype, offset=offset).reshape(a.shape)
    result[...] = a
    return result


def record_field(a):
    records = np.zeros(a.shape, [("value", a.dtype), ("tag", "int32")])
    records["value"] = a
    return records["value"]


def matrix(a):
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        return np.matrix(a) if a.ndim == 2 else a


CONVERSIONS = [
    np.ndarray.tolist,
    tuple,
    Convertible,
    lambda a: a.astype(a.dtype.newbyteorder()),
    matrix,
    misaligned,
    record_field,
    lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
]


@check(main=on("numpy", routes=EVERY_ROUTE))
def check_whatever_numpy_reads(entry, lib):
    arrays = draw(entry, "float64", ())
    expected = answers(entry, arrays)
    for convert in CONVERSIONS:
        results = entry.bound()(*(convert(a) if a.ndim else a for a in arrays))
        assert all(type(y) is np.ndarray or isinstance(y, np.generic) for y in results)
        assert_agree(host(lib, results), expected, "float64")


def permuted(lib, a, order):
    stored = lib.asarray(np.ascontiguousarray(a.transpose(order)))
    return lib.xp.permute_dims(stored, tuple(np.argsort(order).tolist()))


def sliced(lib, a):
    part = (slice(1, None, 2),) * a.ndim
    whole = np.full([2 * size + 1 for size in a.shape], -1 if a.dtype.kind == "i" else np.nan)
    whole = whole.astype(a.dtype)
    whole[part] = a
    return lib.asarray(whole)[part]


def lazily_signed(lib, a):
    """With torch's bit for conjugation if `a` is complex, and for negation if it is real."""
    if a.dtype.kind == "f":
        return lib.xp.imag(lib.xp.conj(lib.asarray(-1j * a)))
    return lib.xp.conj(lib.asarray(a.conj())) if a.dtype.kind == "c" else lib.asarray(a)


def off_its_alignment(lib, a):
    if lib.on_gpu and lib.xp.__name__ == "cupy" and a.dtype.kind == "c":  # by half an element
        padded = lib.asarray(np.concatenate([[0], a.view("float64").ravel()]))
        return padded[1:].view(a.dtype).reshape(a.shape)
    if hasattr(lib, "torch") and not lib.on_gpu:
        offset = 8 if a.dtype.kind == "c" else 1
        buffer, dtype = bytearray(bytes(offset) + a.tobytes()), lib.asarray(a).dtype
        return lib.torch.frombuffer(buffer, dtype=dtype, offset=offset).reshape(a.shape)
    return misaligned(a, a.itemsize // 2) if lib.xp is np else lib.asarray(a)


# Each gives an array of the library that equals `a`, and lies otherwise in memory.
VIEWS = [
    lambda lib, a: lib.asarray(a),
    lambda lib, a: permuted(lib, a, np.r_[: a.ndim - 2, a.ndim - 1 : max(a.ndim - 3, -1) : -1]),
    lambda lib, a: permuted(lib, a, np.roll(range(a.ndim), -1)),
    lambda lib, a: lib.xp.flip(lib.asarray(np.flip(a))),
    sliced,
    lazily_signed,
    off_its_alignment,
]


@check(main=on(*EAGER, routes=EVERY_ROUTE))  # JAX has no views
def check_views(entry, lib):
    """Strides and lazy bits change nothing, also right after a call of the same shapes."""
    for dtype in "float64", "complex128":
        arrays = draw(entry, dtype)
        expected = answers(entry, arrays)
        for view in VIEWS:
            results = entry.bound()(*(view(lib, a) for a in arrays))
            assert_agree(host(lib, results), expected, dtype)
        xs = [lib.xp.broadcast_to(lib.asarray(a[:1]), a.shape) for a in arrays]
        assert_right(entry, lib, entry.bound()(*xs), host(lib, xs), dtype)


def can_broadcast(entry):
    return len(entry.sample) > 1 and not entry.independent


@check(every=on("numpy"), main=on("strict", "cupy", *TORCH), slow=on(*JAX), needs=can_broadcast)
def check_broadcasting(entry, lib):
    for name, own in itertools.product(entry.sample, [(), (2, 1)]):
        arrays = draw(entry, "float64", batches={name: own})
        assert_agree(lib.call(entry.bound(), *arrays), answers(entry, arrays), "float64")


def empty_problems(entry, dtype):
    """An empty batch, and then each axis that can be empty."""
    yield draw(entry, dtype, (0,))
    for letters in entry.sizes if entry.empty is None else entry.empty:
        yield draw(entry, dtype, sizes=dict.fromkeys(letters, 0))


@check(
    every=on("numpy", "torch", routes=EVERY_ROUTE),
    main=on("strict", "cupy", "torch-cuda") + core(*JAX),
    slow=portable(*JAX),
)
def check_empty_axes(entry, lib):
    for arrays in empty_problems(entry, "float32"):
        assert_agree(lib.call(lib.jit(entry.bound()), *arrays), answers(entry, arrays), "float32")


@check(every=on(*EAGER, routes=EVERY_ROUTE), slow=on(*JAX), needs=lambda entry: entry.reads)
def check_what_is_not_read(entry, lib):
    """It may hold anything."""
    arrays = draw(entry)
    pairs = zip(entry.sample, arrays, strict=True)
    spoilt = [np.where(is_read(entry, name, a), a, np.nan).astype(a.dtype) for name, a in pairs]
    assert_agree(lib.call(entry.bound(), *spoilt), answers(entry, arrays), "complex128")


def is_read(entry, name, a):
    """The mask of the entries of an operand that the function reads."""
    return entry.reads.get(name, np.asarray)(np.ones(a.shape)) != 0


FLAGS = [
    (lambda x: x, lambda a: a),
    (Transpose, lambda a: a.mT),
    (Adjoint, lambda a: a.conj().mT),
    (lambda x: Adjoint(x).T, np.conj),
]


def structured_forms(lib, a, sides):
    """Each form of structured operand that can be cut from `a`, with its dense matrix."""
    for flag, undo in FLAGS:
        x = flag(lib.asarray(undo(a)))
        yield x, a
        diagonal = Diagonal(lib.asarray(np.linalg.diagonal(undo(a))))
        yield flag(diagonal), np.triu(np.tril(a))
        for upper, unit in sides:
            yield Triangular(x, upper=upper, unit_diagonal=unit), dense_triangle(a, upper, unit)


@check(main=on("numpy") + core(*TORCH) + portable("torch"), slow=core("cupy"))
def check_structured_operands(entry, lib):
    """Each stands for its dense matrix, alone among plain operands and beside its like."""
    arrays = draw(entry, batch=(2,), sizes=dict.fromkeys(entry.sizes, 3))
    xs, forms = native(lib, arrays), {}
    for i, (name, a) in enumerate(zip(entry.sample, arrays, strict=True)):
        sides = list(itertools.product((True, False), repeat=2))
        if name in entry.reads and "upper" in entry.keywords:  # the rest would contradict it
            sides = [(bool(is_read(entry, name, a)[0, 0, 1]), False)]
        if a.ndim == 3:
            forms[i] = list(structured_forms(lib, a, sides))

    def results(chosen):
        pairs = [chosen.get(i, pair) for i, pair in enumerate(zip(xs, arrays, strict=True))]
        operands, dense = zip(*pairs, strict=True)
        ys = entry.bound()(*operands)
        found = host(lib, [y.to_dense() if hasattr(y, "to_dense") else y for y in ys])
        assert_agree(found, answers_anywhere(entry, lib, dense), "complex128", 1024)
        return ys

    for i, listed in forms.items():
        for form in listed:
            ys = results({i: form})
            kept = [kind for kind in entry.keeps if isinstance(form[0], kind)]
            if not entry.independent:
                assert all(isinstance(y, kept[0] if kept and i == 0 else type(xs[0])) for y in ys)
            elif kept:
                assert any(isinstance(y, kept[0]) for y in ys)
    for k in range(6 * (len(forms) > 1)):
        results({i: listed[k] for i, listed in forms.items()})
