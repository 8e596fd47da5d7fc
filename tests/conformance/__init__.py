"""What every op must do. An op joins by its samples, and by an oracle of its name in tests/ops."""

import pytest

from jaxops._core.apply import samples_for
from jaxops._core.samples import Tag
from tests.support import Case

CASES = [Case(sample) for sample in samples_for(Tag.CONFORMANCE)]
FIRST = [case for case in CASES if Tag.TRANSFORMS in case.sample.tags]
NAMED = {str(case): case for case in CASES}


def over(cases, marks=lambda case: ()):
    parameters = [pytest.param(case, id=str(case), marks=marks(case)) for case in cases]
    return pytest.mark.parametrize("case", parameters)


def beyond(*names, mark=pytest.mark.exhaustive):
    """For what all ops share: where time is short, it is enough to see it in these."""
    return lambda case: () if case.op in names else mark


every_case, every_op = over(CASES), over(FIRST)
WITH_KERNEL = [case for case in FIRST if case.has_kernel]
