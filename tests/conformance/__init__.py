"""What every op must do. An op joins by having `CASES` in its module of tests/ops."""

import pytest

from tests.support import collect_cases, first_cases

CASES = collect_cases()
every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_op = pytest.mark.parametrize("case", first_cases(CASES), ids=str)
