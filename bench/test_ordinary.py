"""odeint and cdeint, beside torchdiffeq or torchcde, and diffrax."""

import functools

import pytest

from bench import ordinary

CONTENDERS = {
    "fastsde": functools.partial(ordinary.training_step, is_ours=True),
    "original": functools.partial(ordinary.training_step, is_ours=False),
    "diffrax": ordinary.diffrax_training_step,
}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("row", ordinary.ROWS, ids=str)
def test_training_step(take_turn, row, turn, contender):
    take_turn(lambda: CONTENDERS[contender](row), "ordinary", str(row), contender)
