"""The linear part of a forecast, to which the SDE adds."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from sklearn.model_selection import KFold

from fastsde.estimators.common.ridge import Ridge
from fastsde.estimators.forecasting.windows import ScoredWindows

_MOST_WINDOWS, _LEAST_WINDOWS, _NUMBERS = 4096, 64, 2**21
# How many steps back the channels read each other, and the most inputs that this may make.
_COUPLED_STEPS, _COUPLED_INPUTS = 10, 512
# Channels are coupled only on this many windows, and if the error falls to this share.
_COUPLED_WINDOWS, _CLEAR_GAIN = 50, 0.95
_FOLDS = 5
_DECISIVENESS = 10
_PENALTIES = np.logspace(-6, 2, 17)


class Autoregression(NamedTuple):
    # (steps + 1, window - 1): from a channel's own past changes, alike for all channels.
    own: np.ndarray
    # (inputs, (steps + 1) * channels): from all channels' last steps, or None.
    coupling: np.ndarray | None
    # (channels,): the mean standard deviation within a window.
    usual_spread: np.ndarray

    @staticmethod
    def fit(windows: ScoredWindows, levels: np.ndarray) -> "Autoregression":
        """`levels` (2, channels) is the range within which a level may matter."""
        history, length, steps = windows.history, windows.length, windows.steps
        channels = history.readings.values.shape[1]
        most = np.clip(_NUMBERS // ((length + steps) * channels), _LEAST_WINDOWS, _MOST_WINDOWS)
        origins, future = windows.with_whole_future(most)
        past = history.past(origins, length)[0]
        changes = np.pad(future - past[:, -1:], ((0, 0), (1, 0), (0, 0)))
        usual_spread = np.maximum(past.std(1).mean(0), 1e-9)
        unit = (past.std(1) + usual_spread)[:, None]
        inputs, outputs = (
            (part / unit).swapaxes(1, 2).reshape(-1, part.shape[1])
            for part in (np.diff(past, axis=1), changes)
        )
        own = _own_weights(inputs, outputs, origins.repeat(channels), steps)

        inputs = _joint_inputs(past, history.driving(origins, length, 0), levels, usual_spread)
        is_alone = past.shape[2] + history.drivers.values.shape[1] == 1
        if is_alone or len(origins) < _COUPLED_WINDOWS or inputs.shape[1] > _COUPLED_INPUTS:
            return Autoregression(own, None, usual_spread)
        rest = (changes - own @ np.diff(past, axis=1)).reshape(len(origins), -1)
        coupling, error = tuned_ridge(inputs, rest, origins, steps)
        helps = error < _CLEAR_GAIN * np.square(rest).mean()
        return Autoregression(own, coupling if helps else None, usual_spread)

    def changes(self, past: np.ndarray, driving: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """(windows, steps + 1, channels), from the last values of `past`."""
        changes = self.own @ np.diff(past, axis=1)
        if self.coupling is not None:
            inputs = _joint_inputs(past, driving[:, : past.shape[1]], levels, self.usual_spread)
            changes += (inputs @ self.coupling).reshape(changes.shape)
        return changes


def _own_weights(changes: np.ndarray, y: np.ndarray, rows: np.ndarray, steps: int) -> np.ndarray:
    """A blend of two fits, which fall back on the last value and on the window's mean."""
    wandering, first = tuned_ridge(changes, y, rows, steps)
    # From changes to each value's distance from the window's mean.
    to_deviations = np.triu(np.ones((changes.shape[1], changes.shape[1] + 1)), 1)
    to_deviations -= to_deviations.mean(1, keepdims=True)
    to_mean = -to_deviations[:, -1:] * (np.arange(steps + 1) > 0)
    weights, second = tuned_ridge(changes @ to_deviations, y - changes @ to_mean, rows, steps)
    # The better one takes over once it is ahead by some tenth.
    share = special.expit(_DECISIVENESS * np.log((first + 1e-12) / (second + 1e-12)))
    return ((1 - share) * wandering + share * (to_mean + to_deviations @ weights)).T


def tuned_ridge(
    x: np.ndarray, y: np.ndarray, rows: np.ndarray, reach: int
) -> tuple[np.ndarray, float]:
    """Weights without an intercept, and their mean squared error in cross-validation.

    Examples less than `reach` of the sorted `rows` apart share targets. So each fold is one
    stretch, and those beside it are left out.
    """
    errors, count = np.zeros(len(_PENALTIES)), 0
    for _, held in KFold(min(_FOLDS, len(x))).split(x) if len(x) > 1 else ():
        kept = (rows <= rows[held[0]] - reach) | (rows >= rows[held[-1]] + reach)
        if kept.any():
            fits = _weights(x[kept], y[kept], _PENALTIES)
            errors += [np.square(x[held] @ weights - y[held]).sum() for weights in fits]
            count += y[held].size
    # With no fold to judge by, a middling penalty.
    best = errors.argmin() if errors.any() else len(errors) // 2
    error = errors[best] / count if count else float(np.square(y).mean())
    return _weights(x, y, _PENALTIES[best, None])[0], error


def _weights(x: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    gram, products = torch.from_numpy(x.T @ x), torch.from_numpy(x.T @ y)
    return Ridge.of(gram, penalties * float(gram.diagonal().mean()) + 1e-20).solve(products).numpy()


def _joint_inputs(
    past: np.ndarray, driving: np.ndarray, levels: np.ndarray, usual_spread: np.ndarray
) -> np.ndarray:
    """All shrink with a window's movements, so that a small series gets small changes."""
    both = np.concatenate([past, driving], -1)
    steps = np.clip(_COUPLED_INPUTS // both.shape[2] - 3, 1, _COUPLED_STEPS)
    behind = (both[:, -steps - 1 : -1] - both[:, -1:]).reshape(len(past), -1)
    pace = np.sqrt(np.square(np.diff(past[:, -steps - 1 :], axis=1)).mean((1, 2)))[:, None]
    # Alike for all windows but the calmest.
    usual = usual_spread.mean()
    steady = usual * pace / (pace + 0.05 * usual)
    state = np.c_[past[:, -1].clip(*levels), np.ones(len(past))]
    return np.c_[behind / 2, pace * state, steady * state]
