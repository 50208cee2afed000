"""Table 12: forecasting 10 steps of the MuJoCo Hopper from 50, with some of the values dropped."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge

import fastsde
from bench.paper import protocol, runner
from fastsde.estimators import NeuralSDEForecaster, drop
from fastsde.estimators.common.networks import MODELS
from fastsde.estimators.common.panel import as_frame

PAST, AHEAD, RIDGE_PAST = 50, 10, 10
RATES = (0.0, 0.3, 0.5, 0.7)
BASELINES = {"last": "Last value", "ridge": "Ridge"}
COVERAGES = (0.5, 0.9)


def windows(runs: np.ndarray) -> np.ndarray:
    """From (runs, channels, time) to (windows, channels, PAST + AHEAD): 40 from 100 steps."""
    every = np.lib.stride_tricks.sliding_window_view(runs[..., :-1], PAST + AHEAD, axis=-1)
    return np.concatenate(every.swapaxes(1, 2))


def evaluate(runs: np.ndarray, model: str, rate: float, seed: int, **settings: Any) -> runner.Cell:
    """Runs are split 70/15/15 in order. No model sees a dropped value, and all are scored."""
    cuts = [round(share * len(runs)) for share in (0.7, 0.85)]
    training, validation, test = np.split(drop(runs, rate, seed), cuts)
    past, future = windows(test)[..., :PAST], windows(runs[cuts[1] :])[..., PAST:]
    if model == "last":
        return {"mse": _mse(_filled(past)[..., -1:], future)}
    if model == "ridge":
        return {"mse": _mse(_ridge(windows(training), windows(validation), past), future)}

    forecaster = NeuralSDEForecaster(model, seed, **settings)
    forecaster.fit(as_frame(training), fh=range(1, AHEAD + 1), validation=as_frame(validation))
    forecaster = forecaster.with_history(as_frame(past))
    truth = as_frame(future).to_numpy()
    bounds = forecaster.predict_interval(coverage=list(COVERAGES)).to_numpy()
    bounds = bounds.reshape(*truth.shape, len(COVERAGES), 2)
    inside = (bounds[..., 0] <= truth[..., None]) & (truth[..., None] <= bounds[..., 1])
    return {
        "mse": _mse(forecaster.predict().to_numpy(), truth),
        "epochs": len(forecaster.history_["train_loss"]),
        **{f"{c:.0%}": float(inside[..., i].mean()) for i, c in enumerate(COVERAGES)},
    }


def _filled(x: np.ndarray) -> np.ndarray:
    return fastsde.linear_interpolation_coeffs(torch.tensor(x).mT).mT.numpy()


def _ridge(training: np.ndarray, validation: np.ndarray, past: np.ndarray) -> np.ndarray:
    """On all channels' last steps, with the penalty that does best on validation."""

    def inputs(x: np.ndarray) -> np.ndarray:
        return _filled(x[..., :PAST])[..., -RIDGE_PAST:].reshape(len(x), -1)

    (x, y), (held_x, held_y) = (
        (inputs(part), _filled(part)[..., PAST:].reshape(len(part), -1))
        for part in (training, validation)
    )
    fits = [Ridge(penalty).fit(x, y) for penalty in np.logspace(-3, 2, 6)]
    best = min(fits, key=lambda fit: _mse(fit.predict(held_x), held_y))
    return best.predict(inputs(past)).reshape(len(past), -1, AHEAD)


def _mse(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean((predicted - truth) ** 2))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds mujoco.npy, of shape (runs, time, channels)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-epochs", type=int, default=15)
    args = parser.parse_args(arguments)
    if not (file := args.data / "mujoco.npy").is_file():
        parser.error(f"{args.data} holds no mujoco.npy.")
    runs = np.load(file)
    if runs.ndim != 3 or len(runs) < 7 or runs.shape[1] <= PAST + AHEAD:
        parser.error(f"{file} has shape {runs.shape}, but 7 runs of 61 steps are the least.")
    score = functools.partial(evaluate, runs.swapaxes(1, 2))

    settings = {"window_length": 12, "batch_size": 64, "max_epochs": args.max_epochs}
    data = [str(file.resolve()), *runs.shape]
    cells = [
        {"data": data, "model": model, "rate": rate, "seed": seed}
        | ({} if model in BASELINES else settings)
        for seed in range(args.seeds)
        for model in [*BASELINES, *args.models]
        for rate in args.rates
    ]
    results = runner.run(args.results / "mujoco", cells, lambda data, **cell: score(**cell))
    results["Model"] = results.model.map(protocol.NAMES | BASELINES)
    results["Dropped"] = results.rate.map("{:.0%}".format)
    errors = results.groupby(["Model", "Dropped"], sort=False).mse
    print("Test MSE, in thousandths\n")
    print(runner.table(errors.agg(lambda mse: runner.spread(1000 * mse, 2)).unstack(sort=False)))
    shares = results.groupby("Dropped")[[f"{c:.0%}" for c in COVERAGES]].mean()
    print("\nShare of test values inside each interval, over all models\n")
    print(runner.table(shares.map("{:.3f}".format)))


if __name__ == "__main__":
    main()
