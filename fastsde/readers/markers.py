"""Numbers that stand for a gap, such as a -999 among small readings."""

import numpy as np

from fastsde.readers.options import Options

_NINES = [10**whole - part for whole in range(2, 11) for part in (1, 0.1, 0.01, 0.001)]
_LIMITS = [2**bits - less for bits in (15, 16, 31, 32) for less in (0, 1)]
# Those of well logs, climate models, netCDF and float32.
_FILLS = [999.25, 1e20, 1e30, 9.96921e36, np.finfo(np.float32).max]
_USUAL = np.array([*_NINES, 8888, *_LIMITS, *_FILLS], np.float32)


def check_markers(values: np.ndarray, what: str, options: Options) -> None:
    """Refuses the lowest or highest value if it looks like a marker, and stands apart."""
    kept = np.array(options.real_values, np.float32)
    with np.errstate(over="ignore"):
        ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)], np.float32)
        if not (np.isin(abs(ends), _USUAL).any() or (ends[0] < 0 and ends[0].is_integer())):
            return
        levels, counts = np.unique(values[~np.isnan(values)].astype(np.float32), return_counts=True)
    is_usual = np.isin(abs(levels), _USUAL)
    suspects, rest = levels[is_usual], levels[~is_usual].astype(float)
    if len(rest):
        beyond = np.maximum(rest[0] - suspects, suspects - rest[-1])
        is_far = beyond > 1.5 * max(np.ptp(rest), abs(rest).max())
        suspects = suspects[is_far | ((suspects < 0) & (rest[0] >= 0))]
    else:
        suspects = suspects[suspects <= -999]
    # Any negative whole number that recurs well below readings that have no sign, as -1 or -200.
    is_lone = len(levels) > 10 and counts[0] > 1 and levels[0] < 0 <= levels[1]
    if is_lone and levels[0].is_integer() and np.ptp(levels[:2]) > 5 * np.median(np.diff(levels)):
        suspects = np.append(suspects, levels[0])
    for marker in np.setdiff1d(suspects, kept):
        value = values[np.nanargmin(abs(values - marker))].item()
        text = str(marker if abs(value) < 1e5 else value).removesuffix(".0")
        raise ValueError(
            f"{what} holds {text}, which stands apart from its readings as a mark for a gap does. "
            f"Pass --na-values={text} if it is one, or --real-values={text} if it was measured."
        )
