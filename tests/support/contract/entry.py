"""All that the contract needs to know of one function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.support.references import gaussian


class Misfit(NamedTuple):
    """A call that must raise a ValueError which names the function.

    A tuple among the `arguments` stands for an array of that shape. `message` is a pattern that
    the error must hold; without one, it must quote one of the shapes.
    """

    arguments: Sequence
    options: Mapping = {}
    message: str | None = None


@dataclass(frozen=True, eq=False)
class Entry:
    """One way to call a function, and the right answer.

    `draw` and `reference` see one problem, in NumPy's double precision. The checks add batch axes,
    dtypes and libraries. An operand or a result is an index if those two give integers for it, and
    is real if they give real numbers in a complex problem.

    Attributes
    ----------
    function
        Its errors must begin with its ``__name__``.
    draw
        ``draw(random, **sizes)`` gives well-conditioned operands, in order, by the names that
        errors use. ``random(*shape)`` is Gaussian, real or complex. Derivatives are taken along the
        curves that it traces as those numbers move, so it must be smooth in them.
    sizes
        By letter, and at most 8, so that all entries share their kernels.
    reference
        ``reference(*operands, **options)``, which owes nothing to diffqr. It takes empty axes too.
    options
        Keywords for both the function and the reference.
    call
        ``call(*operands, **options)``, where the function takes its operands in another way.
    verify
        ``verify(*results, **options)`` asserts what holds exactly, such as a triangle's zeros.
    runs, gradient_runs
        How many of the core's plans a call runs, alone and with its pullback. None is at least one.
    empty
        Groups of sizes that can be 0 together, such as ``["j", "nj"]``. By default each by itself.
    free
        The size that counts right-hand sides. The operands that lack it are never copied for each
        problem of a batch that shares them.
    reads
        For an operand that is read in part, a function like ``np.tril`` that zeroes the rest.
    hermitian
        Operands whose tangents are symmetrised, and whose gradients are Hermitian.
    unbatched, optional
        Operands that can have no batch axes, as a vector `b`; and those that may be None.
    keeps
        The classes of a first operand that the results have too. Other results are plain arrays.
    constrained
        The reference holds only on operands from `draw`, and not once they are rounded or masked.
    independent
        The operands are separate problems, which share no batch axes, dtype or device.
    misfits
        Bad shapes and bad combinations. Each option is given a bad value without being listed.
    thorough
        The checks that this entry takes on their slow libraries too.
    gaps
        Known faults, by the start of ``check-library-route``, with a reason: strict xfails.
    label
        Set by `variant`.
    """

    function: Callable
    draw: Callable
    sizes: Mapping[str, int]
    reference: Callable
    options: Mapping = field(default_factory=dict)
    call: Callable | None = None
    verify: Callable | None = None
    runs: int | None = 1
    gradient_runs: int | None = None
    empty: Sequence[str] | None = None
    free: str | None = None
    reads: Mapping[str, Callable] = field(default_factory=dict)
    hermitian: Sequence[str] = ()
    unbatched: Sequence[str] = ()
    optional: Sequence[str] = ()
    keeps: tuple[type, ...] = ()
    constrained: bool = False
    independent: bool = False
    misfits: Sequence[Misfit] = ()
    thorough: Sequence[str] = ()
    gaps: Mapping[str, str] = field(default_factory=dict)
    label: str = ""

    def variant(self, label, **changes):
        """Other options or shapes. It takes only the checks in which those matter."""
        fresh = {"misfits": (), "thorough": (), "gradient_runs": None}
        return dataclasses.replace(self, label=label, **fresh | changes)

    def __str__(self):
        return f"{self.name}.{self.label}" if self.label else self.name

    @property
    def name(self):
        return self.function.__name__

    @functools.cached_property
    def keywords(self):
        """The names of the function's options."""
        parameters = inspect.signature(self.function).parameters.values()
        return [p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]

    @functools.cached_property
    def sample(self):
        """The operands of one complex problem, by name."""
        rng = np.random.default_rng(0)
        operands = self.draw(lambda *shape: gaussian(shape, "complex128", rng), **self.sizes)
        return {name: np.asarray(a) for name, a in operands.items()}

    @functools.cached_property
    def floating(self):
        """The positions of the operands that are no indices."""
        return [i for i, a in enumerate(self.sample.values()) if a.dtype.kind != "i"]

    @functools.cached_property
    def floating_results(self):
        """The positions of the results that are no indices."""
        return [i for i, y in enumerate(self.answer(*self.sample.values())) if y.dtype.kind != "i"]

    def answer(self, *operands):
        """The reference's results for one problem, in a row."""
        return [np.asarray(y) for y in leaves(self.reference(*operands, **self.options))]

    def bound(self, **options):
        """A plain function from the operands to the results in a row, which any tracer can take."""
        call, options = self.call or self.function, {**self.options, **options}
        return lambda *operands: leaves(call(*operands, **options))


def leaves(results):
    """The arrays and structured operands of a nest, as a tuple."""
    if isinstance(results, (tuple, list)):
        return tuple([y for part in results for y in leaves(part)])
    return () if results is None else (results,)
