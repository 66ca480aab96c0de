"""Stacks of matrices as a plan sees them: places in its operands, sliced like arrays."""

import operator
from dataclasses import dataclass


@dataclass(slots=True)
class View:
    """Offsets and strides count elements. Vectors are single rows, and scalars 1 x 1."""

    operand: int
    offset: int
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int
    conjugated: bool = False
    piece_stride: int = 0
    dtype: str | None = None  # if not the program's

    def replace(self, **changes: int | str) -> "View":
        """A changed copy. dataclasses.replace is too slow for plans of a thousand steps."""
        view = View(*_fields(self))
        for name, value in changes.items():
            setattr(view, name, value)
        return view

    def __getitem__(self, index: tuple[slice, slice]) -> "View":
        i, j = range(self.rows)[index[0]], range(self.columns)[index[1]]
        return self.replace(
            offset=self.offset + i.start * self.row_stride + j.start * self.column_stride,
            rows=len(i),
            columns=len(j),
            row_stride=self.row_stride * i.step,
            column_stride=self.column_stride * j.step,
        )

    @property
    def T(self) -> "View":
        return self.replace(
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
        )

    @property
    def H(self) -> "View":
        return self.T.conj()

    def conj(self) -> "View":
        return self.replace(conjugated=not self.conjugated)

    @property
    def empty(self) -> bool:
        return self.rows == 0 or self.columns == 0

    @property
    def by_rows(self) -> bool:
        """Whether walking along a row is the faster way through memory."""
        if self.rows == 1 or self.columns == 1:
            return self.rows == 1 or abs(self.row_stride) != 1
        return abs(self.column_stride) <= abs(self.row_stride)

    def pieces(self, rows: int = 0, columns: int = 0) -> "View":
        """Make each piece start that many rows and columns after the one before."""
        return self.replace(piece_stride=rows * self.row_stride + columns * self.column_stride)

    def from_matrix(self, first: int) -> "View":
        return self.replace(offset=self.offset + first * self.batch_stride)


_fields = operator.attrgetter(*View.__slots__)
