"""Predicts how series go on."""

import copy
import functools
import math
import warnings
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from sktime.forecasting.base import BaseForecaster, ForecastingHorizon
from sktime.utils.validation.forecasting import check_fh
from torch import Tensor, nn

from fastsde.estimators import frames, options
from fastsde.estimators.cadence import Cadence, kind_of
from fastsde.estimators.calibration import Calibration, Groupings
from fastsde.estimators.networks import Head
from fastsde.estimators.panel import Panel
from fastsde.estimators.readings import TOLERANCE, Readings, ranges
from fastsde.estimators.windowed import MAX_WINDOW, WindowedSDE, at_times

# Enough to estimate the linear part, and the size of errors.
_SAMPLE_WINDOWS = 512
# Calm and lively windows are calibrated apart. The bounds are shares of the usual spread.
_LIVELINESS = np.array([0.001, 0.01, 0.03, 0.1, 0.3, 1.5, 5])


class Lessons(NamedTuple):
    """Windows that end at the rows `origins`, and which rows they are scored on."""

    readings: Readings
    origins: np.ndarray
    is_target: np.ndarray


class NeuralSDEForecaster(WindowedSDE, BaseForecaster):
    """Forecasts one series or a panel, with gaps, unequal lengths and uneven time stamps.

    One model serves all series. Its SDE runs through the last `window_length` steps and on into
    the future, where a head adds to a linear autoregression. The forecast is the mean of `n_paths`
    sample paths, and intervals are their spread, calibrated on held-out data.

    `horizon` is the solver's time for one window. The other options are NeuralSDEClassifier's.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from fastsde.estimators import NeuralSDEForecaster
    >>> y = pd.Series(np.arange(40.0) % 4, name="load")
    >>> forecaster = NeuralSDEForecaster(random_state=0, max_epochs=2).fit(y, fh=[1, 2])
    >>> forecaster.predict_interval(coverage=0.8).index.tolist()
    [40, 41]
    """

    _tags: ClassVar[dict[str, Any]] = {
        "y_inner_mtype": frames.MTYPES,
        "X_inner_mtype": frames.MTYPES,
        "capability:exogenous": False,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
        "requires-fh-in-fit": True,
    }

    __validation: Any = None
    _fh: Any

    def fit(self, y: Any, X: Any = None, fh: Any = None, *, validation: Any = None) -> Self:
        """Trains for steps up to the last of `fh`. `validation` replaces the held-out share."""
        # sktime's fit first clears every attribute that has no double underscore in its name.
        self.__validation = validation
        try:
            return super().fit(y, X, fh)
        finally:
            self.__validation = None

    def predict(self, fh: Any = None, X: Any = None) -> Any:
        """The mean of the sample paths at `fh`, in the type that y had."""
        self.check_is_fitted()
        if self._cadence.kind not in ("floats", "durations"):
            return super().predict(fh, X)
        # sktime would refuse to convert a result with such times.
        mean = self._predict(self._check_fh(fh), None)
        if self._y_metadata["mtype"] != "pd.Series":
            return mean
        return mean.iloc[:, 0].rename(self._converter_store_y.get("name"))

    def with_history(self, y: Any) -> Self:
        """A forecaster with the same weights, whose predictions carry on from the series in y."""
        self.check_is_fitted()
        other = self._copy()
        frame, other._y = other._check_X_y(y=y)[1], None
        other._update_y_X(frame)
        other._remember(frame)
        return other

    def update(self, y: Any, X: Any = None, update_params: bool = True) -> Self:
        """Takes in later rows of the series. If they are refused, nothing changes."""
        before = vars(self._copy())
        try:
            return super().update(y, X, update_params)
        except Exception:
            self.__dict__.update(before)
            raise

    def _check_X_y(self, X: Any = None, y: Any = None, **kwargs: Any) -> Any:
        if not frames.is_timed(y):
            return super()._check_X_y(X, y, **kwargs)
        if not y.size:
            raise ValueError("y is empty. It needs at least one time and one channel.")
        kind_of(frames.times(y))
        y = y.iloc[frames.sorting(y)] if not y.index.is_monotonic_increasing else y
        # sktime refuses times that are floats or repeated, so it checks a stand-in.
        stand_in = y.set_axis(frames.with_times(y.index, np.arange(len(y))))
        if y.index.nlevels > 1:
            stand_in = pd.DataFrame(stand_in)
        X, frame, *schemas = super()._check_X_y(X, stand_in, **kwargs)
        return X, frame.set_axis(y.index), *schemas

    def _set_cutoff_from_y(self, y: pd.DataFrame) -> None:
        times = frames.times(y)
        if kind_of(times) in ("floats", "durations"):
            self._set_cutoff(times[[times.argmax()]])
        else:
            super()._set_cutoff_from_y(y)

    def _check_fh(self, fh: Any, pred_int: bool = False) -> ForecastingHorizon:
        # sktime's check needs evenly spaced times. `_targets` does the rest of its work.
        if fh is None and self._fh is None:
            raise ValueError("Pass the steps to forecast to fit, as in fit(y, fh=[1, 2, 3]).")
        fh = self._fh if fh is None else check_fh(fh)
        if not self.is_fitted:
            self._fh = fh
        return fh

    def _fit(self, y: pd.DataFrame, X: None, fh: ForecastingHorizon) -> Self:
        self._cadence = Cadence.of(frames.series_numbers(y), frames.times(y))
        panel = self._panel(y)
        self._learn_scales(panel)
        readings = self._readings(panel)
        lead = self._targets(y, fh)[2].max()
        if self._cadence.kind == "integers" and fh.is_relative and lead < 0.5:
            gap = round(self._encoder.spacing)
            warnings.warn(
                f"With integer times a step of fh is 1, but y's rows are {gap} apart, so fh ends "
                f"long before the next row. Pass fh=[{gap}, {2 * gap}, ...], or use dates.",
                stacklevel=4,
            )
        self._steps = max(1, math.ceil(lead - TOLERANCE))
        most = min(int(readings.time.max() + TOLERANCE), MAX_WINDOW)
        if self._steps > most:
            raise ValueError(
                f"fh reaches {self._steps} steps ahead, but at most {most} can be learned: the "
                f"span of the longest series, up to {MAX_WINDOW:,}. Forecast less far."
            )
        everything = np.ones(len(readings), bool)
        if self.__validation is None:
            to_go, length = (
                readings.last + 1 - np.arange(len(readings)),
                readings.last + 1 - readings.first,
            )
            held = self._held_out(readings, to_go <= self.validation_fraction * length)
            training, validation = self._lessons(readings, ~held), self._lessons(readings, held)
        else:
            other = self._readings(self._panel(self._copy()._check_X_y(y=self.__validation)[1]))
            training = self._lessons(readings, everything)
            validation = self._lessons(other, np.ones(len(other), bool))
            if validation is None:
                raise ValueError("validation has no observation to forecast. Pass longer series.")
        if training is None:
            training, validation = self._lessons(readings, everything), None
        if training is None:
            raise ValueError(
                f"No observation of y comes within {self._steps} steps after another row, so "
                "there is nothing to learn from. Pass more data, or a longer fh."
            )
        self._fit_linear(training)
        self._train(
            (functools.partial(self._loss, training), training.origins),
            validation and (functools.partial(self._loss, validation), validation.origins),
        )
        self._calibrate(validation or training, is_held_out=validation is not None)
        self._remember(y)
        return self

    def _update(self, y: pd.DataFrame, X: None = None, update_params: bool = True) -> Self:
        if update_params and self.get_config()["remember_data"]:
            return self._fit(self._y.iloc[frames.sorting(self._y)], None, self._fh)
        if update_params:
            warnings.warn(
                "update takes in the new rows but keeps the weights. Pass update_params=False, "
                "or set_config(remember_data=True) before fit to train again at each update.",
                stacklevel=3,
            )
        if y.index.nlevels != self._recent.index.nlevels:
            raise ValueError(
                f"y has {y.index.nlevels} index levels, but the series so far have "
                f"{self._recent.index.nlevels}. To forecast other series, use with_history(y)."
            )
        self._readings(self._panel(y))  # Refuses other channels and other kinds of time.
        y = y if set(y.columns) == set(self._recent) else y.set_axis(self._recent.columns, axis=1)
        joined = pd.concat([self._recent, y]).rename_axis(y.index.names)[y.columns]
        # As in sktime, each series now ends where y ends.
        is_new = np.arange(len(joined)) >= len(self._recent)
        series, time = frames.series_numbers(joined), self._cadence.in_steps(frames.times(joined))
        ends = pd.Series(time).where(is_new).groupby(series).transform("max").to_numpy()
        joined = joined[is_new | ~((time > ends) | joined.index.isin(y.index))]
        self._remember(joined.iloc[frames.sorting(joined)])
        return self

    def _predict(self, fh: ForecastingHorizon, X: None) -> pd.DataFrame:
        index, mean, _, _ = self._forecast(fh)
        return pd.DataFrame(mean[:, self._channel_order(self._recent)], index, self._recent.columns)

    def _predict_quantiles(self, fh: ForecastingHorizon, X: None, alpha: Any) -> pd.DataFrame:
        if not self._calibration.is_held_out:
            warnings.warn(
                "No data was held out, so the intervals come from training errors and may be too "
                "narrow. Raise validation_fraction, or pass validation= to fit.",
                stacklevel=3,
            )
        index, mean, spread, groupings = self._forecast(fh)
        sizes = self._calibration.quantiles(np.asarray(alpha), groupings)
        quantiles = mean[..., None] + spread[..., None] * sizes
        quantiles = quantiles[:, self._channel_order(self._recent)]
        columns = self._get_columns(method="predict_quantiles", alpha=alpha)
        return pd.DataFrame(quantiles.reshape(len(index), -1), index, columns)

    def _forecast(self, fh: Any) -> tuple[pd.Index, np.ndarray, np.ndarray, Groupings]:
        """Labels, and `_moments` in y's units. The channels are in the order of training."""
        index, series, lead = self._targets(self._recent, fh)
        if lead.max() > self._steps + TOLERANCE:
            raise ValueError(
                f"fh reaches {lead.max():g} steps ahead, but this forecaster was trained for "
                f"{self._steps}. Fit it again with a longer fh."
            )
        readings = self._readings(self._panel(self._recent))
        mean, spread, groupings = self._moments(readings, np.unique(readings.last), series, lead)
        encoder = self._encoder
        return index, mean * encoder.scale + encoder.mean, spread * encoder.scale, groupings

    def _targets(self, y: pd.DataFrame, fh: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        """For each series of y and each of fh: a label, the series, and the steps past its end."""
        ends = y.index[np.diff(frames.series_numbers(y), append=-1) != 0]
        last, wanted = ends.get_level_values(-1), fh.to_pandas()
        series, which = np.divmod(np.arange(len(ends) * len(wanted)), len(wanted))
        if not fh.is_relative:
            times = wanted[which]
        elif isinstance(wanted, pd.TimedeltaIndex):
            times = last[series] + wanted[which]
        else:
            later = [self._cadence.after(last, step) for step in wanted.tolist()]
            times = later[0].append(later[1:])[which * len(ends) + series]
        self._cadence.check(times)
        if getattr(last, "tz", None) is not None:
            times = times.tz_convert(last.tz)
        counts = self._cadence.in_steps(last.append(times)) / self._encoder.spacing
        lead = counts[len(ends) :] - counts[series]
        if lead.min() <= 0:
            raise NotImplementedError(
                f"NeuralSDEForecaster can not perform in-sample prediction, but fh asks for "
                f"{times[lead.argmin()]}. Use NeuralSDEImputer for times within a series."
            )
        return frames.with_times(ends[series], times), series, lead

    def _panel(self, y: pd.DataFrame) -> Panel:
        time = pd.MultiIndex.from_arrays(
            [frames.series_numbers(y), self._cadence.in_steps(frames.times(y))]
        )
        return Panel.read(y.set_axis(time))

    def _copy(self) -> Self:
        """Shares the weights, but not the dicts that sktime writes to."""
        other = copy.copy(self)
        other.__dict__.update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        return other

    def _remember(self, y: pd.DataFrame) -> None:
        """Keeps the rows that each series' last window reads."""
        readings = self._readings(self._panel(y))
        rows = np.arange(len(readings))
        start = readings.row_at(readings.last, -self.window_length)
        following = readings.following(rows + 1)
        is_latest = (readings.seen & (following > start[:, None])).any(1)
        self._recent = y[(rows >= start) | is_latest].copy()

    def _lessons(self, readings: Readings, is_target: np.ndarray) -> Lessons | None:
        is_target = is_target & readings.seen.any(1)
        rows, count = np.arange(len(readings)), is_target.cumsum()
        has_target = count[readings.row_at(rows, self._steps)] > count[readings.row_at(rows, 0)]
        # Forecasts are mostly made from full windows, so a series' first rows teach little.
        warm_up = np.minimum(self.window_length - 1, readings.time[readings.last] // 4)
        origins = rows[has_target & (readings.time >= warm_up)]
        return Lessons(readings, origins, is_target) if len(origins) else None

    def _answers(
        self, lessons: Lessons, origins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that these windows predict: their windows, their leads and the rows."""
        readings = lessons.readings
        window, row = ranges(*(readings.row_at(origins, lead) + 1 for lead in (0, self._steps)))
        window, row = window[lessons.is_target[row]], row[lessons.is_target[row]]
        return window, readings.time[row] - readings.time[origins[window]], row

    def _offsets(self) -> np.ndarray:
        return np.arange(1 - self.window_length, 1)

    def _make_network(self) -> nn.ModuleDict:
        channels = len(self._encoder.mean)
        head = Head(self.hidden_channels, channels, self.dropout)
        # Training starts near the linear forecast.
        with torch.no_grad():
            head.last.weight *= 0.1
            head.last.bias.zero_()
        return nn.ModuleDict({"sde": self._make_sde(3 * channels + 1), "head": head})

    def _paths(
        self, readings: Readings, origins: np.ndarray, n_paths: int, generator: torch.Generator
    ) -> tuple[Tensor, np.ndarray]:
        """Changes (paths, windows, steps + 1, channels) from the last values, and the past."""
        past, staleness = readings.resample(origins, self._offsets(), origins)
        unit = self._unit(past)
        changes = (past - past[:, -1:]) / unit[:, None]
        parts = [changes, staleness, self._familiar(past), np.ones_like(past[..., :1])]
        x = nn.functional.pad(self._tensor(np.concatenate(parts, -1)), (0, 0, 0, self._steps))
        z = self._solve("sde", x, n_paths, generator)[:, :, self.window_length - 1 :]
        linear = self._tensor(self._autoregression @ np.diff(past, axis=1))
        # asinh keeps one path that strays far from ruling the mean.
        paths = linear + self.network_["head"](z.asinh(), generator) * self._tensor(unit)[:, None]
        return paths, past

    def _unit(self, past: np.ndarray) -> np.ndarray:
        """Each window has its own, so that small and large series can share the model."""
        spread, usual = past.std(1), self._usual_spread
        return spread + np.where(spread > 1e-9 * usual, np.minimum(usual, 10 * spread), usual)

    def _fit_linear(self, lessons: Lessons) -> None:
        """Ridge regression of a channel's coming changes on its past ones."""
        readings, rows = lessons.readings, np.arange(len(lessons.readings))
        last = np.maximum.accumulate(np.where(lessons.is_target, rows, 0))[readings.last]
        room = (readings.time[last] - readings.time)[lessons.origins]
        origins = _some(lessons.origins[room >= min(self._steps, room.max()) - TOLERANCE])
        past = readings.resample(origins, self._offsets(), origins)[0]
        future = readings.resample(origins, np.arange(1, self._steps + 1), last[origins])[0]
        self._usual_spread = np.maximum(past.std(1).mean(0), 1e-9)
        unit = (past.std(1) + self._usual_spread)[:, None]
        inputs, outputs = (
            (part / unit).swapaxes(1, 2).reshape(-1, part.shape[1])
            for part in (np.diff(past, axis=1), future - past[:, -1:])
        )
        # A row for each lead from 0.
        self._autoregression = np.zeros((self._steps + 1, self.window_length - 1))
        if len(inputs) > 1:
            ridge = RidgeCV(np.logspace(-2, 4, 13), fit_intercept=False)
            self._autoregression[1:] = ridge.fit(inputs, outputs).coef_

    def _loss(self, lessons: Lessons, origins: np.ndarray, generator: torch.Generator) -> Tensor:
        """The CRPS from two paths, which is least where their spread is right."""
        paths, past = self._paths(lessons.readings, origins, 2, generator)
        last, unit = past[:, -1], past.std(1) + self._usual_spread
        window, lead, row = self._answers(lessons, origins)
        seen = lessons.readings.seen[row]
        change = self._tensor(np.where(seen, lessons.readings.values[row] - last[window], 0))
        a, b = at_times(paths, window, lead)
        score = ((a - change).abs() + (b - change).abs() - (a - b).abs()) / 2
        crps = (score * self._tensor(seen / unit[window])).sum() / int(seen.sum())
        # The CRPS all but ignores rare jumps, which the mean must allow for. The product of two
        # paths' errors estimates the mean's squared error, and is floored because it is noisy.
        weight = self._tensor(seen / self._usual_spread.mean() / math.sqrt(seen.sum()))
        a, b = (a - change) * weight, (b - change) * weight
        squared = torch.maximum((a * b).sum(), (a + b).square().sum() / 12)
        return crps + (squared + 1e-12).sqrt() / 2

    @torch.no_grad()
    def _moments(
        self, readings: Readings, origins: np.ndarray, window: np.ndarray, lead: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Groupings]:
        """The paths' mean and deviation at `lead` after each origins[window], and groups."""
        generator = self._ready()
        size = self._windows_at_once(self.window_length + self._steps, 1)
        channels = readings.values.shape[1]
        mean, spread, liveliness = np.empty((3, len(window), channels))
        for start in range(0, len(origins), size):
            paths, past = self._paths(
                readings, origins[start : start + size], self.n_paths, generator
            )
            part = slice(*np.searchsorted(window, [start, start + size]))
            own = window[part] - start
            ahead = at_times(paths, own, lead[part]).cpu().double().numpy()
            mean[part], spread[part] = past[own, -1] + ahead.mean(0), ahead.std(0, ddof=1)
            liveliness[part] = past.std(1)[own] / self._usual_spread
        groupings = [
            (np.searchsorted(_LIVELINESS, liveliness), len(_LIVELINESS) + 1),
            (np.arange(channels), channels),
            (np.rint(lead[:, None]).clip(1, self._steps).astype(int) - 1, self._steps),
        ]
        return mean, spread, groupings

    def _calibrate(self, lessons: Lessons, is_held_out: bool) -> None:
        readings, origins = lessons.readings, _some(lessons.origins)
        window, lead, row = self._answers(lessons, origins)
        mean, spread, groupings = self._moments(readings, origins, window, lead)
        if not np.isfinite(mean + spread).all():
            raise ValueError("The sample paths blew up. Lower horizon or learning_rate.")
        errors = (readings.values[row] - mean) / np.maximum(spread, 1e-30)
        values = int(readings.seen[np.unique(row)].sum())
        self._calibration = Calibration.fit(errors, groupings, values, is_held_out)

    def _check_options(self) -> None:
        super()._check_options()
        options.check({"n_paths": self.n_paths}, n_paths=options.integer(2, 100_000))

    def _export(self) -> dict[str, Any]:
        fh = pd.DataFrame(index=self._fh.to_pandas())
        return {
            **super()._export(),
            "cadence": self._cadence._asdict(),
            "steps": self._steps,
            "usual_spread": self._usual_spread,
            "autoregression": self._autoregression,
            "calibration": self._calibration._asdict(),
            "recent": frames.export(self._recent),
            "fh": frames.export(fh),
            "is_relative": self._fh.is_relative,
            "mtype": self._y_metadata["mtype"],
            "name": self._converter_store_y.get("name"),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._cadence, self._steps = Cadence(**state["cadence"]), state["steps"]
        self._usual_spread, self._autoregression = state["usual_spread"], state["autoregression"]
        self._calibration = Calibration(**state["calibration"])
        super()._restore(state)
        self._recent = self._check_X_y(y=frames.restore(state["recent"]))[1]
        self._set_cutoff_from_y(self._recent)
        self._y_metadata["mtype"], self._converter_store_y["name"] = state["mtype"], state["name"]
        self._fh = ForecastingHorizon(frames.restore(state["fh"]).index, state["is_relative"])
        self._state = "fitted"


def _some(origins: np.ndarray) -> np.ndarray:
    """An even selection."""
    count = min(len(origins), _SAMPLE_WINDOWS)
    return origins[np.arange(count) * len(origins) // count]
