"""From a panel to a control path, with scales taken from the training data."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastsde
from fastsde.estimators.common import stamps
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.screening import tamed

INTERPOLATIONS = ("hermite", "natural", "linear", "causal")
# How many times longer than the longest training series a series may be.
MAX_STRETCH = 100
# In standard deviations. Keeps a wild reading finite in float32.
_MAX_VALUE = 1e6
# A series this many times as long as the median one must leave that so many grid points.
_USUAL_STRETCH, _FEWEST_POINTS = 10, 8
# The most grid points for each row, where the grid is to hold every time exactly.
_SPARSEST = 8
# In grid spacings. After a shorter interval, a cubic would swing far across the next.
_CLOSEST = 1 / 16


class Paths(NamedTuple):
    # (series, steps, 4 * path channels), and ([series,] steps + 1): a model's arguments.
    coeffs: Tensor
    times: Tensor
    # (series,): where in `times` each series' last observation has taken effect.
    ends: Tensor


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Each grid point drives the solver step that starts at it, so n points make n steps."""

    channels: list[Hashable] | None
    clock: str
    mean: np.ndarray
    scale: np.ndarray
    # The distance between grid points, in the data's time and in the solver's.
    spacing: float
    dt: float
    # Grid points in the longest training series.
    points: int
    interpolation: str
    intensity: bool
    # Whether series keep their own time stamps. The spacing is then the longest step.
    own_times: bool = False

    @staticmethod
    def fit(
        panel: Panel,
        *,
        max_steps: int,
        horizon: float = 1.0,
        interpolation: str = "hermite",
        intensity: bool = False,
    ) -> "Encoder":
        """The longest series will take at most `max_steps` steps, from time 0 to `horizon`."""
        mean, scale = moments(tamed(panel.values))
        spacing, points = _even_grid(panel.elapsed, max_steps)
        return Encoder(
            panel.channels,
            panel.clock,
            mean,
            scale,
            spacing,
            horizon / points,
            points,
            interpolation,
            bool(intensity),
        )

    def at_full_resolution(self, panel: Panel, most_points: int) -> "Encoder":
        """With a grid that holds every time, or else has two points for each row of a series."""
        rows, (usual_rows, stretch) = int(np.bincount(panel.series).max()), _usual_series(panel)
        # One long series must not cost the others their detail.
        rows = max(rows, int(usual_rows * stretch)) if stretch > _USUAL_STRETCH else rows
        finest = min(_SPARSEST * rows, most_points)
        spacing, points = _even_grid(panel.elapsed, finest)
        if points == finest:
            spacing, points = _even_grid(panel.elapsed, min(2 * rows, most_points))
        return dataclasses.replace(self, spacing=spacing, points=points, dt=1 / points)

    def keeping_own_times(self, panel: Panel) -> "Encoder":
        """If each series has time stamps of its own, which the grid does not hold."""
        is_held = _is_whole(panel.elapsed / self.spacing)
        own_times = not is_held and stamps.are_own(panel.series, panel.elapsed)
        return dataclasses.replace(self, own_times=own_times)

    def deaf_to_flat_channels(self, panel: Panel) -> "Encoder":
        """A channel that never varied taught nothing, so its later values would only mislead.

        An infinite scale reads them as 0. A mean of NaN hides even that they were observed.
        """
        is_empty = np.isnan(panel.values).all(0)
        varies = np.fmax.reduce(panel.values) > np.fmin.reduce(panel.values)
        mean, scale = np.where(is_empty, np.nan, self.mean), np.where(varies, self.scale, np.inf)
        return dataclasses.replace(self, mean=mean, scale=scale)

    def refuse_squeezed(self, panel: Panel) -> None:
        """One long series, or one mistyped time, can leave the others a few grid points each."""
        rows, stretch = _usual_series(panel)
        points = round(self.points / stretch) + 1
        if stretch > _USUAL_STRETCH and points < min(rows / 2, _FEWEST_POINTS):
            raise ValueError(
                f"Series {panel.series_name(panel.elapsed.argmax())!r} lasts {stretch:,.0f} times "
                f"as long as the median one, whose {rows:g} rows would be averaged onto {points} "
                f"of the {self.points} grid points. Check that series' times, or cut it short."
            )

    @property
    def path_channels(self) -> int:
        """Time, the values, and their intensities if those are wanted."""
        return 1 + len(self.mean) * (1 + self.intensity)

    def encode(self, panel: Panel) -> Paths:
        if self.own_times:
            x, count, ends = self.on_own_times(panel, _CLOSEST, longest=1)
            coeffs, times = self._through(x, count)
            return Paths(coeffs, times.float(), ends)
        x, ends = self.on_grid(panel)
        return Paths(*self.path(x), ends)

    def on_own_times(self, panel: Panel, closest: float, longest: float = np.inf) -> stamps.Stamped:
        self.places(panel)  # It checks the times.
        time, values = panel.elapsed / self.spacing, self.scaled(panel)
        return stamps.on_own_times(
            panel.series, time, values, most_rows=self.points, closest=closest, longest=longest
        )

    def scaled(self, panel: Panel) -> np.ndarray:
        """(rows, channels): standardised, and in the order of training."""
        return ((self._in_order(panel) - self.mean) / self.scale).clip(-_MAX_VALUE, _MAX_VALUE)

    def on_grid(self, panel: Panel, least_points: int | None = None) -> tuple[Tensor, Tensor]:
        """Scaled values (series, points, channels) with NaN, and each series' count of points.

        A reading goes to the nearest grid point, and readings that share one are averaged.
        """
        values = self.scaled(panel)
        place = self.places(panel)
        ends = place[panel.lasts] + 1
        shape = len(panel), max(least_points or self.points, ends.max())
        cells = panel.series * shape[1] + place
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        x = np.full((shape[0] * shape[1], values.shape[1]), np.nan, np.float32)
        x[cells[firsts]] = stamps.averaged(values, firsts)
        return torch.from_numpy(x).unflatten(0, shape), torch.from_numpy(ends)

    def path(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Cubic coefficients and times, for values laid out as `on_grid` gives them."""
        x = torch.nn.functional.pad(x, (0, 0, 0, 1), value=torch.nan)
        return self._through(x, torch.arange(x.shape[1], dtype=x.dtype, device=x.device))

    def _through(self, x: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """`count` has the times in spacings, for all series or for each."""
        # Spread like a standardised value.
        clock = ((count / self.points - 0.5) * 12**0.5).to(x)
        parts = [clock.expand(len(x), -1)[..., None], x]
        if self.interpolation == "causal":
            parts[1] = fastsde.causal_fill(x)
        if self.intensity:
            parts.append(fastsde.observation_intensity(x) / self.points)
        x, times = torch.cat(parts, -1), count * self.dt
        if self.interpolation == "hermite":
            return fastsde.hermite_cubic_coefficients_with_backward_differences(x, times), times
        if self.interpolation == "natural":
            return fastsde.natural_cubic_coeffs(x, times), times
        x = fastsde.linear_interpolation_coeffs(x, times)
        widths = times.diff().to(x)[..., None] if count.dim() == 2 else self.dt
        slope = (x.diff(dim=1) / widths).nan_to_num(0)  # Padding has no width.
        flat = torch.zeros_like(slope)
        return torch.cat([x[:, :-1], slope, flat, flat], -1), times

    def check_clock(self, panel: Panel) -> None:
        if panel.clock != self.clock:
            raise ValueError(
                f"X has {panel.clock} for times, but the training data had {self.clock}. "
                "Give times in the same way."
            )

    def places(self, panel: Panel) -> np.ndarray:
        """The grid point of each row."""
        self.check_clock(panel)
        place = np.rint(panel.elapsed / self.spacing)
        if place.max() > MAX_STRETCH * self.points:
            raise ValueError(
                f"Series {panel.series[place.argmax()]} of X lasts {place.max() / self.points:.0f} "
                f"times as long as the longest training series, and the limit is {MAX_STRETCH}. "
                "Give times in the same unit, or cut the series."
            )
        return place.astype(np.int64)

    def ordered(self, panel: Panel) -> Panel:
        """With the channels, and their names, of training."""
        return dataclasses.replace(panel, values=self._in_order(panel), channels=self.channels)

    def _in_order(self, panel: Panel) -> np.ndarray:
        """Channels are matched by name where both sides have names, and otherwise by position."""
        numbers = list(range(len(self.mean)))
        if not self.channels and set(panel.channels or ()) == set(numbers):
            return dataclasses.replace(self, channels=[*numbers])._in_order(panel)
        if self.channels and panel.channels and self.channels != panel.channels:
            has_twins = len(set(self.channels)) < len(self.channels)
            if has_twins or sorted(map(repr, self.channels)) != sorted(map(repr, panel.channels)):
                raise ValueError(
                    f"X has the channels {panel.channels}, but the training data had "
                    f"{self.channels}. Pass those, with NaN for one that was not observed."
                )
            return panel.values[:, [panel.channels.index(name) for name in self.channels]]
        if panel.values.shape[1] != len(self.mean):
            raise ValueError(
                f"X has {panel.values.shape[1]} channels, but the training data had "
                f"{len(self.mean)}. An array's axes are (series, channels, time)."
            )
        return panel.values


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, ignoring NaN. A constant column's scale is 1."""
    observed = np.ma.masked_invalid(values)
    mean, scale = observed.mean(0).filled(0), observed.std(0).filled(0)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)


def _usual_series(panel: Panel) -> tuple[float, float]:
    """The median series' rows, and how many times as long the longest lasts."""
    spans = panel.elapsed[panel.lasts]
    usual = np.median(spans)
    return float(np.median(np.bincount(panel.series))), float(spans.max() / usual) if usual else 1


def _even_grid(elapsed: np.ndarray, max_points: int) -> tuple[float, int]:
    """The coarsest grid that holds every time, or else the finest that is allowed."""
    times = np.unique(elapsed)
    span = float(times[-1])
    if span == 0:
        return 1.0, 1
    intervals = max_points - 1
    for count in range(1, intervals):
        # A few stamps rule most counts out.
        if all(_is_whole(some * (count / span)) for some in (times[:16], times)):
            return span / count, count + 1
    return span / intervals, max_points


def _is_whole(places: np.ndarray) -> bool:
    return bool(np.abs(places - np.rint(places)).max() < 1e-3)
