"""Hides observations at random, as in the paper's section 4.2."""

from typing import Any

import numpy as np
import pandas as pd

from fastsde.estimators.common import options
from fastsde.estimators.common.panel import as_frame
from fastsde.estimators.common.randomness import as_seed


def drop(X: Any, rate: float, random_state: Any = None) -> Any:
    """A copy of the panel X with NaN for `rate` of each channel's observations in each series.

    The count is rounded down. With one `random_state`, a higher rate hides all that a lower one
    does. An array gives an array, and any other panel a DataFrame indexed by (series, time).
    """
    options.check({"rate": rate}, rate=options.SHARE)
    frame = as_frame(X).astype(float)
    series = pd.factorize(frame.index.get_level_values(0), use_na_sentinel=False)[0]
    draws = np.random.default_rng(as_seed(random_state)).random(frame.shape)
    lots = pd.DataFrame(np.where(frame.isna(), np.nan, draws)).groupby(series)
    # 0.7 * 90 is just under 63.
    hidden = lots.rank(method="first") <= lots.transform("count") * rate + 1e-9
    frame = frame.mask(hidden.to_numpy())
    if not isinstance(X, np.ndarray):
        return frame
    cube = frame.to_numpy().reshape(len(X), X.shape[-1], -1).transpose(0, 2, 1)
    return cube.reshape(X.shape).copy()
