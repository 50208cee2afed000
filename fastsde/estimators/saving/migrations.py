"""Turns what files of formats 1 and 2 hold into today's state, with the answers that they gave."""

import functools
from typing import Any

import numpy as np
import torch


def upgraded(contents: dict[str, Any], version: int) -> dict[str, Any]:
    state, parameters = contents["state"], contents["parameters"]
    if version < 3:
        # Format 1 had none of these, and NaN bounds let everything pass.
        unknown = np.full((2, len(state["encoder"]["mean"])), np.nan)
        bounds = state.get("bounds") or {"bulk": unknown, "fences": unknown}
        state["bounds"] = {"least_range": unknown[0], **bounds}
        for owner in filter(None, (state, state.get("exogenous"))):
            owner["bounds"]["tempo"] = np.full((4, 2), np.nan)
        absent = dict.fromkeys(("calibration", "coupling", "exogenous", "recent_X", "structural"))
        absent |= {"static_channels": [], "share": 1.0, "is_backtested": False, "edges": []}
        state = absent | state
        if "steps" in state:
            others = {key: state[key] for key in ("coupling", "usual_spread")}
            state["autoregression"] = {"own": state["autoregression"], **others}
        # An option of the paper's architecture used to be enough to select it.
        if parameters.get("architecture") == "auto" and "weights" in state:
            parameters["architecture"] = "auto" if parameters["model"] else "paper"
        contents["has_own_noise"] = "range" in state and not state.get("shares_noise")
    return contents | {"state": state}


def give_own_noise(estimator: Any) -> None:
    """Format 1's forecaster and imputer drew each window's own noise. A new fit ends that."""
    estimator._prediction_noise = functools.partial(_own_noise, estimator._seed)


def has_own_noise(estimator: Any) -> bool:
    return "_prediction_noise" in vars(estimator)


def _own_noise(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
