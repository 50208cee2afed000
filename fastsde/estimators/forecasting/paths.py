"""The forecaster's model: its sample paths, their loss, and their calibration."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsde.estimators.common import options
from fastsde.estimators.common.calibration import Calibration, Groupings, earned_share
from fastsde.estimators.common.networks import Head
from fastsde.estimators.common.windowed import MOST_INPUT, WindowedSDE, at_times
from fastsde.estimators.forecasting.autoregression import Autoregression
from fastsde.estimators.forecasting.exogenous import Exogenous
from fastsde.estimators.forecasting.windows import History, ScoredWindows

# Enough to estimate the size of errors.
_SAMPLE_WINDOWS = 512
# Calm and lively windows are calibrated apart. The bounds are shares of the usual spread.
_LIVELINESS = np.array([0.001, 0.01, 0.03, 0.1, 0.3, 1.5, 5])
# With fewer held-out forecasts that do not overlap, the intervals come from a backtest.
_ENOUGH_FORECASTS = 50
# The shares of each series at which the backtest fits the linear part again.
_BACKTEST_CUTS = np.linspace(0.5, 1, 9)


class Moments(NamedTuple):
    """Each is (forecasts, channels)."""

    linear: np.ndarray
    # The mean and standard deviation of what the sample paths add to it.
    correction: np.ndarray
    spread: np.ndarray
    # The standard deviation of the window's own values.
    movement: np.ndarray


class ForecastPaths(WindowedSDE):
    _steps: int
    # What holds for a model that was saved or pickled without them.
    _coupling: np.ndarray | None = None
    _exogenous: Exogenous | None = None
    _is_backtested = False

    def _learn(self, training: ScoredWindows, validation: ScoredWindows | None) -> None:
        self._fit_linear(training)
        self._train(
            (functools.partial(self._loss, training), training.origins),
            validation and (functools.partial(self._loss, validation), validation.origins),
        )
        windows = (validation or training).some(_SAMPLE_WINDOWS)
        window, lead, row = windows.answers()
        moments = self._moments(windows.history, windows.origins, window, lead)
        if not np.isfinite(moments).all():
            raise ValueError("The sample paths blew up. Lower horizon or learning_rate.")
        errors = windows.history.readings.values[row] - moments.linear
        self._is_backtested = False
        if validation:
            seen = ~np.isnan(errors)
            stretch = np.broadcast_to(row[:, None] // self._steps, seen.shape)
            self._share = earned_share(errors[seen], moments.correction[seen], stretch[seen])
        errors -= self._share * moments.correction

        if validation and validation.history is training.history:
            everything = training.is_target | validation.is_target
            is_scarce = validation.is_target.sum() < _ENOUGH_FORECASTS * self._steps
            if is_scarce and (backtest := self._backtest(training.history)):
                self._is_backtested, (errors, lead, row, moments) = True, backtest
            # The latest rows say most about the next ones.
            self._fit_linear(self._windows(training.history, everything) or training, rescale=False)
        spread, groupings = self._uncertainty(moments, lead)
        values = int(windows.history.readings.seen[np.unique(row)].sum())
        # Neighbouring windows are alike in liveliness, and predict the same values.
        repeats = [np.isfinite(errors).sum() / values]
        self._calibration = Calibration.fit(
            errors / np.maximum(spread, 1e-30), groupings, values, validation is not None, repeats
        )

    def _backtest(
        self, history: History
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Moments] | None:
        """Errors of the linear part when fitted to earlier rows alone, with leads and rows."""
        readings, found = history.readings, []
        rows = np.arange(len(readings))
        progress = (rows + 1 - readings.first) / (readings.last + 1 - readings.first)
        block = np.searchsorted(_BACKTEST_CUTS, progress)
        for cut in range(1, len(_BACKTEST_CUTS)):
            earlier, later = (self._windows(history, part) for part in (block < cut, block >= cut))
            if not earlier or not later:
                continue
            # A forecast from the last row before the cut has not seen past it either.
            origins = later.origins[block[later.origins + 1] == cut]
            if len(origins):
                later = later._replace(origins=origins).some(_SAMPLE_WINDOWS // 4)
                window, lead, row = later.answers()
                linear = Autoregression.fit(earlier, self._levels())
                forecast, movement = self._linear(linear, history, later.origins, window, lead)
                found.append((readings.values[row] - forecast, lead, row, movement))
        if not found:
            return None
        errors, lead, row, movement = map(np.concatenate, zip(*found, strict=True))
        unused = np.zeros_like(errors)
        return errors, lead, row, Moments(unused, unused, unused, movement)

    def _windows(self, history: History, is_target: np.ndarray) -> ScoredWindows | None:
        return ScoredWindows.find(history, is_target, self.window_length, self._steps)

    def _levels(self) -> np.ndarray:
        return self._range.clip(-MOST_INPUT, MOST_INPUT)

    def _fit_linear(self, windows: ScoredWindows, rescale: bool = True) -> None:
        self._autoregression, self._coupling, spread = Autoregression.fit(windows, self._levels())
        if rescale:
            self._usual_spread: np.ndarray = spread

    def _linear_part(self) -> Autoregression:
        return Autoregression(self._autoregression, self._coupling, self._usual_spread)

    def _linear(
        self,
        linear: Autoregression,
        history: History,
        origins: np.ndarray,
        window: np.ndarray,
        lead: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Its forecast at `lead` after each origins[window], and that window's movement."""
        past = history.past(origins, self.window_length)[0]
        driving = history.driving(origins, self.window_length, 0)
        changes = torch.from_numpy(linear.changes(past, driving, self._levels()))
        forecast = past[window, -1] + at_times(changes[None], window, lead)[0].numpy()
        return forecast, past.std(1)[window]

    def _make_network(self) -> nn.ModuleDict:
        channels = len(self._encoder.mean)
        head = Head(self.hidden_channels, channels, self.dropout)
        # Training starts near the linear forecast.
        with torch.no_grad():
            head.last.weight *= 0.1
            head.last.bias.zero_()
        drivers = len(self._exogenous.effects) if self._exogenous else 0
        return nn.ModuleDict({"sde": self._make_sde(3 * channels + 1 + drivers), "head": head})

    def _corrections(
        self, history: History, origins: np.ndarray, n_paths: int, generator: torch.Generator | None
    ) -> Tensor:
        """What each sample path adds to the linear part: (paths, windows, steps + 1, channels)."""
        past, staleness = history.past(origins, self.window_length)
        unit = self._unit(past.std(1))
        changes = (past - past[:, -1:]) / unit[:, None]
        parts = [changes, staleness, self._familiar(past), np.ones_like(past[..., :1])]
        own = np.pad(np.concatenate(parts, -1), ((0, 0), (0, self._steps), (0, 0)))
        driving = history.driving(origins, self.window_length, self._steps)
        x = self._tensor(np.concatenate([own, driving.clip(-MOST_INPUT, MOST_INPUT)], -1))
        z = self._solve("sde", x, n_paths, generator)[:, :, self.window_length - 1 :]
        # asinh keeps one path that strays far from ruling the mean.
        return self.network_["head"](z.asinh(), generator) * self._tensor(unit)[:, None]

    def _unit(self, movement: np.ndarray) -> np.ndarray:
        """Each window has its own, so that small and large series can share the model."""
        usual = self._usual_spread
        return movement + np.where(movement > 1e-9 * usual, np.minimum(usual, 10 * movement), usual)

    def _loss(
        self, windows: ScoredWindows, origins: np.ndarray, generator: torch.Generator
    ) -> Tensor:
        """The CRPS from two paths, which is least where their spread is right."""
        history = windows.history
        window, lead, row = windows._replace(origins=origins).answers()
        linear, movement = self._linear(self._linear_part(), history, origins, window, lead)
        seen = history.readings.seen[row]
        rest = self._tensor(np.where(seen, history.readings.values[row] - linear, 0))
        a, b = at_times(self._corrections(history, origins, 2, generator), window, lead)
        score = ((a - rest).abs() + (b - rest).abs() - (a - b).abs()) / 2
        crps = (score * self._tensor(seen / (movement + self._usual_spread))).sum() / int(
            seen.sum()
        )
        # The CRPS all but ignores rare jumps, which the mean must allow for. The product of two
        # paths' errors estimates the mean's squared error, and is floored because it is noisy.
        weight = self._tensor(seen / self._usual_spread.mean() / math.sqrt(seen.sum()))
        a, b = (a - rest) * weight, (b - rest) * weight
        squared = torch.maximum((a * b).sum(), (a + b).square().sum() / 12)
        return crps + (squared + 1e-12).sqrt() / 2

    @torch.no_grad()
    def _moments(
        self, history: History, origins: np.ndarray, window: np.ndarray, lead: np.ndarray
    ) -> Moments:
        """At `lead` after each origins[window]."""
        generator = self._ready()
        size = self._windows_at_once(self.window_length + self._steps, 1)
        moments = Moments(*np.empty((4, len(window), history.readings.values.shape[1])))
        for start in range(0, len(origins), size):
            some = origins[start : start + size]
            part = slice(*np.searchsorted(window, [start, start + size]))
            where = window[part] - start, lead[part]
            paths = self._corrections(history, some, self.n_paths, generator)
            ahead = at_times(paths, *where).cpu().double().numpy()
            moments.correction[part], moments.spread[part] = ahead.mean(0), ahead.std(0, ddof=1)
            linear = self._linear(self._linear_part(), history, some, *where)
            moments.linear[part], moments.movement[part] = linear
        return moments

    def _uncertainty(self, moments: Moments, lead: np.ndarray) -> tuple[np.ndarray, Groupings]:
        """What errors are measured in, and the groups that are calibrated apart."""
        channels = moments.linear.shape[1]
        groupings = [
            (
                np.searchsorted(_LIVELINESS, moments.movement / self._usual_spread),
                len(_LIVELINESS) + 1,
            ),
            (np.arange(channels), channels),
            (np.rint(lead[:, None]).clip(1, self._steps).astype(int) - 1, self._steps),
        ]
        # The paths were trained on the rows of a backtest, so their spread says nothing there.
        return self._unit(moments.movement) if self._is_backtested else moments.spread, groupings

    def _check_options(self) -> None:
        super()._check_options()
        options.check({"n_paths": self.n_paths}, n_paths=options.integer(2, 100_000))
