"""Control paths through series with gaps, in torchcde's layout.

A series is (..., time, channels), with NaN where nothing was observed. Its times are (time,),
or (..., time) if each series has its own; a shorter one then repeats its last time, and its values
there are ignored. No function loops over time.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

Times = Tensor | Sequence[float] | None


def hermite_cubic_coefficients_with_backward_differences(x: Tensor, t: Times = None) -> Tensor:
    """A cubic through the linearly filled x, whose slope at each time is that of the last interval.

    Returns (..., time - 1, 4 * channels): a, b, 2c and 3d of a + b s + c s^2 + d s^3.
    `t` is 0, 1, 2, ... by default.
    """
    values, times = _checked(x, t)
    values = _linear_fill(values, times)
    width = times.diff(dim=-2).to(values.dtype)
    is_padding = width == 0
    width = width.masked_fill(is_padding, 1)
    slope = values.diff(dim=-2) / width
    previous = torch.cat([slope[..., :1, :], slope[..., :-1, :]], -2).masked_fill(is_padding, 0)
    bend = (slope - previous) / width
    return torch.cat([values[..., :-1, :], previous, 4 * bend, bend * (-3 / width)], -1).to(x.dtype)


def natural_cubic_coeffs(x: Tensor, t: Times = None) -> Tensor:
    """The natural cubic spline through each channel's observations.

    Returns (..., time - 1, 4 * channels), as the Hermite builder does. The first observation is
    repeated at all earlier times, and the last at all later ones.
    """
    values, times = _checked(x, t)
    missing = values.isnan()
    if not missing.any():
        width = times.diff(dim=-2).to(values.dtype)
        return torch.cat(_natural_pieces(values, width), -1).to(x.dtype)

    before, after = _neighbours(missing)
    is_knot = before == after
    piece = is_knot.cumsum(-2) - 1
    # Each channel's knots move to the front, and copies of the last one fill the rest.
    last = x.shape[-2] - 1
    knots = torch.full_like(piece, last).scatter(
        -2, piece.where(is_knot, last), _positions(x).where(is_knot, last)
    )
    knot_values = values.masked_fill(missing, 0).gather(-2, before.gather(-2, knots))
    knot_times = _at(times, knots)
    pieces = _natural_pieces(knot_values, knot_times.diff(dim=-2).to(values.dtype))

    piece = piece[..., :-1, :]
    a, b, two_c, three_d = (coefficient.gather(-2, piece) for coefficient in pieces)
    s = (times[..., :-1, :] - knot_times.gather(-2, piece)).to(values.dtype)
    rise = three_d * s
    shifted = [a + (b + (two_c / 2 + rise / 3) * s) * s, b + (two_c + rise) * s, two_c + 2 * rise]
    return torch.cat([*shifted, three_d], -1).to(x.dtype)


def linear_interpolation_coeffs(
    x: Tensor, t: Times = None, rectilinear: int | None = None
) -> Tensor:
    """The knots of the piecewise linear path: x, with each gap bridged by a line.

    `rectilinear` is the index of a channel that holds time. The path then moves first in time and
    then in the other channels, so it never looks ahead. It has 2 * time - 1 knots, as must `t`.
    """
    if rectilinear is not None:
        x = _staircase(x, rectilinear)
    return _linear_fill(*_checked(x, t)).to(x.dtype)


def causal_fill(x: Tensor) -> Tensor:
    """x with each NaN replaced by the channel's latest observation, or by 0 before its first."""
    _check_series(x)
    filled = _carry_forward(x)
    return filled.masked_fill(filled.isnan(), 0)


def observation_intensity(x: Tensor) -> Tensor:
    """How many times each channel has been observed so far, in x's shape and dtype."""
    _check_series(x)
    return (~x.isnan()).cumsum(-2).to(x.dtype)


def _positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-2], device=x.device)[:, None]


def _at(times: Tensor, positions: Tensor) -> Tensor:
    return times.expand(positions.shape).gather(-2, positions)


def _latest(missing: Tensor) -> Tensor:
    """The position of the latest observation at each time, or -1."""
    return torch.where(missing, -1, _positions(missing)).cummax(-2).values


def _neighbours(missing: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the observations around each time, which are equal unless it is in a gap.

    Beyond a channel's first or last observation, both are that observation.
    """
    length = missing.shape[-2]
    before = _latest(missing)
    after = length - 1 - _latest(missing.flip(-2)).flip(-2)
    after = after.where(after < length, before).clamp(min=0)
    return before.where(before >= 0, after), after


def _carry_forward(x: Tensor) -> Tensor:
    return x.gather(-2, _latest(x.isnan()).clamp(min=0))


def _linear_fill(x: Tensor, t: Tensor) -> Tensor:
    missing = x.isnan()
    if not missing.any():
        return x
    before, after = _neighbours(missing)
    # NaN goes before any arithmetic, or it would come back in the gradients.
    x = x.masked_fill(missing, 0)
    in_gap, start = before != after, _at(t, before)
    share = (t - start) * in_gap / (_at(t, after) - start).where(in_gap, 1)
    return torch.lerp(x.gather(-2, before), x.gather(-2, after), share.to(x.dtype))


def _staircase(x: Tensor, time_channel: int) -> Tensor:
    _check_series(x)
    if not isinstance(time_channel, int) or isinstance(time_channel, bool):
        raise TypeError(f"rectilinear must be the index of x's time channel, not {time_channel!r}.")
    if not 0 <= time_channel < x.shape[-1]:
        raise ValueError(
            f"rectilinear is {time_channel}, but x has channels 0 to {x.shape[-1] - 1}. "
            "Pass the index of the one that holds time."
        )
    if x[..., time_channel].isnan().any():
        raise ValueError(
            f"Channel {time_channel} of x is time, and must not hold NaN. "
            "Pad a short series by repeating its last time."
        )
    if x[..., :1, :].isnan().any():
        warnings.warn(
            "x starts with NaN, which is filled from a later observation, so the path is not "
            "causal. Fill the start yourself, or use fastsde.causal_fill(x).",
            stacklevel=3,
        )
    doubled = _carry_forward(x).repeat_interleave(2, -2)
    is_time = torch.arange(x.shape[-1], device=x.device) == time_channel
    return torch.where(is_time, doubled[..., 1:, :], doubled[..., :-1, :])


def _natural_pieces(x: Tensor, width: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """a, b, 2c and 3d between the knots x. Intervals of width 0 are padding, and come last."""
    # The unknowns are the second derivatives at the inner knots. At both ends they are 0.
    is_inner = width[..., 1:, :] > 0
    width = width.where(width > 0, 1)
    slope = x.diff(dim=-2) / width
    left, right = width[..., :-1, :], width[..., 1:, :]
    scale = is_inner / (2 * (left + right))
    inner = _solve_tridiagonal(left * scale, right * scale, 6 * scale * slope.diff(dim=-2))
    curvature = _pad_time(inner, 1, 1)
    start, end = curvature[..., :-1, :], curvature[..., 1:, :]
    return x[..., :-1, :], slope - width / 6 * (2 * start + end), start, (end - start) / (2 * width)


def _solve_tridiagonal(lower: Tensor, upper: Tensor, rhs: Tensor) -> Tensor:
    """Solves lower[i] y[i - 1] + y[i] + upper[i] y[i + 1] = rhs[i] along time.

    Cyclic reduction: eliminating the even unknowns leaves such a system of half the size. It needs
    no pivoting, since a spline's system is diagonally dominant.
    """
    size = rhs.shape[-2]
    if size <= 1:
        return rhs
    rows = [row if size % 2 else _pad_time(row, 0, 1) for row in (lower, upper, rhs)]
    even_lower, even_upper, even_rhs = (row[..., ::2, :] for row in rows)
    lower, upper, rhs = (row[..., 1::2, :] for row in rows)
    scale = 1 / (1 - lower * even_upper[..., :-1, :] - upper * even_lower[..., 1:, :])
    odd = _solve_tridiagonal(
        -scale * lower * even_lower[..., :-1, :],
        -scale * upper * even_upper[..., 1:, :],
        scale * (rhs - lower * even_rhs[..., :-1, :] - upper * even_rhs[..., 1:, :]),
    )
    odd = _pad_time(odd, 1, 1)
    even = even_rhs - even_lower * odd[..., :-1, :] - even_upper * odd[..., 1:, :]
    return torch.stack([even, odd[..., 1:, :]], -2).flatten(-3, -2)[..., :size, :]


def _pad_time(x: Tensor, before: int, after: int) -> Tensor:
    return pad(x, (0, 0, before, after))


def _check_series(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"x must be a floating-point tensor, not {kind}. Pass torch.as_tensor(x).float()."
        )
    if x.dim() < 2:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must be (..., time, channels). "
            "For one channel, pass x[:, None]."
        )


def _checked(x: Tensor, t: Times) -> tuple[Tensor, Tensor]:
    """x in at least single precision, and its times as (..., time, 1), which keep their own."""
    _check_series(x)
    length = x.shape[-2]
    if length < 2:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but a path through (..., time, channels) "
            "needs at least two times."
        )
    if x.isinf().any():
        raise ValueError("x holds an infinite value. Mark what is missing with NaN.")
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if t is None:
        return x, torch.arange(length, dtype=x.dtype, device=x.device)[:, None]
    if not isinstance(t, Tensor) or not t.is_floating_point():
        t = torch.as_tensor(t, dtype=torch.float64)
    if t.shape not in ((length,), x.shape[:-1]):
        raise ValueError(
            f"t has shape {tuple(t.shape)}, but the path has {length} knots. It must be "
            f"({length},), or {tuple(x.shape[:-1])} if each series has its own times."
        )
    is_padding = pad(t.diff() == 0, (1, 0)) & (t == t[..., -1:]) & (t.dim() > 1)
    is_wrong = ~t.isfinite() | (pad(t.diff() <= 0, (1, 0)) & ~is_padding)
    if is_wrong.any():
        raise _disorder(t, *is_wrong.nonzero()[0].tolist())
    if t.dim() > 1:
        x = x.masked_fill(is_padding.to(x.device)[..., None], torch.nan)
    if x.device.type == "mps":  # It has no float64.
        t = (t - t[..., :1]).float()
    return x, t.to(x.device, torch.promote_types(t.dtype, x.dtype))[..., None]


def _disorder(t: Tensor, *place: int) -> ValueError:
    *row, i = place
    places = [place, (*row, i - 1)] if i else [place]
    found = " and ".join(f"t{list(at)} is {t[at].item()}" for at in places)
    if not row:
        return ValueError(f"t must be finite and strictly increasing, but {found}.")
    return ValueError(
        f"t must be finite and strictly increasing, but in row {', '.join(map(str, row))}, "
        f"{found}. Only a row's last time may repeat, to pad a short series."
    )
