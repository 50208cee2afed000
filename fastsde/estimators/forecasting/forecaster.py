"""Predicts how series go on."""

import math
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sktime.forecasting.base import ForecastingHorizon

from fastsde.estimators.common import frames
from fastsde.estimators.common.calibration import Groupings
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.readings import TOLERANCE, Readings
from fastsde.estimators.common.windowed import MAX_WINDOW, span
from fastsde.estimators.forecasting.cadence import Cadence
from fastsde.estimators.forecasting.exogenous import Exogenous, as_table, at_rows
from fastsde.estimators.forecasting.interface import ForecastInterface
from fastsde.estimators.forecasting.paths import ForecastPaths
from fastsde.estimators.forecasting.windows import History, ScoredWindows

_TRIAL_SHARE = 0.15


class NeuralSDEForecaster(ForecastPaths, ForecastInterface):
    """Forecasts one series or a panel, with gaps, unequal lengths and uneven time stamps.

    One SDE serves all series. It runs through the last `window_length` steps and on into the
    future, where a head adds to a linear autoregression. That forecast is averaged with one from
    each series' own level, trend and seasons, whose lengths are in `seasons_`.
    Intervals are calibrated on data that the fit had not seen.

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
        "capability:exogenous": True,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
        "requires-fh-in-fit": True,
    }
    _saved: ClassVar[dict[str, Any]] = ForecastPaths._saved | {"cadence": Cadence}
    __validation: Any = None

    def fit(self, y: Any, X: Any = None, fh: Any = None, *, validation: Any = None) -> Self:
        """Trains for steps up to the last of `fh`.

        `validation` replaces the held-out share: other series, or with X a pair (y, X).
        """
        # sktime's fit first clears every attribute that has no double underscore in its name.
        self.__validation = validation
        try:
            return super().fit(y, X, fh)
        finally:
            self.__validation = None

    def with_history(self, y: Any, X: Any = None) -> Self:
        """A forecaster with the same weights, whose predictions carry on from the series in y."""
        self.check_is_fitted()
        other = self._copy()
        (X, frame), other._y, other._X = other._check_X_y(X, y)[:2], None, None
        other._update_y_X(frame, X)
        other._remember(frame, other._screened(frame, X))
        return other

    def _fit(self, y: pd.DataFrame, X: pd.DataFrame | None, fh: ForecastingHorizon) -> Self:
        self._cadence = Cadence.of(frames.series_numbers(y), frames.times(y))
        panel = self._panel(y)
        self._start(panel)
        # Errors are always measured on rows that were held out, if only in a trial run.
        share = (self.validation_fraction or _TRIAL_SHARE) if self.__validation is None else 0
        to_go = panel.lasts[panel.series] + 1 - np.arange(len(y))
        held = self._held_out(panel, to_go / np.bincount(panel.series)[panel.series], share)
        self._learn_scales(panel, held)
        readings = self._readings(panel)
        lead = self._forecast_times(y, fh)[2].max()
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
        X = None if X is None else at_rows(X, y.index)
        self._exogenous = None if X is None else Exogenous.fit(X, readings, held)
        history, everything = self._history(y, X), np.ones(len(y), bool)
        if self._exogenous:
            self._exogenous.screen(X)
            # The model sees y without the exogenous effects.
            self._range = span(history.readings.values[~held])
        is_trial = self.__validation is None and not self.validation_fraction
        self._learn(*self._split(history, held), is_trial)
        # The latest rows say most about the next ones.
        self._exogenous = self._exogenous and self._exogenous.refitted(X, readings, everything)
        self._learn_from_all(self._windows(self._history(y, X), everything), is_trial)
        self._remember(y, X)
        return self

    @property
    def seasons_(self) -> list[float]:
        """The lengths of the seasons that were found, in typical gaps between rows."""
        self.check_is_fitted()
        return list(self._structural.seasons) if self._structural else []

    def _split(
        self, history: History, held: np.ndarray
    ) -> tuple[ScoredWindows, ScoredWindows | None]:
        training, validation = self._windows(history, ~held), self._windows(history, held)
        if self.__validation is not None:
            given = self.__validation
            y, X = given if isinstance(given, tuple) else (given, None)
            X, y = self._copy()._check_X_y(X, y)[:2]
            other = self._history(y, self._screened(y, X))
            validation = self._windows(other, np.ones(len(y), bool))
            if validation is None:
                raise ValueError("validation has no observation to forecast. Pass longer series.")
        if training is None:
            training, validation = self._windows(history, np.ones_like(held)), None
        if training is None:
            raise ValueError(
                f"No observation of y comes within {self._steps} steps after another row, so "
                "there is nothing to learn from. Pass more data, or a longer fh."
            )
        return training, validation

    def _update(
        self, y: pd.DataFrame, X: pd.DataFrame | None = None, update_params: bool = True
    ) -> Self:
        if update_params and self.get_config()["remember_data"]:
            return self._fit(self._y.iloc[frames.sorting(self._y)], self._X, self._fh)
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
        X = self._screened(y, X)
        y = y if set(y.columns) == set(self._recent) else y.set_axis(self._recent.columns, axis=1)
        joined = pd.concat([self._recent, y]).rename_axis(y.index.names)[y.columns]
        # As in sktime, each series now ends where y ends.
        is_new = np.arange(len(joined)) >= len(self._recent)
        series, time = frames.series_numbers(joined), self._cadence.in_steps(frames.times(joined))
        ends = pd.Series(time).where(is_new).groupby(series).transform("max").to_numpy()
        rows = np.flatnonzero(is_new | ~((time > ends) | joined.index.isin(y.index)))
        rows = rows[frames.sorting(joined.iloc[rows])]
        if X is not None:
            X = pd.concat([self._recent_X, X]).set_axis(joined.index).iloc[rows]
        self._remember(joined.iloc[rows], X)
        return self

    def _predict(self, fh: ForecastingHorizon, X: Any) -> pd.DataFrame:
        index, mean, _, _ = self._forecast(fh, X)
        return pd.DataFrame(mean[:, self._channel_order(self._recent)], index, self._recent.columns)

    def _predict_quantiles(self, fh: ForecastingHorizon, X: Any, alpha: Any) -> pd.DataFrame:
        index, mean, spread, groupings = self._forecast(fh, X)
        sizes = self._calibration.quantiles(np.asarray(alpha), groupings)
        quantiles = mean[..., None] + spread[..., None] * sizes
        quantiles = quantiles[:, self._channel_order(self._recent)]
        columns = self._get_columns(method="predict_quantiles", alpha=alpha)
        return pd.DataFrame(quantiles.reshape(len(index), -1), index, columns)

    def _forecast(self, fh: Any, X: Any) -> tuple[pd.Index, np.ndarray, np.ndarray, Groupings]:
        """Labels, means and spreads in y's units, and groups. Channels are in training's order."""
        index, series, lead = self._forecast_times(self._recent, fh)
        if lead.max() > self._steps + TOLERANCE:
            raise ValueError(
                f"fh reaches {lead.max():g} steps ahead, but this forecaster was trained for "
                f"{self._steps}. Fit it again with a longer fh."
            )
        history, origins = self._history_and_future(index, X)
        moments = self._moments(history, origins, series, lead)
        mean = self._mean(moments)
        if self._exogenous:
            ends = origins[series]
            ahead = history.drivers.resample(ends, lead[:, None], history.drivers.last[ends])[0]
            mean += ahead[:, 0] @ self._exogenous.effects
        spread, groupings = self._uncertainty(moments, lead)
        encoder = self._encoder
        return index, mean * encoder.scale + encoder.mean, spread * encoder.scale, groupings

    def _history_and_future(self, index: pd.Index, X: Any) -> tuple[History, np.ndarray]:
        """The recent rows, then those of X up to the times `index`. Also y's last rows."""
        y, known = self._recent, self._recent_X
        if self._exogenous and X is None:
            warnings.warn(
                "The forecaster was fitted with X, but none was passed for the forecast's times, "
                "so X's last values are held. Pass X= with those times.",
                stacklevel=2,
            )
        if not self._exogenous or X is None:
            self._warn_if_unused(X)
            history = self._history(y, known)
            return history, np.unique(history.readings.last)
        X = as_table(X, y)
        at_rows(X, index)
        joined = pd.concat([known, self._named_as_in_training(X)]).rename_axis(y.index.names)
        series, time = frames.series_numbers(joined), self._cadence.in_steps(frames.times(joined))
        is_past = np.arange(len(joined)) < len(y)
        ends = pd.Series(time).where(is_past).groupby(series).transform("max").to_numpy()
        reach = ends + self._steps * self._encoder.spacing * (1 + TOLERANCE)
        is_future = (ends < time) & (time <= reach)
        self._exogenous.screen(joined[is_future])
        rows = np.flatnonzero(is_past | is_future)
        rows = rows[frames.sorting(joined.iloc[rows])]
        padded = y.reset_index(drop=True).reindex(rows).set_axis(joined.index[rows])
        places = np.flatnonzero(is_past[rows])
        origins = places[np.diff(series[rows][places], append=-1) != 0]
        return self._history(padded, joined.iloc[rows]), origins

    def _screened(self, y: pd.DataFrame, X: pd.DataFrame | None) -> pd.DataFrame | None:
        """Refuses or warns of what is odd in new data. Gives X at y's rows, if it is used."""
        self._screen(self._panel(y), has_bare_times=self._cadence.kind in ("integers", "floats"))
        if not self._exogenous:
            self._warn_if_unused(X)
            return None
        if X is None:
            warnings.warn(
                "The forecaster was fitted with X, but these rows of y came without, so X counts "
                "as missing there. Pass X= with their times.",
                stacklevel=2,
            )
            columns = self._exogenous.encoder.channels or range(len(self._exogenous.effects))
            X = pd.DataFrame(np.nan, y.index, columns)
        X = self._named_as_in_training(at_rows(X, y.index))
        self._exogenous.screen(X)
        return X

    def _named_as_in_training(self, X: pd.DataFrame) -> pd.DataFrame:
        assert self._exogenous
        panel = self._exogenous.encoder.ordered(frames.as_panel(X))
        values = panel.values[frames.sorting(X).argsort()]
        return pd.DataFrame(values, X.index, panel.channels)

    def _warn_if_unused(self, X: Any) -> None:
        if X is not None:
            warnings.warn("X is not used, since fit was given none. Fit with X.", stacklevel=2)

    def _history(self, y: pd.DataFrame, X: pd.DataFrame | None) -> History:
        """X has y's rows. What it explains at the same time is taken out of y."""
        readings = self._readings(self._panel(y))
        rows = readings.series, readings.time
        if not self._exogenous:
            return History(readings, Readings(*rows, readings.values[:, :0]))
        drivers = self._exogenous.readings(X, readings)
        rest = readings.values - drivers.values @ self._exogenous.effects
        return History(Readings(*rows, rest), drivers)

    def _panel(self, y: pd.DataFrame) -> Panel:
        return frames.as_panel(y, self._cadence.in_steps)

    def _remember(self, y: pd.DataFrame, X: pd.DataFrame | None) -> None:
        """Keeps the rows that each series' next forecast reads."""
        readings = self._readings(self._panel(y))
        if X is not None:
            X = self._named_as_in_training(X)
            both = np.c_[readings.values, X.to_numpy()]
            readings = Readings(readings.series, readings.time, both)
        rows = np.arange(len(readings))
        reach = max(self.window_length, self._structural.reach if self._structural else 0)
        start = readings.row_at(readings.last, -reach)
        following = readings.following(rows + 1)
        is_latest = (readings.seen & (following > start[:, None])).any(1)
        is_kept = (rows >= start) | is_latest
        self._recent, self._recent_X = y[is_kept].copy(), None if X is None else X[is_kept]

    def _export(self) -> dict[str, Any]:
        fh = pd.DataFrame(index=self._fh.to_pandas())
        return {
            **super()._export(),
            "recent_X": None if self._recent_X is None else frames.export(self._recent_X),
            "recent": frames.export(self._recent),
            "fh": frames.export(fh),
            "is_relative": self._fh.is_relative,
            "mtype": self._y_metadata["mtype"],
            "name": self._converter_store_y.get("name"),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._recent_X = state["recent_X"] and frames.restore(state["recent_X"])
        self._recent = self._check_X_y(y=frames.restore(state["recent"]))[1]
        self._set_cutoff_from_y(self._recent)
        self._y_metadata["mtype"], self._converter_store_y["name"] = state["mtype"], state["name"]
        self._fh = ForecastingHorizon(frames.restore(state["fh"]).index, state["is_relative"])
        self._state = "fitted"
