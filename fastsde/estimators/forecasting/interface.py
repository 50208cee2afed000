"""Makes sktime's forecasting machinery take uneven, unsorted and floating-point times."""

import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from sktime.forecasting.base import BaseForecaster, ForecastingHorizon
from sktime.utils.validation.forecasting import check_fh

from fastsde.estimators.common import frames
from fastsde.estimators.forecasting.cadence import Cadence, kind_of
from fastsde.estimators.forecasting.exogenous import as_table


class ForecastInterface(BaseForecaster):
    _cadence: Cadence
    _fh: Any

    def predict(self, fh: Any = None, X: Any = None) -> Any:
        """The forecast at `fh`, in the type that y had."""
        self.check_is_fitted()
        if self._cadence.kind not in ("floats", "durations"):
            return super().predict(fh, X)
        # sktime would refuse to convert a result with such times.
        mean = self._predict(self._check_fh(fh), self._check_X(X)[0])
        if self._y_metadata["mtype"] != "pd.Series":
            return mean
        return mean.iloc[:, 0].rename(self._converter_store_y.get("name"))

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
        _, frame, *schemas = super()._check_X_y(None, stand_in, **kwargs)
        frame = frame.set_axis(y.index)
        return None if X is None else as_table(X, frame), frame, *schemas

    def _check_X(self, X: Any = None) -> Any:
        return (pd.DataFrame(X), None) if frames.is_timed(X) else super()._check_X(X)

    def _set_cutoff_from_y(self, y: pd.DataFrame) -> None:
        times = frames.times(y)
        if kind_of(times) in ("floats", "durations"):
            self._set_cutoff(times[[times.argmax()]])
        else:
            super()._set_cutoff_from_y(y)

    def _check_fh(self, fh: Any, pred_int: bool = False) -> ForecastingHorizon:
        # sktime's check needs evenly spaced times. `_forecast_times` does the rest of its work.
        if fh is None and self._fh is None:
            raise ValueError("Pass the steps to forecast to fit, as in fit(y, fh=[1, 2, 3]).")
        fh = self._fh if fh is None else check_fh(fh)
        if not self.is_fitted:
            self._fh = fh
        return fh

    def _forecast_times(self, y: pd.DataFrame, fh: Any) -> tuple[pd.Index, np.ndarray, np.ndarray]:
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

    def _copy(self) -> Self:
        """Shares the weights, but not the dicts that sktime writes to."""
        other = copy.copy(self)
        other.__dict__.update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        return other
