"""A problem's shape, and the least work that solving it takes."""

from typing import NamedTuple

import numpy as np

OPS = ("qr", "pullback", "geqrf")


class Problem(NamedTuple):
    """A stack of m x n matrices, stored by columns if `transposed`."""

    batch: int
    m: int
    n: int
    dtype: str = "float32"
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.batch}x{self.m}x{self.n} {self.dtype}" + (" T" if self.transposed else "")

    @property
    def k(self) -> int:
        return min(self.m, self.n)

    @property
    def nbytes(self) -> int:
        """The size of the stack."""
        return self.batch * self.m * self.n * np.dtype(self.dtype).itemsize

    def traffic(self, op: str) -> int:
        """Bytes moved if `op` reads each input once and writes each output once."""
        x, factors = self.m * self.n, (self.m + self.n) * self.k
        elements = {"qr": x + factors, "pullback": x + 2 * factors, "geqrf": 2 * x + self.k}[op]
        return self.batch * elements * np.dtype(self.dtype).itemsize

    def flops(self, op: str) -> float:
        """Real operations of `op`, to leading order."""
        m, n, k = self.m, self.n, self.k
        geqrf = 2 * k * k * (max(m, n) - k / 3)
        form_q = 2 * k * k * (m - k / 3)
        # Rbar R^H with a triangular R, Q^H Qbar, one product with Q, and the triangular solve.
        pullback = k * k * (2 * n - k) + 2 * m * k * k + 2 * m * k * n + m * k * k
        each = {"qr": geqrf + form_q, "pullback": pullback, "geqrf": geqrf}[op]
        return self.batch * each * (4 if np.dtype(self.dtype).kind == "c" else 1)
