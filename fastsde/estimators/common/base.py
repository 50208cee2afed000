"""What all four estimators tell sktime, and their `save` method."""

from pathlib import Path
from typing import Any, ClassVar

from sktime.base import BaseEstimator

from fastsde.estimators.saving import archive


class SDEEstimator(BaseEstimator):
    _tags: ClassVar[dict[str, Any]] = {
        "authors": "fastsde developers",
        "maintainers": "fastsde developers",
        "capability:multivariate": True,
        "capability:unequal_length": True,
        "capability:missing_values": True,
        "capability:categorical_in_X": False,
        "capability:random_state": True,
        "property:randomness": "derandomized",
    }

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are a constructor's locals(). sktime wants each option as an attribute."""
        vars(self).update({k: v for k, v in arguments.items() if k not in ("self", "__class__")})
        super().__init__()

    def save(self, path: Any = None, serialization_format: str = "pickle") -> Any:
        """`fastsde.estimators.save` for a path that ends in .npz. Otherwise, sktime's pickle."""
        if isinstance(path, str | Path) and Path(path).suffix.casefold() == ".npz":
            return archive.save(self, path)
        return super().save(path, serialization_format)
