"""The forecaster's model: its parts, their loss, their weights and their calibration."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor, nn

from fastsde.estimators.common import options
from fastsde.estimators.common.calibration import LEVELS, Calibration, Groupings, earned_share
from fastsde.estimators.common.networks import Head
from fastsde.estimators.common.windowed import MOST_INPUT, WindowedSDE, at_times
from fastsde.estimators.forecasting.autoregression import Autoregression
from fastsde.estimators.forecasting.exogenous import Exogenous
from fastsde.estimators.forecasting.structural import Structural
from fastsde.estimators.forecasting.windows import History, ScoredWindows

# Enough to estimate the size of errors.
_SAMPLE_WINDOWS = 4096
# Calm and lively windows are calibrated apart. The bounds are shares of the usual spread.
_LIVELINESS = np.array([0.001, 0.01, 0.03, 0.1, 0.3, 1.5, 5])
# With fewer held-out forecasts that do not overlap, the intervals come from a backtest.
_ENOUGH_FORECASTS = 50
# The shares of each series at which the backtest fits the linear part again.
_BACKTEST_CUTS = np.linspace(0.5, 1, 9)
# The log-odds, before any error is seen, of the structural forecast alone over the other alone.
_STRUCTURAL_LEAD = 3
_MANY_CASES = 200
# Series with few and with many readings are calibrated apart too.
_LENGTHS = np.array([8, 16, 32, 64, 128])
# The sizes of errors in structural standard deviations, and how many cases that belief is worth.
_USUAL_SIZES, _USUAL_CASES = stats.t.ppf(0.5 + 0.4999 * LEVELS, 6) * 0.9, 30


class Moments(NamedTuple):
    """Each is (forecasts, channels)."""

    linear: np.ndarray
    # The mean and standard deviation of what the sample paths add to it.
    correction: np.ndarray
    spread: np.ndarray
    # The standard deviation of the window's own values.
    movement: np.ndarray
    # The structural forecast, its standard deviation and its count of readings, or NaN.
    structural: np.ndarray
    doubt: np.ndarray
    length: np.ndarray


class Trial(NamedTuple):
    """Forecasts of rows that were not learned from."""

    moments: Moments
    truth: np.ndarray
    lead: np.ndarray
    row: np.ndarray


class ForecastPaths(WindowedSDE):
    _saved: ClassVar[dict[str, Any]] = WindowedSDE._saved | {
        "autoregression": Autoregression,
        "structural": Structural,
        "exogenous": Exogenous.of,
        "calibration": Calibration,
        **dict.fromkeys(("steps", "usual_spread", "is_backtested")),
    }

    def _learn(
        self, training: ScoredWindows, validation: ScoredWindows | None, is_trial: bool
    ) -> None:
        self._autoregression = Autoregression.fit(training, self._levels())
        self._usual_spread, self._share = self._autoregression.usual_spread, 0.0
        self._train(training, None if is_trial else validation)
        history, trial, self._is_backtested = training.history, None, True
        zero = -self._encoder.mean / self._encoder.scale
        self._structural = Structural.fit(history.readings, zero)
        if validation:
            windows = self._sample(validation)
            window, lead, row = windows.answers()
            moments = self._moments(windows.history, windows.origins, window, lead)
            if not np.isfinite(moments[:3]).all():
                raise ValueError("The sample paths blew up. Lower horizon or learning_rate.")
            trial = Trial(moments, windows.history.readings.values[row], lead, row)
            seen, unit = ~np.isnan(trial.truth), self._uncertainty(moments, lead)[0]
            errors, corrections = (trial.truth - moments.linear) / unit, moments.correction / unit
            stretch = np.broadcast_to(row[:, None] // self._steps, seen.shape)
            self._share = earned_share(errors[seen], corrections[seen], stretch[seen])
        # A backtest covers more series and times, but cannot judge the network.
        is_ample = validation and validation.is_target.sum() >= _ENOUGH_FORECASTS * self._steps
        is_given = validation and validation.history is not history
        self._is_backtested = not (is_ample and (self._share or is_given))
        if self._is_backtested:
            trial = self._backtest(history) or trial
        self._calibration = Calibration([], _USUAL_SIZES, 1000)
        if trial:
            self._weigh_and_calibrate(trial)

    def _learn_from_all(self, windows: Any, is_trial: bool) -> None:
        self._autoregression = Autoregression.fit(windows, self._levels())
        if is_trial:
            self._train(windows, None)

    def _weigh_and_calibrate(self, trial: Trial) -> None:
        moments, truth, lead, row = trial
        unit, groupings = self._uncertainty(moments, lead)
        # Overlapping forecasts err alike.
        values = np.isfinite(truth[np.unique(row, return_index=True)[1]]).sum(0)
        cases = values / math.sqrt(self._steps)
        weights = np.linspace(0, 1, 21)
        errors = (np.abs(truth - self._mean(moments, each)) for each in weights)
        # A mean must allow for rare jumps, but it takes many cases to judge by their squares.
        steady, is_rich = moments.movement + self._usual_spread, cases >= _MANY_CASES
        each_loss = (np.where(is_rich, (e / steady) ** 2, np.log1p(e / unit)) for e in errors)
        losses = np.array([np.nansum(loss, 0) for loss in each_loss]) + 1e-12
        beliefs = special.softmax(_STRUCTURAL_LEAD * weights[:, None] - cases * np.log(losses), 0)
        self._structural = self._structural._replace(weight=weights @ beliefs)
        errors = (truth - self._mean(moments)) / self._uncertainty(moments, lead)[0]
        found = Calibration.fit(errors, groupings, values.sum(), cases.sum())
        # Few errors say less than experience does.
        trust = cases.sum() / (cases.sum() + _USUAL_CASES)
        sizes = found.sizes**trust * _USUAL_SIZES ** (1 - trust)
        self._calibration = found._replace(sizes=sizes, values=max(found.values, 1000))

    def _sample(self, windows: ScoredWindows) -> ScoredWindows:
        """Some windows, from as many stretches of series as the structural forecast can afford."""
        readings, origins = windows.history.readings, windows.origins
        stretches = self._structural.stretches(readings, origins)
        work = min(self._structural.reach, readings.time.max() + 1) ** 2 * readings.seen.shape[1]
        distinct = np.unique(stretches)
        chosen = np.linspace(0, len(distinct) - 1, np.clip(2**23 // int(work), 3, 512)).astype(int)
        most = np.clip(2**17 // self._steps, 16, _SAMPLE_WINDOWS)
        return windows._replace(origins=origins[np.isin(stretches, distinct[chosen])]).some(most)

    def _backtest(self, history: History) -> Trial | None:
        """Forecasts through each series' second half, by linear parts fitted to earlier rows."""
        readings = history.readings
        rows = np.arange(len(readings))
        progress = (rows + 1 - readings.first) / (readings.last + 1 - readings.first)
        block = np.searchsorted(_BACKTEST_CUTS, progress)
        if not (later := self._windows(history, block > 0)):
            return None
        # A forecast from the last row before a cut has not seen past it either.
        later = later._replace(origins=later.origins[block[later.origins + 1] > 0])
        if not len(later.origins):
            return None
        later = self._sample(later)
        window, lead, row = later.answers()
        linear, movement = np.full((2, len(row), readings.seen.shape[1]), np.nan)
        cuts = block[later.origins + 1][window]
        for cut in np.unique(cuts):
            if not (earlier := self._windows(history, block < cut)):
                return None
            fitted, part = Autoregression.fit(earlier, self._levels()), cuts == cut
            some, which = np.unique(window[part], return_inverse=True)
            where = later.origins[some], which, lead[part]
            linear[part], movement[part] = self._linear(fitted, history, *where)
        structural = self._structural.forecast(readings, later.origins[window], lead)
        moments = Moments(linear, 0 * linear, 0 * linear, movement, *structural)
        return Trial(moments, readings.values[row], lead, row)

    def _mean(self, moments: Moments, weight: float | None = None) -> np.ndarray:
        shared = moments.linear + self._share * moments.correction
        if not self._structural:
            return shared
        weights = self._structural.weight if weight is None else weight
        return shared + weights * np.nan_to_num(moments.structural - shared)

    def _windows(self, history: History, is_target: np.ndarray) -> ScoredWindows | None:
        return ScoredWindows.find(history, is_target, self.window_length, self._steps)

    def _levels(self) -> np.ndarray:
        return self._range.clip(-MOST_INPUT, MOST_INPUT)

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
        linear, movement = self._linear(self._autoregression, history, origins, window, lead)
        seen = history.readings.seen[row]
        rest = self._tensor(np.where(seen, history.readings.values[row] - linear, 0))
        a, b = at_times(self._corrections(history, origins, 2, generator), window, lead)
        score = ((a - rest).abs() + (b - rest).abs() - (a - b).abs()) / 2
        score = score * self._tensor(seen / (movement + self._usual_spread))
        crps = score.sum() / int(seen.sum())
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
        moments = Moments(*np.full((7, len(window), history.readings.seen.shape[1]), np.nan))
        for start in range(0, len(origins), size):
            some = origins[start : start + size]
            part = slice(*np.searchsorted(window, [start, start + size]))
            where = window[part] - start, lead[part]
            paths = self._corrections(history, some, self.n_paths, generator)
            ahead = at_times(paths, *where).cpu().double().numpy()
            moments.correction[part], moments.spread[part] = ahead.mean(0), ahead.std(0, ddof=1)
            linear = self._linear(self._autoregression, history, some, *where)
            moments.linear[part], moments.movement[part] = linear
        if not self._structural:
            return moments
        structural = self._structural.forecast(history.readings, origins[window], lead)
        return Moments(*moments[:4], *structural)

    def _uncertainty(self, moments: Moments, lead: np.ndarray) -> tuple[np.ndarray, Groupings]:
        """What errors are measured in, and the groups that are calibrated apart."""
        channels, leads = moments.linear.shape[1], np.rint(lead[:, None]).clip(1, self._steps)
        liveliness = np.searchsorted(_LIVELINESS, moments.movement / self._usual_spread)
        groupings = [
            (liveliness, len(_LIVELINESS) + 1),
            (np.arange(channels), channels),
            (leads.astype(int) - 1, self._steps),
            (np.searchsorted(_LENGTHS, np.nan_to_num(moments.length)), len(_LENGTHS) + 1),
        ]
        # Forecasters from files of formats 1 and 2 have no structural part.
        if not (self._structural or self._is_backtested):
            return moments.spread, groupings
        # A few readings leave their own scale in doubt, and say little of what lies far ahead.
        widening = stats.t.ppf(0.95, moments.length - 1) / stats.norm.ppf(0.95)
        doubt = moments.doubt * widening * (1 + leads / moments.length)
        is_known = doubt > 1e-9 * self._usual_spread
        doubt = np.where(is_known, doubt, self._unit(moments.movement))
        if self._is_backtested:
            return doubt, groupings
        # On held-out rows the paths' spread can be judged too. It counts where they lead.
        weight = np.minimum(2 * self._structural.weight, 1)
        return doubt**weight * moments.spread.clip(1e-30) ** (1 - weight), groupings

    def _check_options(self) -> None:
        super()._check_options()
        options.check({"n_paths": self.n_paths}, n_paths=options.integer(2, 100_000))
