"""Building control paths, beside torchcde."""

import pytest
import torch
import torchcde

import fastsde

BUILDERS = {
    "Hermite": "hermite_cubic_coefficients_with_backward_differences",
    "natural": "natural_cubic_coeffs",
}


@pytest.mark.parametrize("library", [fastsde, torchcde], ids=lambda library: library.__name__)
@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize(
    ("shape", "missing"),
    [
        # torchcde takes many seconds for each call with gaps.
        pytest.param((64, 72, 34), 0.5, id="wide-gaps", marks=pytest.mark.full),
        pytest.param((4, 2844, 1), 0.5, id="long-gaps", marks=pytest.mark.full),
        pytest.param((64, 72, 34), 0, id="wide-complete"),
        pytest.param((4, 2844, 1), 0, id="long-complete"),
    ],
)
def test_paths(measure, shape, missing, builder, library):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator)
    x[torch.rand(shape, generator=generator) < missing] = torch.nan
    t = torch.linspace(0, 1, shape[1])
    build = getattr(library, BUILDERS[builder])
    row = f"{builder}, {' x '.join(map(str, shape))}, {missing:.0%} missing"
    measure(lambda: build(x, t), "paths", row, library.__name__, seconds=0.2)
