"""What it costs to give each row its own times."""

import pytest

from bench import own_times


@pytest.mark.parametrize("column", ["fastsde", "shared"])
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("row", own_times.ROWS)
def test_own_times(take_turn, row, turn, column):
    take_turn(lambda: own_times.ROWS[row](column == "fastsde"), "own times", row, column)
