"""The tape's contract, on random programs: the plain run's value, and that value's gradient."""

import numpy as np
import pytest

import diffqr
from tests.support.libraries import load
from tests.support.programs import function_of, generate
from tests.support.references import difference, gaussian


def check(name, seed, *, second=False):
    library = load(name)
    dtype = "complex128" if seed % 4 == 3 else "float64"
    x, fixed, direction = (gaussian((3, 3), dtype, seed + i) for i in range(3))

    def arguments(step=0.0):
        moved = library.asarray(x + step * direction)
        return moved.mT if seed % 3 == 1 else moved, 0.7 + step, library.asarray(fixed)

    def slope(gradients):
        g = library.to_numpy(gradients[0])
        return np.vdot(g.T if seed % 3 == 1 else g, direction).real + float(gradients[1])

    source = generate(seed, library, arguments, repeats=name != "cupy")
    f, given = function_of(source, library), arguments()
    try:
        value, gradients = diffqr.value_and_grad(f, (0, 1))(*given)
    except ValueError as error:
        # The program writes to a view that is read-only on the tape, and not in this library.
        assert name != "numpy" and "read-only view" in str(error), source
        return False
    for after, before in zip(given[::2], arguments()[::2], strict=True):
        assert np.array_equal(library.to_numpy(after), library.to_numpy(before)), source
    assert float(value) == pytest.approx(float(f(*arguments())), rel=1e-12, abs=1e-12), source
    expected = difference(lambda s: float(f(*arguments(s))))
    assert slope(gradients) == pytest.approx(expected, rel=1e-6, abs=1e-6), source
    if second:
        gradient = diffqr.grad(f, (0, 1))
        tangents = library.asarray(direction.T if seed % 3 == 1 else direction), 1.0
        found = diffqr.jvp(lambda x, a: gradient(x, a, given[2]), given[:2], tangents)[1]
        expected = difference(lambda s: slope(gradient(*arguments(s))))
        assert slope(found) == pytest.approx(expected, rel=1e-5, abs=1e-5), source
    return True


@pytest.mark.parametrize(
    ("name", "count"),
    [("numpy", 400), ("strict", 40), pytest.param("cupy", 6, marks=pytest.mark.gpu)],
)
def test_a_program_has_the_value_and_the_gradient_of_its_plain_run(name, count):
    assert sum(check(name, seed) for seed in range(count)) >= 0.8 * count


@pytest.mark.parametrize(("name", "count"), [("numpy", 100), ("strict", 10)])
def test_and_its_second_derivative(name, count):
    assert sum(check(name, seed, second=True) for seed in range(1000, 1000 + count)) >= 0.8 * count
