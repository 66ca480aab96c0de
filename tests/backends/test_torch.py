"""torch's transforms: autograd, forward mode, torch.func, compile and export."""

import numpy as np
import pytest

import diffqr
from tests.support.libraries import TORCH
from tests.support.references import (
    assert_close,
    assert_matches_differences,
    gaussian,
    lapack_qr,
    numeric_gradient,
)

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.libraries(*TORCH),
    pytest.mark.filterwarnings("ignore:`torch.jit.script.* is deprecated"),
]


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def loss(x, qr=diffqr.qr):
    q, r = qr(x)
    return q.sin().sum() + r.cos().sum()


def torch_loss(x):
    return loss(x, torch.linalg.qr)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, check_device=False)


func = torch.func
TRANSFORMS = {
    "grad": func.grad,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jacfwd(jacfwd)": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev(jacfwd)": lambda f: func.jacrev(func.jacfwd(f)),
    "jacrev(jacrev)": lambda f: func.jacrev(func.jacrev(f)),
    "vmap": lambda f: func.vmap(f, in_dims=1),
    "vmap(grad)": lambda f: func.vmap(func.grad(f), in_dims=2),
    "grad(vmap)": lambda f: func.grad(lambda x: func.vmap(f)(x).sum()),
    "jacfwd(vmap)": lambda f: func.jacfwd(func.vmap(f)),
    "third order": lambda f: (
        lambda x: func.jvp(func.grad(lambda x: func.grad(f)(x).square().sum()), (x,), (x.cos(),))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_func_transforms_agree_with_torchs_own_qr(lib, name):
    x, transform = lib.asarray(gaussian((2, 3, 2))), TRANSFORMS[name]
    assert_same(transform(loss)(x), transform(torch_loss)(x.cpu()))


@pytest.mark.parametrize("name", ["jacfwd(vmap)", "jacfwd(jacfwd)", "hessian", "grad(vmap)"])
def test_func_transforms_of_mode_r(lib, name):
    x, transform = lib.asarray(gaussian((2, 3, 2))), TRANSFORMS[name]
    actual = transform(lambda x: diffqr.qr(x, mode="r").cos().sum())(x)
    assert_same(actual, transform(lambda x: torch.linalg.qr(x).R.cos().sum())(x.cpu()))


@pytest.mark.parametrize("strategy", ["forward-mode", "reverse-mode"])
def test_vectorized_jacobian(lib, strategy):
    x = lib.asarray(gaussian((2, 3)))
    actual = torch.autograd.functional.jacobian(loss, x, vectorize=True, strategy=strategy)
    assert_same(actual, func.grad(torch_loss)(x.cpu()))


def test_reverse_mode_runs_the_fused_pullback_on_the_forward_calls_route(lib):
    x = lib.asarray(gaussian((2, 3, 2))).requires_grad_()
    with lib.expect_runs(2):
        func.vmap(func.grad(loss))(x)
    value = loss(x)
    with lib.expect_runs(1), diffqr.use_core("never" if lib.uses_core else "always"):
        value.backward()


def test_checkpoint(lib):
    from torch.utils.checkpoint import checkpoint

    def recomputed(x):
        # On CUDA the recomputation runs on autograd's own thread.
        with diffqr.use_core("always" if lib.uses_core else "never"):
            return loss(x)

    x = lib.asarray(gaussian((2, 3, 2))).requires_grad_()
    checkpoint(recomputed, x, use_reentrant=False).backward()
    assert_same(x.grad, func.grad(torch_loss)(x.cpu()))


def test_the_input_may_change_after_the_call_and_the_outputs_are_the_callers(lib):
    x = lib.asarray(gaussian((3, 2))).requires_grad_()
    y = x.clone()
    value = loss(y)
    y.zero_()
    value.backward()
    assert_same(x.grad, func.grad(torch_loss)(x.cpu()))
    assert_same(diffqr.qr(x).R.mul_(2), 2 * torch.linalg.qr(x.cpu()).R)


def test_inference_mode_and_parameters(lib):
    x = torch.nn.Parameter(lib.asarray(gaussian((3, 2))))
    with torch.inference_mode():
        assert_same(loss(x), torch_loss(x.cpu()))
    assert_same(torch.autograd.grad(loss(x), x)[0], func.grad(torch_loss)(x.cpu()))


@pytest.mark.costly
def test_compile_serves_changing_shapes_with_one_graph(lib):
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, shape in enumerate([(2, 5, 3), (4, 7, 5), (3, 8, 2)]):
        x = lib.asarray(gaussian(shape)).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"), lib.expect_runs(2):
            compiled(x).backward()
        assert_same(x.grad, func.grad(torch_loss)(x.cpu()))


@pytest.mark.costly
def test_compile_takes_mixed_precisions_and_the_rules_of_a_complete_q(lib):
    def f(x, b):
        h, tau = diffqr.geqrf(x.detach().float())
        q, r = diffqr.qr(x, mode="complete", positive=True, rtol=1e-9)
        y = diffqr.solve_triangular(diffqr.qr(x, mode="r"), b, upper=True)
        moved = diffqr.qr_pushforward(q, r, x.sin())
        rules = diffqr.qr_pullback(q, r, None, moved.dr)
        value = q.sin().sum() + y.sum() + rules.sin().sum()
        return value, diffqr.apply_q(h, tau, diffqr.householder_product(h, tau), adjoint=True)

    inputs = [lib.asarray(gaussian(shape)).requires_grad_() for shape in [(2, 5, 3), (3,)]]
    actual, expected = torch.compile(f, fullgraph=True, backend="aot_eager")(*inputs), f(*inputs)
    assert_same(actual, expected)
    assert_same(torch.autograd.grad(actual[0], inputs), torch.autograd.grad(expected[0], inputs))


@pytest.mark.costly
def test_inductor(lib):
    a, w = gaussian((5, 3)), gaussian((5, 3), seed=1)
    x = lib.asarray(a).requires_grad_()
    with lib.expect_runs(2):
        torch.compile(lambda x: diffqr.qr(x).Q, fullgraph=True)(x).backward(lib.asarray(w))
    expected = numeric_gradient(lambda a: np.vdot(w, lapack_qr(a)[0]), a)
    assert_matches_differences(lib.to_numpy(x.grad), expected)


@pytest.mark.parametrize(
    "transform",
    [TRANSFORMS["vmap(grad)"], lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))],
    ids=["vmap(grad)", "jvp"],
)
@pytest.mark.costly
def test_compile_of_a_func_transform(lib, transform):
    x = lib.asarray(gaussian((2, 3, 2)))
    compiled = torch.compile(transform(loss), fullgraph=True, backend="aot_eager")
    assert_same(compiled(x), transform(torch_loss)(x.cpu()))


@pytest.mark.routes("core")
def test_the_route_is_part_of_the_compile_key(lib):
    x = lib.asarray(gaussian((3, 2)))
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    for route, runs in [("always", 1), ("never", 0), ("always", 1)]:
        with diffqr.use_core(route), lib.expect_runs(runs):
            assert_same(compiled(x), torch_loss(x.cpu()))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.costly
def test_an_exported_program_runs_and_is_differentiable(lib, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return loss(x) + diffqr.qr(x, mode="r").sum()

    example = lib.asarray(gaussian((2, 5, 3)))
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Model(), (example,), dynamic_shapes=dynamic, strict=strict)
    x = lib.asarray(gaussian((4, 5, 3))).requires_grad_()
    program.run_decompositions({}).module()(x).backward()
    assert_same(x.grad, func.grad(lambda x: torch_loss(x) + torch.linalg.qr(x).R.sum())(x.cpu()))


OPERATORS = {
    "qr": ([(2, 5, 3)], ("reduced", True, None)),
    "qr_r": ([(3, 5)], ("r", False, 0.0)),
    "qr_tree": ([(130, 2)], ()),
    "qr_r_tree": ([(130, 2)], ()),
    "geqrf": ([(5, 3)], ()),
    "householder_product": ([(5, 3), (2,)], ()),
    "apply_q": ([(5, 3), (3,), (2, 5)], (False, True)),
    "solve_triangular": ([(3, 3), (3, 2)], (True, True, False, True)),
    "matmul": ([(3, 2), (3, 4)], (True, False)),
    "qr_pullback": ([(3, 3), (3, 3), (3, 3), None], (None,)),
    "qr_pushforward": ([(3, 3), (3, 3), (3, 3)], (None,)),
    "ql": ([(5, 3)], ("reduced", False, None)),
    "ql_r": ([(3, 5)], ("r", True, None)),
    "qr_pivoted": ([(2, 5, 3)], ("reduced", False, None)),
    "qr_pivoted_r": ([(3, 5)], ("r", False, None)),
    "pivoted_qr": ([(2, 5, 3)], ("reduced", False, None)),
    "pivoted_qr_r": ([(3, 5)], ("r", False, None)),
    "least_squares": ([(5, 3), (5, 2)], (None, False)),
    "least_squares_pullback": (
        [(1, 5, 3), (1, 5, 2), (1, 3, 2), [3], (1, 3, 2), None],
        (None, False),
    ),
    "null_space": ([(5, 3)], (None,)),
    "qr_stacked": ([(3, 3), (2, 3)], ("reduced", False, None)),
    "qr_stacked_r": ([(3, 3), (2, 3)], ("r", False, None)),
    "solve": ([(3, 3), (3, 2)], (True,)),
    "lstsq": ([(5, 3), (5, 2)], (None, False)),
    "slogdet": ([(3, 3), (3, 3), (3,)], ()),
    "lu_factor": ([(4, 3)], ()),
    "lu_pullback": ([(3, 4), [2, 0, 1], (3, 4)], ()),
    "lu_solve": ([(3, 3), [2, 0, 1], (3, 2)], (True,)),
    "lu_solve_pullback": ([(3, 3), [2, 0, 1], (3, 2), (3, 2)], (False,)),
    "solve_again": ([(3, 3), (3, 3), [[2, 0, 1]] * 2, (3, 2)], (True,)),
    "solve_pullback": ([(3, 3), (3, 3), [[2, 0, 1]] * 2, (3, 2), (3, 2)], ()),
}


@pytest.mark.routes("portable")
@pytest.mark.libraries("torch")
@pytest.mark.parametrize("name", list(diffqr.ops.OPS))
def test_opcheck(lib, name):
    opcheck(lib, name)


@pytest.mark.routes("core")
@pytest.mark.parametrize("name", ["qr", "geqrf", "solve_triangular"])
def test_opcheck_in_the_core(lib, name):
    opcheck(lib, name)


def plain_call(op):
    """Shapes and options for an op that needs no particular ones."""
    options = tuple({bool: False, float: 1e-16}.get(kind) for kind in op.options.values())
    return [(3,) * len(axes) for axes in op.input_axes(options)], options


def well_posed(shape):
    return gaussian(shape) + (4 * np.eye(*shape[-2:]) if len(shape) > 1 else 0)


def opcheck(lib, name):
    shapes, options = OPERATORS.get(name.removesuffix("_conj")) or plain_call(diffqr.ops.OPS[name])
    diffqr.qr(lib.asarray(np.eye(2)))  # the operators exist once a tensor has been seen
    inputs = [  # a list holds indices
        lib.asarray(x) if type(x) is list else x and lib.asarray(well_posed(x)).requires_grad_()
        for x in shapes
    ]
    route = "always" if lib.uses_core else "never"
    results = torch.library.opcheck(getattr(torch.ops.diffqr, name), (*inputs, *options, route))
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def coarse_products():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    assert torch.get_float32_matmul_precision() == "medium"
    torch.set_float32_matmul_precision(before)


@pytest.mark.usefixtures("coarse_products")
def test_autocast_and_tf32_do_not_reach_the_derivatives(lib):
    emulated = lib.uses_core and not lib.on_gpu
    x = lib.asarray(gaussian((2, 8, 4) if emulated else (2, 128, 64), "float32"))
    with torch.autocast(lib.device, dtype=torch.bfloat16):
        gradient = func.grad(loss)(x)
        tangents = func.jvp(diffqr.qr, (x,), (x.cos(),))[1]
    exact = x.cpu().double()
    assert gradient.dtype == torch.float32
    assert_close(lib.to_numpy(gradient), func.grad(torch_loss)(exact).numpy())
    expected = func.jvp(torch.linalg.qr, (exact,), (exact.cos(),))[1]
    assert_close(lib.to_numpy(tangents[0]), expected[0].numpy())
