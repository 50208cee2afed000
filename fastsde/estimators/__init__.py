"""sktime estimators on the neural SDEs. Only the names in `__all__` are public."""

from importlib.util import find_spec

if not all(map(find_spec, ("sktime", "sklearn", "pandas", "tqdm"))):
    raise ImportError("fastsde.estimators needs an extra: pip install 'fastsde[estimators]'")

from fastsde.estimators.common.missing import drop
from fastsde.estimators.forecasting.forecaster import NeuralSDEForecaster
from fastsde.estimators.imputing.imputer import NeuralSDEImputer
from fastsde.estimators.saving.archive import load, save
from fastsde.estimators.saving.migrations import alias_moved_modules
from fastsde.estimators.supervised.classifier import NeuralSDEClassifier
from fastsde.estimators.supervised.regressor import NeuralSDERegressor

alias_moved_modules()

__all__ = [
    "NeuralSDEClassifier",
    "NeuralSDEForecaster",
    "NeuralSDEImputer",
    "NeuralSDERegressor",
    "drop",
    "load",
    "save",
]
