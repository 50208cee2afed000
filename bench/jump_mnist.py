"""Accuracy of the example's classifier on MNIST digits, clean and corrupted, with each noise.

    python -m bench.jump_mnist [results.json]

Each finished run is saved, so the same command resumes.
"""

import json
import statistics
import sys
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from bench.tables import markdown
from examples import image_classifier as example
from fastsde.files import replacing

SEEDS = (0, 1, 2)
# Standard deviations of the Gaussian noise on test pixels, which lie in [0, 1].
CORRUPTIONS = (0.0, 0.1, 0.2, 0.3)
# Fixed before any run, and not tuned.
VARIANTS = {
    "No noise": {},
    "Additive noise": {"noise": "additive", "sigma": 0.5},
    "Multiplicative noise": {"noise": "multiplicative", "sigma": 0.5},
    "Dropout noise": {"noise": "dropout", "sigma": 0.5},
    "Signed jumps": {"jump_rate": 1.0, "jump_scale": 0.5},
    "Dropout jumps": {"jump": "dropout", "jump_rate": 1.0},
    "Random depth": {"jump": "depth", "jump_rate": 1.0},
}


def corrupted(data: TensorDataset, deviation: float) -> TensorDataset:
    """The same images for every model."""
    images, labels = data.tensors
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return TensorDataset((images + deviation * noise).clamp(0, 1), labels)


def accuracies(options: dict, seed: int, training: TensorDataset, test: TensorDataset) -> list:
    torch.manual_seed(seed)
    model = example.train(training, **options)
    return [example.accuracy(model, corrupted(test, deviation)) for deviation in CORRUPTIONS]


def run_name(options: dict, seed: int) -> str:
    """Holds the settings, so that a run with other ones is never taken for this."""
    return repr((example.SMALL | options, example.EPOCHS, CORRUPTIONS, seed))


def table(results: dict) -> str:
    def cell(values: tuple[float, ...]) -> str:
        return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"

    rows = [
        [name, *map(cell, zip(*(results[run_name(options, s)] for s in SEEDS), strict=True))]
        for name, options in VARIANTS.items()
    ]
    return markdown(["Model", *(f"Corrupted, {d}" if d else "Clean" for d in CORRUPTIONS)], rows)


def main(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    data = example.digits()
    for seed in SEEDS:
        for name, options in VARIANTS.items():
            if (key := run_name(options, seed)) not in results:
                results[key] = accuracies(options, seed, *data)
                with replacing(path) as file:
                    file.write(json.dumps(results, indent=1).encode())
            print(f"{name}, seed {seed}: {results[key]}", flush=True)
    print(table(results))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/jump_mnist.json"))
