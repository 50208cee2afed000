"""One file for a fitted estimator: a NumPy .npz of plain arrays, one of which holds JSON.

An estimator gives its fitted state with `_export()`, and takes it back with `_restore(state)`.
"""

import dataclasses
import datetime
import json
import os
import zipfile
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import torch

import fastsde
from fastsde.estimators.common import options
from fastsde.estimators.saving import migrations
from fastsde.files import replacing

FORMAT, VERSION = "fastsde-estimator", 3
# The only classes that a file can name.
ESTIMATORS = (
    "NeuralSDEClassifier",
    "NeuralSDEForecaster",
    "NeuralSDEImputer",
    "NeuralSDERegressor",
)


def save(
    estimator: Any, path: str | os.PathLike[str], *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Writes a fitted estimator to `path`, whole or not at all.

    `metadata` is a dict of your own plain values, which comes back as `load(path).metadata_`.
    """
    name = type(estimator).__name__
    if name not in ESTIMATORS or type(estimator) is not _class_named(name):
        raise TypeError(f"save takes one of {ESTIMATORS}, and then the path, not a {name}.")
    estimator.check_is_fitted()
    parameters = estimator.get_params(deep=False)
    del parameters["device"]
    if isinstance(parameters["random_state"], np.random.RandomState | np.random.Generator):
        parameters["random_state"] = None
    arrays: dict[str, Any] = {}
    contents = {
        "estimator": name,
        "parameters": parameters,
        "state": estimator._export(),
        "has_own_noise": migrations.has_own_noise(estimator),
        "metadata": getattr(estimator, "metadata_", {}) if metadata is None else metadata,
    }
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": fastsde.__version__,
        "contents": _pack(contents, arrays),
    }
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def load(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Any:
    """The estimator that `save` wrote, ready to predict on `device`. Nothing is unpickled."""
    options.check({"device": device})
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                # NumPy stops where an array's own header says, which may be before the checksum.
                if damaged := zipfile.ZipFile(file).testzip():
                    raise zipfile.BadZipFile(f"The checksum of {damaged} is wrong.")
                header = None if "_obj" in arrays else json.loads(arrays["header"].tobytes())
                if header is not None and header["format"] != FORMAT:
                    raise ValueError(f"The format is {header['format']!r}.")
                if header and header["version"] <= VERSION:
                    contents = _unpack(header["contents"], arrays)
                    return _rebuild(migrations.upgraded(contents, header["version"]), device)
        except Exception as error:  # zipfile, its codecs and NumPy each have their own kinds
            raise ValueError(
                f"{path} is not a saved fastsde estimator, or it is cut short or damaged. "
                "Pass a file written by `fastsde train` or fastsde.estimators.save."
            ) from error
    if header is None:
        raise ValueError(
            f"{path} is one of sktime's pickles. If you trust it, open it with "
            "sktime.base.load, and save it under a name that ends in .npz."
        )
    raise ValueError(
        f"{path} has format version {header['version']}, and fastsde {fastsde.__version__} reads "
        f"up to version {VERSION}. Upgrade fastsde."
    )


def _class_named(name: str) -> Any:
    if name not in ESTIMATORS:
        raise ValueError(f"There is no estimator {name!r}.")
    return getattr(import_module("fastsde.estimators"), name)


def _rebuild(contents: dict[str, Any], device: str | torch.device) -> Any:
    options.check(contents["parameters"])
    estimator = _class_named(contents["estimator"])(**contents["parameters"], device=device)
    estimator._restore(contents["state"])
    if contents["has_own_noise"]:
        migrations.give_own_noise(estimator)
    estimator.metadata_ = contents["metadata"]
    return estimator


def _pack(value: Any, arrays: dict[str, Any]) -> Any:
    """`value` as JSON, in which each object is {kind: contents}. Arrays are put in `arrays`."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_pack(item, arrays) for item in value]
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        return _pack(vars(value) if dataclasses.is_dataclass(value) else value._asdict(), arrays)
    if isinstance(value, tuple):
        return {"tuple": _pack(list(value), arrays)}
    if isinstance(value, Mapping):
        return {"dict": [_pack(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, torch.Tensor):
        return {"tensor": _pack(value.numpy(force=True), arrays)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"objects": _pack(value.tolist(), arrays)}
    if isinstance(value, np.ndarray):
        arrays[name := f"array{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, datetime.date):
        return {"time" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    raise TypeError(
        f"Cannot save {value!r}: labels, channel names and metadata must be text, numbers or "
        f"dates, not {type(value).__name__}. Convert them with str()."
    )


def _unpack(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    readers: dict[str, Any] = {
        "tuple": tuple,
        "dict": dict,
        "tensor": torch.tensor,
        "objects": lambda items: np.fromiter(items, object),
        "array": arrays.__getitem__,
        "bytes": bytes.fromhex,
        "time": pd.Timestamp,
        "date": datetime.date.fromisoformat,
    }
    return readers[kind](_unpack(contents, arrays))
