"""Time series from files and from sktime's data sets. Only the names in `__all__` are public."""

try:
    import pandas  # noqa: F401
    import pyarrow  # noqa: F401
    import sktime  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Reading data needs {error.name}: pip install 'fastsde[estimators]'", name=error.name
    ) from None

from fastsde.readers.sources import read

__all__ = ["read"]
