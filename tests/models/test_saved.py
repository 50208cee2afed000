"""What an earlier release saved still opens, and solves as it did. Never regenerate a file."""

from pathlib import Path

import pytest
import torch

import fastsde
from tests.support import assert_matches

# Each holds a list of (model with its path set, coeffs, times, its result for seed 0).
FILES = sorted((Path(__file__).parents[1] / "saved").glob("*.pt"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_whole_models_and_their_state_dicts(file):
    saved = torch.load(file, weights_only=False)
    assert len(saved) == 4
    for model, coeffs, times, expected in saved:
        assert_matches(model(coeffs, times, seed=0), expected)
        assert model.f(0.5, expected[:, 0]).isfinite().all()
        fresh = getattr(fastsde, type(model).__name__)(1, 3).double()
        fresh.load_state_dict(model.state_dict())
        assert_matches(fresh(coeffs, times, seed=0), expected)
