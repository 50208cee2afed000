import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastsde.program.regrouping import regrouper


@st.composite
def regroupings(draw):
    """Slices, permutations, repeats and sums of a small array, and then perhaps a blemish."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    first = draw(st.integers(0, 2))
    labels = first + np.arange(np.prod(shape)).reshape(*shape, 1)
    labels = labels.repeat(draw(st.integers(1, 3)), -1)
    labels = labels.transpose(draw(st.permutations(range(labels.ndim))))
    groups = labels.reshape(-1, draw(st.sampled_from([1, labels.shape[-1]]))).tolist()
    if draw(st.booleans()):
        groups[draw(st.integers(0, len(groups) - 1))] = draw(st.lists(st.just(0), max_size=2))
    return tuple(map(tuple, groups)), int(labels.max()) + draw(st.integers(1, 2))


@given(regroupings())
def test_each_column_is_the_sum_of_its_sources(case):
    sources, width = case
    x = torch.randn(2, 3, width, dtype=torch.float64)
    expected = torch.stack([x[..., list(group)].sum(-1) for group in sources], -1)
    regroup = regrouper(sources, width, x.device)
    torch.testing.assert_close(regroup(x), expected)
    torch.testing.assert_close(regroup(x[0, 0]), expected[0, 0])
