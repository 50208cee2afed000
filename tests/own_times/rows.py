"""Each row solved alone, as the reference for own times."""

import torch
import torchsde

import fastsde


def ragged_times(batch=5, points=5, dtype=torch.float64):
    """Rows start and end apart. Row 1 ends early, and row 2 has only its start."""
    ts = (torch.rand(points, batch, dtype=dtype) * 0.3 + 0.02).cumsum(0)
    ts[3:, 1:2], ts[1:, 2:3] = ts[2, 1:2], ts[0, 2:3]
    return ts


def motion(y0, channels=None):
    size = (len(y0), channels or y0.shape[1])
    return fastsde.BrownianInterval(
        0.0, 2.0, size, y0.dtype, y0.device, entropy=7, levy_area_approximation="space-time"
    )


def by_torchsde(sde, y0, ts, **options):
    """Row i of torchsde's solve on ts[:, i]. So f and g may hold data for each row."""
    return _rows(torchsde.sdeint, sde, y0, ts, options)


def by_shared_grids(sde, y0, ts, **options):
    """The same with our own noise, which depends on the row and the step alone."""
    return _rows(fastsde.sdeint, sde, y0, ts, {"backend": "torch", **options})


def _rows(solve, sde, y0, ts, options):
    rows = []
    for row, column in enumerate(ts.T):
        distinct, positions = column.unique(return_inverse=True)
        states = solve(sde, y0, distinct, **options) if len(distinct) > 1 else y0[None]
        rows.append(states[positions, row])
    return torch.stack(rows, 1)
