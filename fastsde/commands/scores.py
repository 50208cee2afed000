"""How good predictions are, beside those of a baseline that never looks at a series."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from fastsde.commands.data import Examples
from fastsde.commands.outputs import short
from fastsde.readers.labels import label_key
from fastsde.readers.wording import listed

_COVERAGE = 0.9


def metric(examples: Examples) -> str:
    return "RMSE" if examples.is_regression else "accuracy"


def figure(value: float, examples: Examples) -> str:
    return f"{value:.4g}" if examples.is_regression else f"{value:.3f}"


def score(estimator: Any, examples: Examples, predictions: np.ndarray | None = None) -> float:
    predictions = estimator.predict(examples.X) if predictions is None else predictions
    if examples.is_regression:
        return _errors(examples.y, predictions)["RMSE"]
    return float(np.mean(np.asarray(predictions).astype(str) == _labels(estimator, examples)))


def report(estimator: Any, name: str, training: Examples, test: Examples) -> tuple[float, str]:
    """The score on `test`, and tables of the other figures."""
    make = _regression_report if test.is_regression else _classification_report
    return make(estimator, name, training, test)


def _classification_report(
    estimator: Any, name: str, training: Examples, test: Examples
) -> tuple[float, str]:
    labels, classes = _labels(estimator, test), estimator.classes_.astype(str)
    usual = pd.Series(training.y).value_counts().idxmax()
    contenders = {
        name: estimator.predict_proba(test.X),
        f"baseline: always {short(usual)}": np.tile(classes == usual, (len(labels), 1)),
    }
    tables, rows = [], {}
    for title, chances in contenders.items():
        tables.append(table := _by_class(labels, classes, chances))
        present = table[table["series"] > 0]
        rows[title] = {
            "accuracy": np.average(present["recall"], weights=present["series"]),
            "balanced accuracy": present["recall"].mean(),
            "AUROC": table["AUROC"].mean(),
        }
    text = f"{_shown(pd.DataFrame(rows).T, '.3f')}\n\n{_shown(tables[0].rename(short), '.3f')}"
    return rows[name]["accuracy"], text


def _by_class(labels: np.ndarray, classes: np.ndarray, chances: np.ndarray) -> pd.DataFrame:
    """AUROC sets a class against the rest, and is NaN unless the test has series of both."""
    names = np.union1d(classes, labels)
    precision, recall, f1, count = metrics.precision_recall_fscore_support(
        labels, classes[chances.argmax(1)], labels=names, zero_division=np.nan
    )
    areas = {
        name: metrics.roc_auc_score(labels == name, column)
        for name, column in zip(classes, chances.T, strict=True)
        if 0 < (labels == name).sum() < len(labels) and np.isfinite(column).all()
    }
    columns = {"series": count.astype(int), "precision": precision, "recall": recall, "F1": f1}
    return pd.DataFrame(columns, names).assign(AUROC=pd.Series(areas, dtype=float))


def _regression_report(
    estimator: Any, name: str, training: Examples, test: Examples
) -> tuple[float, str]:
    rows = {
        name: _errors(test.y, estimator.predict(test.X)),
        "baseline: the training mean": _errors(test.y, np.full(len(test.y), training.y.mean())),
    }
    lower, upper = estimator.predict_interval(test.X, coverage=_COVERAGE).T
    held = np.mean((lower <= test.y) & (test.y <= upper))
    return rows[name]["RMSE"], (
        f"{_shown(pd.DataFrame(rows).T, '.4g')}\n\nThe {_COVERAGE:.0%} intervals, "
        f"{np.mean(upper - lower):.4g} wide, hold {held:.0%} of the test targets."
    )


def _errors(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    squared = float(np.mean((predictions - targets) ** 2))
    return {
        "RMSE": squared**0.5,
        "MAE": float(np.mean(np.abs(predictions - targets))),
        "R2": 1 - squared / targets.var() if np.ptp(targets) else np.nan,
    }


def _labels(estimator: Any, examples: Examples) -> np.ndarray:
    """Spelt as the model's classes are: one file may write a class as 1.0 and another as 1."""
    classes = [str(name) for name in estimator.classes_]
    numeric = {label_key(name): name for name in classes if name.lstrip("+-")[:1].isdigit()}
    labels = [str(label) for label in examples.y]
    labels = [each if each in classes else numeric.get(label_key(each), each) for each in labels]
    if unknown := sorted(set(labels) - set(classes)):
        warnings.warn(
            f"The labels {listed(unknown)} count as mistakes: the model knows only "
            f"{listed(classes)}.",
            stacklevel=1,
        )
    return np.array(labels)


def _shown(table: pd.DataFrame, form: str) -> str:
    return table.to_string(float_format=lambda value: format(value, form), na_rep="-", col_space=8)
