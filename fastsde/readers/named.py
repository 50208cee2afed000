"""Where the files of an sktime data set are."""

import os
from pathlib import Path

from sktime import datasets
from sktime.datasets import tsc_dataset_names

from fastsde.readers.wording import suggestion

_SHIPPED = Path(datasets.__file__).parent / "data"


def data_set_files(name: str) -> dict[str, Path]:
    """By split. sktime ships a few sets, and downloads the archives' others once."""
    shipped = [path.parent.name for path in _SHIPPED.glob("*/*_TRAIN.ts")]
    names = [*shipped, *tsc_dataset_names.univariate, *tsc_dataset_names.multivariate]
    known = next((each for each in names if each.casefold() == name.casefold()), None)
    if known is None:
        raise FileNotFoundError(
            f"There is no file or sktime data set named {name!r}.{suggestion(name, names)}"
        )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fastsde"
    folder = (_SHIPPED if known in shipped else cache) / known
    files = {split: folder / f"{known}_{split.upper()}.ts" for split in ("train", "test")}
    if not all(path.is_file() for path in files.values()):
        try:
            datasets.load_UCR_UEA_dataset(known, split="train", extract_path=str(cache))
        except Exception as error:
            raise OSError(
                f"sktime could not download {known} ({type(error).__name__}). Fetch it from "
                "timeseriesclassification.com, and pass its file."
            ) from error
    return files
