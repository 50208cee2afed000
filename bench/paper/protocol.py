"""How the paper scores a classifier: appendix C's split, with observations dropped."""

from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, log_loss

from bench.paper.gru import GRUClassifier, PathGRUClassifier
from fastsde.estimators import NeuralSDEClassifier, drop
from fastsde.estimators.common.panel import Panel

RATES = (0.0, 0.3, 0.5, 0.7)
STABLE = ("lsde", "lnsde", "gsde")
NAMES = {
    "gru": "GRU",
    "path-gru": "GRU on the path",
    "naive": "Naive SDE",
    "lsde": "LSDE",
    "lnsde": "LNSDE",
    "gsde": "GSDE",
}

Part = tuple[Panel, np.ndarray]


def make_classifier(model: str, seed: int, **settings: Any) -> NeuralSDEClassifier:
    """One of NAMES, with the default settings but for those given."""
    if model in ("gru", "path-gru"):
        kind = GRUClassifier if model == "gru" else PathGRUClassifier
        return kind(random_state=seed, architecture="paper", **{**settings, "n_paths": 1})
    return NeuralSDEClassifier(model, seed, architecture="paper", **settings)


def split(y: np.ndarray, seed: int) -> list[np.ndarray]:
    """Sorted positions of the training, validation and test series: 70/15/15 of each class."""
    classes = np.unique(y, return_inverse=True)[1]
    test = _hold_out(classes, 0.15, seed)
    rest = np.setdiff1d(np.arange(len(y)), test)
    validation = rest[_hold_out(classes[rest], 0.15 / 0.85, seed)]
    return [np.setdiff1d(rest, validation), validation, test]


def _hold_out(strata: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Sorted positions of about `share` of each stratum. The published tables rest on these."""
    order = np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    is_spare = np.r_[False, strata[order][1:] == strata[order][:-1]]
    spare = order[is_spare]
    count = min(round(share * len(strata)), len(spare))
    return np.sort(spare[((np.arange(count) + 0.5) * len(spare) / max(count, 1)).astype(int)])


def parts(X: Any, y: np.ndarray, rate: float, seed: int) -> list[Part]:
    """The three parts of the split, with `rate` of the observations dropped from all."""
    return parts_of(Panel.read(drop(X, rate, seed)), y, seed)


def parts_of(panel: Panel, y: np.ndarray, seed: int) -> list[Part]:
    return [(panel.take(chosen), y[chosen]) for chosen in split(y, seed)]


def evaluate(
    classifier: NeuralSDEClassifier, training: Part, validation: Part, test: Part
) -> dict[str, Any]:
    """Trains it, and gives its accuracy and cross-entropy on the test part."""
    classifier.fit(*training, validation=validation)
    X, y = test
    probabilities = classifier.predict_proba(X)
    return {
        "accuracy": float(accuracy_score(y, classifier.classes_[probabilities.argmax(1)])),
        "loss": float(log_loss(y, probabilities, labels=classifier.classes_)),
        "epochs": len(classifier.history_["train_loss"]),
    }
