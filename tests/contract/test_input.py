"""What the functions accept, and what they say when they do not."""

import numpy as np
import pytest
import scipy.sparse

import diffqr
from tests.support.libraries import AUTODIFF, JAX, LIBRARIES, TORCH, load
from tests.support.references import assert_close, gaussian, lapack_qr, numeric_gradient, triangle

SMALL = np.array([[1, 2], [3, 4], [5, 7]])
portable_only = pytest.mark.routes("portable")


@pytest.mark.libraries(*(name for name in LIBRARIES if name != "strict"))
@pytest.mark.parametrize(("name", "eps"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
def test_half_precision_is_computed_in_single_and_returned_as_it_came(lib, name, eps):
    factors = diffqr.qr(lib.astype(lib.asarray(SMALL.astype("float32")), name))
    for actual, expected in zip(factors, lapack_qr(SMALL), strict=True):
        assert lib.dtype_name(actual) == name
        values = lib.to_numpy(lib.astype(actual, "float32"))
        np.testing.assert_allclose(values, expected, rtol=eps / 2, atol=1e-5)


@pytest.mark.libraries(*AUTODIFF)
def test_half_precision_is_differentiable(lib):
    def loss(x):
        return (diffqr.qr(x, mode="r") ** 2).sum()

    gradient = lib.reverse(loss)(lib.asarray(SMALL.astype("float16")))
    assert lib.dtype_name(gradient) == "float16"
    assert_close(lib.to_numpy(gradient), 2 * SMALL, eps=2)


@pytest.mark.parametrize("a", [SMALL.astype("int32"), SMALL.astype("uint8"), SMALL > 1], ids=str)
def test_integers_and_booleans_become_the_default_float(lib, a):
    r = lib.call(diffqr.qr, a, mode="r", positive=True)
    assert r.dtype == lib.to_numpy(lib.xp.ones(1)).dtype
    assert_close(r, lapack_qr(a, "r", True)[0])


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [("float32", "float64", "float64"), ("float64", "complex64", "complex128")],
)
def test_mixed_dtypes_promote(lib, first, second, common):
    t, b = np.triu(triangle((3, 3), first)), gaussian((3, 2), second)
    x = lib.call(diffqr.solve_triangular, t, b, upper=True)
    assert x.dtype == common
    assert_close(x, np.linalg.solve(t, b))


def test_integers_mix_with_floats(lib):
    x = lib.call(diffqr.solve_triangular, SMALL[:2], np.array([3.0, 4.0]), upper=True)
    assert_close(x, [1, 1])


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return SMALL.astype(float)


def misaligned(a):
    result = np.frombuffer(bytearray(a.nbytes + 1), a.dtype, offset=1).reshape(a.shape)
    result[...] = a
    return result


def record_field(a):
    records = np.zeros(a.shape, [("value", a.dtype), ("tag", "int32")])
    records["value"] = a
    return records["value"]


@pytest.mark.libraries("numpy")
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda a: tuple(a),
        lambda a: Convertible(),
        lambda a: a.astype(a.dtype.newbyteorder()),
        np.matrix,
        misaligned,
        record_field,
        lambda a: np.frombuffer(a.tobytes()).reshape(a.shape),
    ],
    ids=["list", "rows", "__array__", "swapped", "matrix", "misaligned", "field", "read-only"],
)
def test_whatever_numpy_can_read_gives_numpy_arrays(lib, convert):
    factors = diffqr.qr(convert(SMALL.astype(float)))
    for actual, expected in zip(factors, lapack_qr(SMALL), strict=True):
        assert type(actual) is np.ndarray
        assert actual.dtype == np.float64
        assert_close(actual, expected)


VIEWS = {
    "transposed": lambda xp, x: xp.matrix_transpose(x),
    "sliced": lambda xp, x: x[::2, 1:, ::2],
    "reversed": lambda xp, x: xp.flip(x, axis=(0, 2)),
    "batch-inside": lambda xp, x: xp.permute_dims(x, (2, 0, 1)),
    "broadcast": lambda xp, x: xp.broadcast_to(x[:1, ...], (3, 6, 5)),
    "conjugated": lambda xp, x: xp.conj(x),
    "negated": lambda xp, x: xp.imag(xp.conj(x)),
}


@pytest.mark.libraries("numpy", "strict", "cupy", *TORCH)  # JAX has no views
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_what_its_copy_does(lib, view):
    a = gaussian((3, 6, 5), "complex128")
    x, copy = VIEWS[view](lib.xp, lib.asarray(a)), VIEWS[view](np, a)
    q, r = diffqr.qr(x)
    for actual, expected in zip((q, r), lapack_qr(copy), strict=True):
        assert_close(lib.to_numpy(actual), expected)
    if view in ("sliced", "reversed", "conjugated"):  # as a cotangent too
        gradient = lib.to_numpy(diffqr.qr_pullback(q, r, x))
        expected = numeric_gradient(lambda a: np.vdot(copy[0], lapack_qr(a)[0]).real, copy[0])
        assert_close(gradient[0], expected, floor=1e-7)


@pytest.mark.libraries("torch")
def test_a_misaligned_tensor(lib):
    buffer = bytearray(b"\0" + SMALL.astype(float).tobytes())
    x = lib.torch.frombuffer(buffer, dtype=lib.torch.float64, offset=1).reshape(3, 2)
    assert_close(diffqr.qr(x, mode="r").numpy(), lapack_qr(SMALL, "r")[0])


@pytest.mark.libraries("cupy")
def test_a_cupy_array_aligned_to_half_an_element(lib):
    a = gaussian((3, 2), "complex128")
    padded = lib.asarray(np.concatenate([[0], a.view("float64").ravel()]))
    x = padded[1:].view("complex128").reshape(3, 2)
    assert_close(diffqr.qr(x, mode="r").get(), lapack_qr(a, "r")[0])


MISFITS = [
    ("qr", [(5,)], {}, r"x must have shape \(\.\.\., m, n\), got \(5,\)\. .*x\[:, None\]"),
    ("qr", [()], {}, r"x must have shape \(\.\.\., m, n\), got \(\)"),
    ("qr", [(2, 2)], {"mode": "raw"}, "mode must be 'reduced', 'complete' or 'r', got 'raw'"),
    ("qr", [(2, 2)], {"positive": "yes"}, "positive must be True or False, got 'yes'"),
    ("qr", [(2, 2)], {"rtol": -1}, "rtol must be None or a finite number >= 0, got -1"),
    ("qr", [(2, 2)], {"rtol": np.nan}, "rtol must be"),
    ("qr", [(2, 2)], {"rtol": "0"}, "rtol must be"),
    ("geqrf", [(5,)], {}, "x must have shape"),
    ("householder_product", [(2, 3), (2,)], {}, r"h must be .* m >= n, got h \(2, 3\), tau \(2,\)"),
    ("householder_product", [(3, 2), (3,)], {}, "h and tau must be"),
    ("householder_product", [(3, 2), ()], {}, "h and tau must be"),
    ("apply_q", [(3, 2), (2,), (2, 3)], {}, "c must have as many rows"),
    ("apply_q", [(3, 2), (2,), (3, 2)], {"left": False}, "c must have as many columns"),
    ("apply_q", [(3, 2), (2,), (3,)], {}, "c must have shape"),
    ("solve_triangular", [(2, 2), (2,)], {}, "upper must be True or False, got None"),
    ("solve_triangular", [(2, 3), (2,)], {"upper": True}, "t must be square"),
    ("solve_triangular", [(2, 2), (3, 2)], {"upper": True}, "for t of shape"),
    ("solve_triangular", [(2, 2), ()], {"upper": True}, "for t of shape"),
    ("solve_triangular", [(2, 2, 2), (3, 2, 2)], {"upper": True}, "the batch axes must broadcast"),
    ("qr_pullback", [(5, 2), (3, 3)], {}, "q and r must be"),
    ("qr_pullback", [(5, 2), (2, 3)], {}, "q and r must be"),
    ("qr_pullback", [(5, 2), (2, 2), (2, 2)], {}, "q_bar and r_bar must be shaped like"),
    ("qr_pushforward", [(5, 2), (2, 2), (2, 5)], {}, "dx must be shaped like"),
]


@portable_only
def test_every_library_gives_the_same_error_for_a_misfit(lib):
    for name, shapes, options, message in MISFITS:
        with pytest.raises(ValueError, match=f"^{name}: {message}"):
            getattr(diffqr, name)(*(lib.asarray(np.ones(shape)) for shape in shapes), **options)


def test_options_may_be_numpy_scalars():
    r = diffqr.qr(SMALL, mode="r", positive=np.True_, rtol=np.float32(1e-3))
    assert_close(r, lapack_qr(SMALL, "r", True)[0])


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (scipy.sparse.eye_array(2), TypeError, "a dense array, got a sparse one"),
        (np.ma.masked_equal(SMALL, 3), TypeError, "a dense array, got a masked one"),
        (SMALL.astype(object), TypeError, "got object"),
        (SMALL.astype("U2"), TypeError, "must hold booleans, integers"),
        (SMALL.astype("timedelta64[s]"), TypeError, "got timedelta64"),
        (SMALL.astype(np.clongdouble), TypeError, "got complex"),
        (SMALL.astype(np.longdouble), TypeError, "got float"),
        (None, TypeError, "an array, got NoneType"),
        ([[1, 2], [3]], ValueError, "a rectangular array"),
        (np.float64(1), ValueError, "must have shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_dense_numeric_array_is_refused(x, error, message):
    with pytest.raises(error, match=f"^qr: x .*{message}"):
        diffqr.qr(x)


@pytest.mark.libraries("torch", "jax", "cupy")
@pytest.mark.filterwarnings("ignore:.*prototype stage")
@portable_only
def test_each_frameworks_sparse_arrays_are_refused(lib):
    x = lib.asarray(np.eye(2))
    if hasattr(lib, "torch"):
        refused = {"sparse": x.to_sparse(), "masked": lib.torch.masked.masked_tensor(x, x > 0)}
    elif hasattr(lib, "jax"):
        refused = {"sparse": pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(x)}
    else:
        refused = {"sparse": pytest.importorskip("cupyx.scipy.sparse").csr_matrix((2, 2))}
    for kind, array in refused.items():
        with pytest.raises(TypeError, match=f"^qr: x must be a dense array, got a {kind} one"):
            diffqr.qr(array)


@pytest.mark.libraries("strict", "cupy", *TORCH, *JAX)
@portable_only
def test_two_libraries_in_one_call_are_both_named(lib):
    message = "t is from (array_api_strict|cupy|torch|jax) but b is from numpy. Convert"
    with pytest.raises(TypeError, match=message):
        diffqr.solve_triangular(lib.asarray(np.eye(2)), np.ones(2), upper=True)


@pytest.mark.libraries("strict", "torch", "torch-cuda", "jax-cuda")
@portable_only
def test_two_devices_in_one_call_are_both_named(lib):
    b = lib.asarray(np.ones(2))
    if hasattr(lib, "jax"):
        other, name = load("jax").asarray(np.ones(2)), "Cpu"
    elif hasattr(lib, "torch"):
        name = "cpu" if lib.on_gpu else "meta"
        other = b.to(name)
    else:
        other, name = b.to_device(lib.xp.Device("device1")), "device1"
    with pytest.raises(ValueError, match=f"t is on .* but b is on .*{name}.* Move them"):
        diffqr.solve_triangular(lib.asarray(np.eye(2)), other, upper=True)


@pytest.mark.libraries("strict")
def test_results_stay_on_a_device_that_is_not_the_default(lib):
    x = lib.asarray(gaussian((3, 5))).to_device(lib.xp.Device("device1"))
    q, r = diffqr.qr(x, positive=True)
    h, tau = diffqr.geqrf(x)
    results = [q, r, h, tau, diffqr.apply_q(h, tau, x), diffqr.qr_pullback(q, r, q, r)]
    assert {y.device for y in [*results, *diffqr.qr_pushforward(q, r, x)]} == {x.device}
