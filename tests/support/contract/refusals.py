"""Bad input gets the same clear error on every library, in the name of the function called."""

import importlib
import re
import warnings

import numpy as np
import pytest
import scipy.sparse

from tests.support.contract.problems import assert_right, draw, native, replaced
from tests.support.contract.schedule import check, on, portable
from tests.support.contract.values import can_broadcast
from tests.support.libraries import JAX, LIBRARIES, TORCH, load

# Each spoils an operand, and keeps its shape if it can.
NO_DENSE_NUMBERS = [
    (lambda a: scipy.sparse.eye_array(2), TypeError, "a dense array, got a sparse one"),
    (np.ma.masked_invalid, TypeError, "a dense array, got a masked one"),
    (lambda a: a.astype(object), TypeError, "got object"),
    (lambda a: a.astype("U2"), TypeError, "must hold .*integers"),
    (lambda a: a.astype(int).astype("timedelta64[s]"), TypeError, "got timedelta64"),
    (lambda a: a.astype(np.clongdouble), TypeError, "got complex"),
    (lambda a: a.astype(np.longdouble), TypeError, "got float"),
    (lambda a: [[1, 2], [3]], ValueError, "a rectangular array"),
    (lambda a: None, TypeError, "an array, got NoneType"),
]


def assert_refused(entry, operands, error, message, **options):
    with pytest.raises(error, match=f"^{entry.name}: {message}"):
        entry.bound(**options)(*operands)


@check(main=on("numpy"))
def check_no_dense_numbers(entry, lib):
    """The error names the operand too, even right after a call that went well."""
    arrays = draw(entry, "float64")
    entry.bound()(*arrays)
    for i, name in enumerate(entry.sample):
        for spoil, error, message in NO_DENSE_NUMBERS:
            if (x := spoil(arrays[i])) is not None or name not in entry.optional:
                pattern = f"{re.escape(name)} .*{message}"
                assert_refused(entry, replaced(arrays, i, x), error, pattern)


@check(main=portable("cupy", "torch", "jax"))
def check_frameworks_sparse_arrays(entry, lib):
    xs, x = native(lib, draw(entry, "float64")), lib.asarray(np.eye(2))
    with warnings.catch_warnings(action="ignore"):  # torch calls its masked tensors a prototype
        if hasattr(lib, "torch"):
            refused = {"sparse": x.to_sparse(), "masked": lib.torch.masked.masked_tensor(x, x > 0)}
        elif hasattr(lib, "jax"):
            refused = {"sparse": importlib.import_module("jax.experimental.sparse").empty((2, 2))}
        else:
            refused = {"sparse": importlib.import_module("cupyx.scipy.sparse").csr_matrix((2, 2))}
    for i, name in enumerate(entry.sample):
        for kind, array in refused.items():
            message = f"{re.escape(name)} must be a dense array, got a {kind} one"
            assert_refused(entry, replaced(xs, i, array), TypeError, message)


@check(main=portable("strict", "cupy", *TORCH, *JAX), needs=can_broadcast)
def check_two_libraries(entry, lib):
    arrays, names = draw(entry, "float64"), list(entry.sample)
    xs = native(lib, arrays)
    for i in range(1, len(xs)):
        message = f"{names[0]} is from (array_api_strict|cupy|torch|jax) but {names[i]} is from "
        assert_refused(entry, replaced(xs, i, arrays[i]), TypeError, message + "numpy. Convert")


@check(main=portable("strict", *TORCH, "jax-cuda"), needs=can_broadcast)
def check_two_devices(entry, lib):
    arrays, names = draw(entry, "float64"), list(entry.sample)
    xs = native(lib, arrays)
    for i in range(1, len(xs)):
        if hasattr(lib, "jax"):
            moved, place = load("jax").asarray(arrays[i]), "Cpu"
        elif hasattr(lib, "torch"):
            place = "cpu" if lib.on_gpu else "meta"
            moved = xs[i].to(place)
        else:
            moved, place = xs[i].to_device(lib.xp.Device("device1")), "device1"
        message = f"{names[0]} is on .* but {names[i]} is on .*{place}.* Move them"
        assert_refused(entry, replaced(xs, i, moved), ValueError, message)


@check(every=portable("strict"))
def check_results_stay_on_their_device(entry, lib):
    device = lib.xp.Device("device1")
    results = entry.bound()(*(x.to_device(device) for x in native(lib, draw(entry, "float64"))))
    assert {y.device for y in results} == {device}


@check(main=portable(*LIBRARIES))
def check_shapes_that_do_not_fit(entry, lib):
    arrays = draw(entry, "float64")
    xs = native(lib, arrays)
    for i, a in enumerate(entry.sample.values()):
        if a.ndim:
            scalar = lib.asarray(np.ones((), arrays[i].dtype))[()]
            assert_refused(entry, replaced(xs, i, scalar), ValueError, r".*\(\)")
        if can_broadcast(entry):
            quoted = re.escape(str(arrays[i][:2].shape))
            assert_refused(entry, replaced(xs, i, xs[i][:2, ...]), ValueError, f".*{quoted}")
    for arguments, options, message in entry.misfits:
        shapes = [re.escape(str(a)) for a in arguments if isinstance(a, tuple)]
        given = [np.ones(a) if isinstance(a, tuple) else a for a in arguments]
        with pytest.raises(ValueError, match=f"^{entry.name}: .*({message or '|'.join(shapes)})"):
            entry.function(
                *(lib.asarray(a) if isinstance(a, np.ndarray) else a for a in given), **options
            )


@check(main=portable("numpy"), needs=lambda entry: entry.keywords)
def check_options(entry, lib):
    """A bad value is quoted beside the option's name. NumPy's scalars serve as Python's do."""
    arrays = draw(entry, "float64")
    for name in entry.keywords:
        for bad in ["yes", *(["0", -1, np.nan] if name in ("rtol", "cutoff", "damp") else [])]:
            message = f"{name} must be .*got {re.escape(repr(bad))}"
            assert_refused(entry, arrays, ValueError, message, **{name: bad})
    options = {name: np.array(value)[()] for name, value in entry.options.items()}
    options |= {"rtol": np.float32(1e-9)} if "rtol" in entry.keywords else {}
    assert_right(entry, lib, entry.bound(**options)(*arrays), arrays, "float64")
