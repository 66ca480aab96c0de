"""Every public function of arrays, on a batch that is split over devices."""

import pytest

from tests.support.contract import check_split_batch
from tests.support.entries import FAMILIES, entries_of

CASES = [
    pytest.param(family, i, id=str(entry), marks=getattr(pytest.mark, family))
    for family in FAMILIES
    for i, entry in enumerate(entries_of(family))
    if not entry.label
]


@pytest.mark.engines("mesh", "dtensor", "dask")
@pytest.mark.parametrize(("family", "position"), CASES)  # an entry cannot go to another process
def test_split_batch(engine, family, position):
    check_split_batch(entries_of(family)[position], engine)
