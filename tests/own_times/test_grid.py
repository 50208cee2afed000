"""Each row's steps and outputs are those of a shared grid on its times, to the bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import own_times as benchmark
from fastsde.own_times.grid import own_times
from fastsde.solver import grid


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    batch=st.sampled_from([1, 3, 300]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    dt=st.sampled_from([0.1, 0.125, 0.003, 7.0]),
    # Far from zero, float32 steps drift from multiples of dt.
    start=st.sampled_from([0.0, -1.0, 4000.0]),
)
def test_rows_have_the_grids_of_their_own_times(seed, batch, dtype, dt, start):
    gaps = torch.randint(0, 9, (5, batch), generator=torch.Generator().manual_seed(seed))
    ts = (start + gaps.cumsum(0).double() / 10).to(dtype)
    y0 = torch.zeros(batch, 1, dtype=dtype)
    own = own_times(ts, dt, y0, y0.device)
    (picks,) = own.picks
    after = picks.places.view(2, 5, batch)[1] // batch
    for row in range(min(batch, 4)):
        times = grid.with_step(ts[:, row].unique(), dt, y0.device).times
        assert torch.equal(own.grid.times[:, row].unique(), times)
        assert torch.equal(after[:, row], torch.searchsorted(times, ts[:, row].contiguous()))


@pytest.mark.parametrize("end", [1.0, 49 / 64])
def test_the_benchmarks_rows_take_as_many_steps_as_a_shared_grid(end):
    renewed = benchmark.renewed(benchmark.irregular(3, 5, end).T)
    first, later = renewed(), [renewed() for _ in range(1000)][-1]
    assert not torch.equal(first, later)
    for ts in (first, later):
        steps = own_times(ts, 1 / 64, torch.zeros(3, 1), ts.device).grid.times.diff(dim=0)
        assert (steps > 0).sum(0).tolist() == [64 * end] * 3
