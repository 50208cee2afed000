"""What all four estimators tell sktime, and their `save` method."""

from pathlib import Path
from typing import Any, ClassVar

from sktime.base import BaseEstimator

from fastsde.estimators.common.randomness import seeded_layers
from fastsde.estimators.saving import archive, migrations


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

    # What is saved, from attributes of these names after an underscore, and each record's class.
    _saved: ClassVar[dict[str, Any]]

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are a constructor's locals(). sktime wants each option as an attribute."""
        self.__dict__.update({k: v for k, v in arguments.items() if k not in ("self", "__class__")})
        super().__init__()

    def save(self, path: Any = None, serialization_format: str = "pickle") -> Any:
        """`fastsde.estimators.save` for a path that ends in .npz. Otherwise, sktime's pickle."""
        if isinstance(path, str | Path) and Path(path).suffix.casefold() == ".npz":
            return archive.save(self, path)
        return super().save(path, serialization_format)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "network_" in state:
            migrations.upgrade_unpickled(self)

    def _build(self) -> None:
        with seeded_layers(self._seed):
            self.network_: Any = self._make_network().float().eval()

    def _export(self) -> dict[str, Any]:
        return {"history": self.history_} | {key: getattr(self, f"_{key}") for key in self._saved}

    def _restore(self, state: dict[str, Any]) -> None:
        self.history_ = state["history"]
        for key, kind in self._saved.items():
            setattr(self, f"_{key}", kind(**state[key]) if kind and state[key] else state[key])
