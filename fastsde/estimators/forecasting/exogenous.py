"""Channels that a forecaster is told, for the past and the future, and does not predict."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastsde.estimators.common import frames
from fastsde.estimators.common.encoding import Encoder
from fastsde.estimators.common.readings import Readings
from fastsde.estimators.common.screening import Bounds
from fastsde.estimators.forecasting.autoregression import tuned_ridge


class Exogenous(NamedTuple):
    encoder: Encoder
    bounds: Bounds
    # (exogenous channels, channels of y): what each adds to y at the same time, all standardised.
    effects: np.ndarray

    @staticmethod
    def of(encoder: dict[str, Any], bounds: dict[str, Any], effects: np.ndarray) -> "Exogenous":
        return Exogenous(Encoder(**encoder), Bounds(**bounds), effects)

    @staticmethod
    def fit(X: pd.DataFrame, y: Readings, is_held: np.ndarray) -> "Exogenous":
        """X has y's rows."""
        panel = frames.as_panel(X)
        encoder = Encoder.fit(panel.without(is_held), max_steps=2).deaf_to_flat_channels(panel)
        return Exogenous(encoder, Bounds.fit(panel), np.empty(0)).refitted(X, y, ~is_held)

    def refitted(self, X: pd.DataFrame, y: Readings, is_used: np.ndarray) -> "Exogenous":
        """Changes are regressed on changes, which a shared trend cannot fool."""
        drivers, effects = self.readings(X, y).values, np.zeros((X.shape[1], y.seen.shape[1]))
        for channel, seen in enumerate(y.seen.T & is_used):
            rows = np.flatnonzero(seen)
            is_pair = np.diff(y.series[rows]) == 0
            if is_pair.any():
                inputs = np.diff(drivers[rows], axis=0)[is_pair]
                outputs = np.diff(y.values[rows, channel])[is_pair, None]
                effects[:, [channel]] = tuned_ridge(inputs, outputs, rows[1:][is_pair], 1)[0]
        return self._replace(effects=effects)

    def screen(self, X: pd.DataFrame) -> None:
        """Refuses other channels, and warns of odd values."""
        self.bounds.blanked(self.encoder.ordered(frames.as_panel(X)), margin=3)

    def readings(self, X: pd.DataFrame, y: Readings) -> Readings:
        """X, which has y's rows, standardised and with its gaps interpolated."""
        panel = self.bounds.blanked(self.encoder.ordered(frames.as_panel(X)), margin=None)
        gappy = Readings(y.series, y.time, self.encoder.scaled(panel))
        filled = gappy.resample(np.arange(len(y)), np.zeros(1), y.last)[0][:, 0]
        return Readings(y.series, y.time, filled)


def as_table(X: Any, like: pd.DataFrame) -> pd.DataFrame:
    """X as a frame with one row for each of its labels, which are of the kind that `like` has."""
    if not frames.is_timed(X):
        raise TypeError(f"X has the type {type(X).__name__}. Pass a DataFrame indexed like y.")
    X = pd.DataFrame(X)
    frames.refuse_categories(X)
    if X.index.nlevels != like.index.nlevels:
        raise ValueError(
            f"X has {X.index.nlevels} index levels, but y has {like.index.nlevels}. Index X like y."
        )
    if not X.size:
        raise ValueError("X is empty. Pass None if there are no exogenous channels.")
    if X.index.has_duplicates and not X.index.equals(like.index):
        raise ValueError(f"X has several rows for {X.index[X.index.duplicated()][0]}. Keep one.")
    return X


def at_rows(X: pd.DataFrame, index: pd.Index) -> pd.DataFrame:
    """X's rows for these labels, all of which it must have."""
    if X.index.equals(index):
        return X
    if len(absent := index[~index.isin(X.index)]):
        raise ValueError(
            f"X has no row for {absent[0]}. It needs one for each time of y and of the forecast, "
            "with NaN where a value is unknown."
        )
    return X.reindex(index)
