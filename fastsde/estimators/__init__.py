"""sktime estimators on the neural SDEs. Only the names in `__all__` are public."""

from importlib.util import find_spec

if not all(map(find_spec, ("sktime", "sklearn", "pandas", "tqdm"))):
    raise ImportError("fastsde.estimators needs an extra: pip install 'fastsde[estimators]'")

from fastsde.estimators.classifier import NeuralSDEClassifier
from fastsde.estimators.forecaster import NeuralSDEForecaster
from fastsde.estimators.imputer import NeuralSDEImputer
from fastsde.estimators.missing import drop
from fastsde.estimators.regressor import NeuralSDERegressor
from fastsde.estimators.saving import load, save

__all__ = [
    "NeuralSDEClassifier",
    "NeuralSDEForecaster",
    "NeuralSDEImputer",
    "NeuralSDERegressor",
    "drop",
    "load",
    "save",
]
