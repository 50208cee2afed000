"""Proposes the lengths of seasons, from the spectra of series."""

import numpy as np
from scipy import signal

# What the calendar brings to quarters, days, months, hours, half hours and weeks.
_USUAL = (4, 7, 12, 24, 48, 52, 365.25 / 7, 168, 365.25)
_PADDING = 32
# A season that adds this much to each series' log-likelihood speaks for itself.
_PLAIN = 30
# So does one of this length, if a series repeats it to within this share of what its half leaves.
_LONG, _CLOSE = 64, 0.1


def likely_seasons(series: list[np.ndarray], known: list[float]) -> list[tuple[float, float]]:
    """A few more seasons of evenly spaced series, each with the log-odds for it so far."""
    series = [_rest(one, known) for one in series if len(one) > 5]
    longest, spectra = max(map(len, series), default=0), list(map(_spectrum, series))

    def gain(season: float) -> float:
        """Roughly the log-likelihood that its best number of harmonics would add."""
        harmonics, total = np.arange(1, int(season / 2) + 1), 0.0
        for power in spectra:
            count = 2 * len(power) // _PADDING
            shares = power[np.rint(harmonics / season * _PADDING * count).astype(int)]
            explained = (shares / (1 + (2 * harmonics == season))).cumsum().clip(0, 0.999)
            gains = -count / 2 * np.log1p(-explained) - 2 * harmonics
            total += max(gains.max(), 0) if 1.5 * season <= count else 0
        return total

    doubts: dict[float, float]
    doubts = {p: 3 + np.log(p) for p in range(2, longest // (2 + len(known)) + 1)}
    doubts |= {p: np.log(p) - 1.5 + 2 * len(known) for p in _USUAL}
    gains = {p: gain(p) - doubt / 2 for p, doubt in doubts.items() if p not in known}
    ranked = sorted((p for p in gains if gains[p] > 0), key=lambda p: -gains[p])
    likely = {*ranked[:2], *[p for p in ranked if p in _USUAL][:2]}
    odds = {p: max(gains[p] - _PLAIN * len(series), 0) - doubts[p] for p in likely}
    return [(p, odds[p] + _PLAIN * sum(_repeats(y, round(p)) for y in series)) for p in likely]


def _repeats(y: np.ndarray, season: int) -> bool:
    """A long, smooth season hardly helps to predict one step, but shows from cycle to cycle."""
    if season < _LONG or len(y) < 2.5 * season:
        return False
    # A multiple of a shorter season has one of these lags too.
    halves = (np.var(y[lag:] - y[:-lag]) for lag in range(season // 3, 2 * season // 3 + 1))
    return bool(np.var(y[season:] - y[:-season]) < _CLOSE * min(halves))


def _rest(y: np.ndarray, known: list[float]) -> np.ndarray:
    """What a line and the known seasons leave."""
    rest = signal.detrend(np.log(y) if y.min() > 1e-9 * y.max() > 0 else y)
    for season in known:
        phase = (np.arange(len(y)) % season).astype(int)
        rest -= (np.bincount(phase, rest) / np.bincount(phase))[phase]
    return rest


def _spectrum(rest: np.ndarray) -> np.ndarray:
    """Each frequency's share of what the last value leaves."""
    rest = rest[1:] - rest[:-1] * (rest[1:] @ rest[:-1]) / (rest @ rest + 1e-300)
    power = np.abs(np.fft.rfft(rest - rest.mean(), _PADDING * len(rest))) ** 2
    return power / (power.sum() / _PADDING + 1e-300)
