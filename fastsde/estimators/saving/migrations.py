"""Turns what earlier releases saved into today's state, with the answers that it gave."""

import functools
import sys
from typing import Any

import numpy as np
import torch

from fastsde.estimators.common.screening import Bounds
from fastsde.estimators.forecasting.autoregression import Autoregression

# What formats 1 and 2 may lack.
_ABSENT = dict.fromkeys(("calibration", "coupling", "exogenous", "recent_X", "structural"))
_ABSENT |= {"static_channels": [], "share": 1.0, "is_backtested": False, "edges": []}
# The pickles of their time name these modules without their folders.
_FOLDERS = {
    "common": ("calibration", "encoding", "networks", "screening"),
    "forecasting": ("cadence", "exogenous", "forecaster"),
    "imputing": ("imputer",),
    "supervised": ("classifier", "ensemble", "filling", "members", "regressor"),
}


def upgraded(contents: dict[str, Any], version: int) -> dict[str, Any]:
    state, parameters = contents["state"], contents["parameters"]
    if version < 3:
        # Format 1 had no bounds, and NaN lets everything pass.
        unknown = np.full((2, len(state["encoder"]["mean"])), np.nan)
        bounds = state.get("bounds") or {"bulk": unknown, "fences": unknown}
        state = _ABSENT | state | {"bounds": {"least_range": unknown[0], **bounds}}
        if "steps" in state:
            others = {key: state[key] for key in ("coupling", "usual_spread")}
            state["autoregression"] = {"own": state["autoregression"], **others}
        # An option of the paper's architecture used to be enough to select it.
        if parameters.get("architecture") == "auto" and "weights" in state:
            parameters["architecture"] = "auto" if parameters["model"] else "paper"
        contents["has_own_noise"] = "range" in state and not state.get("shares_noise")
    return contents | {"state": state}


def upgrade_unpickled(estimator: Any) -> None:
    """The same for a fitted estimator's attributes. Those of today stay as they are."""
    held = vars(estimator)
    for name in _ABSENT.keys() & estimator._saved.keys():
        held.setdefault(f"_{name}", _ABSENT[name])
    unknown = np.full((2, len(estimator._encoder.mean)), np.nan)
    held["_bounds"] = held.get("_bounds") or Bounds(unknown, unknown, unknown[0])
    if isinstance(own := held.get("_autoregression"), np.ndarray):
        held["_autoregression"] = Autoregression(own, held.get("_coupling"), held["_usual_spread"])
        held.setdefault("_recent_X", None)
    if held.get("architecture_") == "paper" and not estimator.model:
        estimator.architecture = "paper"
    if not held.pop("_shares_noise", True):
        give_own_noise(estimator)


def alias_moved_modules() -> None:
    for folder, names in _FOLDERS.items():
        for name in names:
            module = sys.modules[f"fastsde.estimators.{folder}.{name}"]
            sys.modules[f"fastsde.estimators.{name}"] = module


def give_own_noise(estimator: Any) -> None:
    """Format 1's forecaster and imputer drew each window's own noise. A new fit ends that."""
    estimator._prediction_noise = functools.partial(_own_noise, estimator._seed)


def has_own_noise(estimator: Any) -> bool:
    return "_prediction_noise" in vars(estimator)


def _own_noise(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
