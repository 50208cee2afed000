"""Fills the gaps in series."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sktime.transformations.base import BaseTransformer
from torch import Tensor, nn

from fastsde.estimators.common import frames
from fastsde.estimators.common.calibration import earned_share
from fastsde.estimators.common.networks import Head
from fastsde.estimators.common.randomness import next_seed
from fastsde.estimators.common.readings import TOLERANCE, Neighbour, Readings, between, ranges
from fastsde.estimators.common.windowed import MOST_INPUT, WindowedSDE, at_times

# How many numbers of each kind the head gives `_blend` for a value.
_OUTPUTS = (3, 1, 1, 2, 1)
# Little data is shown this many times in an epoch, with other values hidden each time.
_LEAST_WINDOWS = 128
_MOST_HIDDEN = 0.5
_MARGIN = 8
# In units of the usual error.
_OUTLIER = 10.0
# What the trained network is judged on.
_JUDGED_WINDOWS, _JUDGED_PATHS = 512, 4


class ScoredWindows(NamedTuple):
    """Windows that begin at the rows `origins`, and are scored on the targets in them."""

    readings: Readings
    is_target: np.ndarray
    origins: np.ndarray
    # For each row, the last row of a window that begins there.
    ends: np.ndarray


class Trial(NamedTuple):
    """For each hidden value: each path's guess, the straight line's, the truth and its row."""

    paths: Tensor
    lines: np.ndarray
    values: np.ndarray
    rows: np.ndarray


class NeuralSDEImputer(WindowedSDE, BaseTransformer):
    """Replaces NaN in one series or a panel, with unequal lengths and uneven time stamps.

    Two SDEs read `window_length` steps around a gap, one forwards and one backwards. A head turns
    their states into a correction of linear interpolation, averaged over `n_paths` sample paths.
    It learns by hiding observed values, so it needs no complete data. Observed values are kept.

    `horizon` is the solver's time for one window. The other options are NeuralSDEClassifier's.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from fastsde.estimators import NeuralSDEImputer
    >>> X = pd.Series([0, 1, np.nan, 3, 4], index=[0, 0.5, 1, 1.5, 2])
    >>> NeuralSDEImputer(random_state=0, max_epochs=1).fit_transform(X).round().tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0]
    """

    _tags: ClassVar[dict[str, Any]] = {
        "X_inner_mtype": frames.MTYPES,
        "fit_is_empty": False,
        "skip-inverse-transform": True,
        "transform-returns-same-time-index": True,
        "capability:missing_values:removes": True,
    }
    _saved: ClassVar[dict[str, Any]] = WindowedSDE._saved | {"unit": None}

    def _check_X_y(self, X: Any = None, y: Any = None, return_metadata: bool = False) -> Any:
        if not frames.is_timed(X):
            return super()._check_X_y(X, y, return_metadata)
        # sktime refuses times that are floats or unsorted. Panel checks these frames instead.
        frame = pd.DataFrame(X)
        frames.refuse_categories(frame)
        return (frame, None, {"given": X}, None, None) if return_metadata else (frame, *[None] * 3)

    def _convert_output(self, X: pd.DataFrame, metadata: Any, inverse: bool = False) -> Any:
        given = metadata.get("given") if metadata else None
        if given is None:
            return super()._convert_output(X, metadata, inverse)
        return X.iloc[:, 0].rename(given.name) if isinstance(given, pd.Series) else X

    def _fit(self, X: pd.DataFrame, y: None = None) -> Self:
        panel = frames.as_panel(X)
        self._start(panel)
        # Scattered rows stand for a series' gaps better than its end would.
        lots = np.random.default_rng(self._seed).permutation(len(X))
        held = self._held_out(panel, (lots + 1) / len(lots), self.validation_fraction)
        self._learn_scales(panel, held)
        readings = self._readings(panel)
        shown = np.where(held[:, None], np.nan, readings.values)
        kept = Readings(readings.series, readings.time, shown)
        # How far each channel strays from the line between its neighbours.
        row, channel = np.nonzero(kept.seen)
        strays = np.abs(kept.values[row, channel] - between(*kept.around(row, channel)))
        count = kept.seen.sum(0).clip(1)
        self._unit = (np.bincount(channel, strays, len(count)) / count).clip(1e-3)
        training = self._scored_windows(kept, ~held)
        validation = self._scored_windows(readings, held)
        if training is None:
            training, validation = self._scored_windows(readings, np.ones_like(held)), None
        assert training is not None
        self._train(training, validation)
        self._share = self._earned_share(validation) if validation else 0.0
        self._share = self._share if self.validation_fraction else 1.0
        return self

    @torch.no_grad()
    def _earned_share(self, windows: ScoredWindows) -> float:
        """How much of the correction to straight lines the held-out values bear out."""
        generator = torch.Generator().manual_seed(self._seed + 1)
        chosen = np.linspace(0, len(windows.origins) - 1, _JUDGED_WINDOWS).astype(int)
        starts = windows.origins[chosen]
        size = self._windows_at_once(self.window_length, sum(_OUTPUTS))
        found = []
        for some in np.split(starts, range(size, len(starts), size)):
            trial = self._trial(windows, some, min(self.n_paths, _JUDGED_PATHS), generator)
            correction = trial.paths.mean(0).cpu().numpy() - trial.lines
            found.append((trial.values - trial.lines, correction, trial.rows))
        return earned_share(*map(np.concatenate, zip(*found, strict=True)))

    @torch.no_grad()
    def _transform(self, X: pd.DataFrame, y: None = None) -> pd.DataFrame:
        generator, panel = self._ready(), frames.as_panel(X)
        readings = self._readings(panel)
        self._screen(panel, has_bare_times=panel.clock == "numbers")
        row, channel = np.nonzero(~readings.seen)
        # A window fills its middle half, or more of it at either end of a series.
        half, span = (self.window_length - 1) / 2, readings.time[readings.last[row]]
        start = (readings.time[row] // half - 0.5) * half
        start = np.floor(start.clip(0, np.maximum(span - 2 * half, 0)))
        is_first = np.diff([start, readings.series[row]], prepend=-1).any(0)
        window, first, start = is_first.cumsum() - 1, readings.first[row[is_first]], start[is_first]
        filled = readings.values.copy()
        size = self._windows_at_once(self.window_length, sum(_OUTPUTS))
        for low in range(0, len(first), size):
            windows = slice(low, low + size)
            part = slice(*np.searchsorted(window, [low, low + size]))
            gaps = window[part] - low, row[part], channel[part]
            paths = self._paths(
                readings, first[windows], start[windows], gaps, self.n_paths, generator
            )
            lines = between(*readings.around(*gaps[1:]))
            filled[gaps[1:]] = lines + self._share * (paths.mean(0).cpu().numpy() - lines)
        filled = (filled * self._encoder.scale + self._encoder.mean)[:, self._channel_order(X)]
        values = np.empty_like(filled)
        values[frames.sorting(X)] = np.where(np.isnan(panel.values), filled, panel.values)
        return pd.DataFrame(values, X.index, X.columns)

    def _scored_windows(self, readings: Readings, is_target: np.ndarray) -> ScoredWindows | None:
        rows, is_scored = np.arange(len(readings)), is_target & readings.seen.any(1)
        ends, count = readings.row_at(rows, self.window_length - 1), is_scored.cumsum()
        # Once a window reaches the end of a series, later ones add nothing.
        is_new = (rows == readings.first) | (np.roll(ends, 1) < readings.last)
        starts = rows[is_new & (count[ends] > count - is_scored)]
        if not len(starts):
            return None
        starts = starts.repeat(math.ceil(_LEAST_WINDOWS / len(starts)))
        return ScoredWindows(readings, is_target, starts, ends)

    def _trial(
        self, windows: ScoredWindows, starts: np.ndarray, n_paths: int, generator: torch.Generator
    ) -> Trial:
        """Hides values in the windows at `starts`, and restores them."""
        readings, is_target, _, ends = windows
        # Rows just outside a window are neighbours too, as they are in `transform`.
        first = np.maximum(starts - _MARGIN, readings.first[starts])
        window, row = ranges(first, np.minimum(ends[starts] + _MARGIN, readings.last[starts]) + 1)
        time, values = readings.time[row] - readings.time[first[window]], readings.values[row]
        rng = np.random.default_rng(next_seed(generator))
        hidden = _hide(window, time, values.shape[1], rng)
        shown = Readings(window, time, np.where(hidden, np.nan, values))
        is_scored = is_target[row] & (starts[window] <= row) & (row <= ends[starts[window]])
        scored = hidden & readings.seen[row] & is_scored[:, None]
        source, (row, channel) = row, np.nonzero(scored)
        gaps, start = (window[row], row, channel), readings.time[starts] - readings.time[first]
        paths = self._paths(shown, np.unique(shown.first), start, gaps, n_paths, generator)
        return Trial(paths, between(*shown.around(row, channel)), values[scored], source[row])

    def _loss(
        self, windows: ScoredWindows, starts: np.ndarray, generator: torch.Generator
    ) -> Tensor:
        trial = self._trial(windows, starts, 1, generator)
        errors = (trial.paths[0] - self._tensor(trial.values)) / self._unit.mean()
        # Squared, but for outliers.
        losses = 2 * nn.functional.huber_loss(
            errors, torch.zeros_like(errors), reduction="sum", delta=_OUTLIER
        )
        return losses / max(len(errors), 1)

    def _make_network(self) -> nn.ModuleDict:
        channels, width = len(self._encoder.mean), self.hidden_channels
        head = Head(2 * width, sum(_OUTPUTS) * channels, self.dropout)
        # Training starts from linear interpolation.
        with torch.no_grad():
            for parameter in head.last.parameters():
                parameter.zero_()
        layers = {name: self._make_sde(2 * channels) for name in ("forwards", "backwards")}
        return nn.ModuleDict({**layers, "row": nn.Linear(4 * channels, 2 * width), "head": head})

    def _paths(
        self,
        readings: Readings,
        first: np.ndarray,
        start: np.ndarray,
        gaps: tuple[np.ndarray, np.ndarray, np.ndarray],
        n_paths: int,
        generator: torch.Generator | None,
    ) -> Tensor:
        """(paths, gaps), for gaps given by window, row and channel.

        Each window begins `start` steps after the row `first`.
        """
        window, row, channel = gaps
        offsets = start[:, None] + np.arange(self.window_length)
        levels, staleness = readings.resample(first, offsets, readings.last[first])
        x = self._tensor(np.concatenate([self._familiar(levels), staleness], -1))
        forwards = self._solve("forwards", x, n_paths, generator)
        backwards = self._solve("backwards", x.flip(1), n_paths, generator).flip(2)

        rows, where, inverse = np.unique(row, return_index=True, return_inverse=True)
        place = readings.time[rows] - start[window[where]]
        z = at_times(torch.cat([forwards, backwards], -1), window[where], place).asinh()
        # What the other channels did at this very time says most about what this one did.
        channels = np.arange(readings.values.shape[1])
        sides = readings.around(rows[:, None], channels)
        line, doubt = between(*sides), self._doubt(sides, channels)
        surprise = np.nan_to_num((readings.values[rows] - line) / doubt)
        surprise = surprise.clip(-MOST_INPUT, MOST_INPUT)
        own = [self._familiar(line), surprise, readings.seen[rows], np.log(doubt / self._unit)]
        z = z + self.network_["row"](self._tensor(np.concatenate(own, -1)))
        outputs = self.network_["head"](z, generator)
        outputs = outputs.unflatten(-1, (-1, sum(_OUTPUTS))).flatten(1, 2)
        index = torch.as_tensor(inverse * len(channels) + channel, device=z.device)
        neighbours = readings.around(row, channel, depth=2)
        return self._blend(outputs.index_select(1, index), neighbours, channel)

    def _doubt(self, sides: list[Neighbour], channel: np.ndarray) -> np.ndarray:
        """The likely error of the line between two neighbours, were the channel a random walk."""
        closeness = sum(1 / (side.distance + 0.1) for side in sides)
        return (1 + closeness / (2 * self._unit[channel] ** 2)) ** -0.5

    def _blend(self, outputs: Tensor, neighbours: list[Neighbour], channel: np.ndarray) -> Tensor:
        """A weighted mean of the two nearest observations and a level, plus a parabola."""
        # (neighbours, gaps)
        values, distances = map(np.stack, zip(*neighbours, strict=True))
        exists, unit = np.isfinite(distances), self._unit[channel]
        # What lies past the training data's range is not drawn back towards the level.
        line = between(*neighbours[:2])
        excess = self._tensor(line - line.clip(*self._range[:, channel]))
        # Kept apart, since rows may share a time.
        times = np.minimum(distances, 1e9) * np.c_[[-1, 1, -1, 1]]
        times += TOLERANCE * np.c_[[-1, 1, -2, 2]]
        bends = np.tanh(_quadratic_terms(times, values)) * (exists[2:] & exists[0] & exists[1])

        logits, level, shift, curved, fading = outputs.mT.contiguous().split(_OUTPUTS, 1)
        near = logits[:, :2] - self._tensor(np.log(np.abs(times[:2]))) * (1 + fading.tanh())
        near = near + self._tensor(np.where(exists[:2], 0, -np.inf))
        # The level matters at first only where a channel is rough, or far from any observation.
        far = logits[:, 2:] + self._tensor(2 * np.log(unit) - 3)
        doubt = self._tensor(self._doubt(neighbours[:2], channel))
        weights = torch.cat([near, far], 1).softmax(1)
        mean = (weights[:, :2] * self._tensor(values[:2])).sum(1)
        mean = mean + weights[:, 2] * (level[:, 0] + excess)
        return mean + shift[:, 0] * doubt + (curved * self._tensor(bends)).sum(1)

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._is_fitted = True


def _quadratic_terms(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What the third or the fourth point adds, at time 0, to the line through the first two."""
    slope = (values[1] - values[0]) / (times[1] - times[0])
    outer = (values[2:] - values[:2]) / (times[2:] - times[:2])
    return (outer - slope) / (times[2:] - times[1::-1]) * (times[0] * times[1])


def _hide(
    window: np.ndarray, time: np.ndarray, channels: int, rng: np.random.Generator
) -> np.ndarray:
    """(rows, channels). A window loses single values, whole rows, or a stretch of each channel."""
    count = window[-1] + 1
    kind, rate = rng.integers(3, size=count), rng.uniform(0.05, _MOST_HIDDEN, count)
    lots = rng.random((len(window), channels))
    place = time / (time[np.searchsorted(window, window, "right") - 1] + 1)
    stretch = 2 * ((place[:, None] + rng.random((count, channels))[window]) % 1)
    return np.choose(kind[window, None], [lots, lots[:, :1], stretch]) < rate[window, None]
