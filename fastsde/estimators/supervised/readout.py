"""Ridge regression on many features in groups, which learns how much each group matters."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde.estimators.common.ridge import Ridge
from fastsde.estimators.common.training import History

_ROUNDS = 6
# A group's weight moves halfway from its prior once it explains this many numbers.
_PRIOR_COUNT = 3.0
# Beside features whose squares sum to about 1 in each row.
_PENALTIES = np.logspace(-4, 3, 15)
# The square of the constant feature. It is large, so that the intercept is all but free.
_CONSTANT = 100.0

Rows = tuple[Tensor, Tensor]


class Readout(NamedTuple):
    """Predicts (features - centre) @ weight + bias."""

    centre: Tensor
    weight: Tensor
    bias: Tensor
    # The prediction for each row of the sample, by a fit to all other rows.
    held_out: Tensor
    history: History


def fit_readout(
    sample: Rows,
    others: Iterable[Rows] | None,
    validation: Rows | None,
    groups: np.ndarray,
    priors: np.ndarray,
) -> Readout:
    """Rows are features and targets. `sample` decides the scales, group weights and penalty.

    `others` are further rows, which are never all in memory. Each feature has a place in `groups`,
    and each group one in `priors`.
    """
    features, targets = (part.double() for part in sample)
    centre, offset = features.mean(0), targets.mean(0)
    scale = _scales(features - centre, groups)
    x, y = (features - centre) * scale, targets - offset
    watched = validation and ((validation[0] - centre) * scale, validation[1] - offset)
    weights, history = _group_weights(x, y, watched, groups, priors)
    stretch = weights.sqrt()[groups]
    x, scale = _with_constant(x * stretch), scale * stretch
    watched = watched and (_with_constant(watched[0] * stretch), watched[1])
    penalty, weight, errors = _best_penalty(x, y, watched)
    if others is not None:
        rest = ((_with_constant((a - centre) * scale), b - offset) for a, b in others)
        weight, errors = _fit_to_all(x, y, rest, penalty)
    bias = offset + weight[-1] * _CONSTANT**0.5
    return Readout(centre, weight[:-1] * scale[:, None], bias, targets - errors, history)


def _scales(centred: Tensor, groups: np.ndarray) -> Tensor:
    """Standardises features, and then gives each group a total variance of 1."""
    spread = centred.square().mean(0).sqrt()
    scale = torch.zeros_like(spread)
    for group in np.unique(groups):
        # What varies by rounding alone is left out, and what hardly varies is not blown up.
        chosen = torch.from_numpy(groups == group) & (spread > 1e-5)
        scale[chosen] = 1 / (spread[chosen] + 0.05 * spread[chosen].median())
        scale[chosen] /= (scale * spread)[chosen].norm()
    return scale


def _group_weights(
    x: Tensor, y: Tensor, watched: Rows | None, groups: np.ndarray, priors: np.ndarray
) -> tuple[Tensor, History]:
    """MacKay's updates, which raise the evidence of the Gaussian process that ridge stands for."""
    parts = [x[:, groups == group].float() for group in range(len(priors))]
    kernels = torch.stack([part @ part.T for part in parts]).flatten(1)
    prior = torch.from_numpy(priors / priors.sum())
    # One of the classes' columns follows from the others.
    outputs = max(1, y.shape[1] - 1)
    unit = (y.square().mean(0).sum() / outputs).sqrt().clamp(min=1e-12)
    y, weights, noise = y / unit, prior, 0.3
    history: History = {"train_loss": [], "validation_loss": []}
    for _ in range(_ROUNDS):
        covariance = (weights.float() @ kernels).view(len(y), -1).double() + _CONSTANT
        inverse = Ridge.of(covariance, noise).inverse()
        dual = inverse @ y
        errors = dual / inverse.diagonal()[:, None]
        if watched:
            fitted = watched[0] @ (weights[groups, None] * (x.T @ dual)) + _CONSTANT * dual.sum(0)
            errors = watched[1] / unit - fitted
        history["train_loss"].append(float((noise * dual).square().sum(1).mean()) / outputs)
        history["validation_loss"].append(float(errors.square().sum(1).mean()) / outputs)

        explained = weights * (kernels @ (dual @ dual.T).flatten().float()).clamp(min=0)
        freedom = outputs * weights * (kernels @ inverse.flatten().float()).clamp(min=0)
        expected = prior * weights.sum()
        weights = (weights * explained + _PRIOR_COUNT * expected) / (freedom + _PRIOR_COUNT)
        noise *= float(dual.square().sum() / (outputs * inverse.trace()))
        noise = max(noise, 1e-3 * float(weights.sum()))
    return weights / weights.sum(), history


def _best_penalty(x: Tensor, y: Tensor, watched: Rows | None) -> tuple[float, Tensor, Tensor]:
    """By the errors of rows left out one by one, and of those watched. With its fit and errors."""
    gram, fits = x @ x.T, []
    for penalty in _PENALTIES:
        inverse = Ridge.of(gram, penalty).inverse()
        dual = inverse @ y
        errors = dual / inverse.diagonal()[:, None]
        loss = errors.square().sum()
        if watched:
            loss += (watched[0] @ (x.T @ dual) - watched[1]).square().sum()
        fits.append((float(loss), float(penalty), dual, errors))
    # Of equals the least, since a few rows cannot tell penalties apart.
    least = min(fit[0] for fit in fits)
    _, best, dual, errors = next(fit for fit in fits if not fit[0] > least * (1 + 1e-3))
    return best, x.T @ dual, errors


def _fit_to_all(x: Tensor, y: Tensor, others: Iterable[Rows], penalty: float) -> Rows:
    """The weights, and the error of each row of x when left out."""
    moments, products = x.T @ x, x.T @ y
    for more_x, more_y in others:
        moments.addmm_(more_x.T, more_x)
        products.addmm_(more_x.T, more_y)
    ridge = Ridge.of(moments, penalty)
    weight, leverage = ridge.solve(products), (x.T * ridge.solve(x.T)).sum(0)
    return weight, (y - x @ weight) / (1 - leverage)[:, None]


def _with_constant(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 1), value=_CONSTANT**0.5)
