"""Reading a large long table, beside pandas, which neither checks, sorts nor indexes it."""

import functools

import numpy as np
import pandas as pd
import pytest

from fastsde.readers import read

SERIES, LENGTH, CHANNELS = 10_000, 100, list("abcdef")
GERMAN = {"sep": ";", "decimal": ","}


def table(digits=4):
    """A million rows of six channels, with 30% of the values missing."""
    random = np.random.default_rng(0)
    values = random.normal(size=(SERIES * LENGTH, len(CHANNELS))).round(digits)
    values[random.random(values.shape) < 0.3] = np.nan
    return pd.DataFrame(values, columns=CHANNELS).assign(
        id=np.repeat([f"s{number}" for number in range(SERIES)], LENGTH),
        time=np.tile(np.arange(LENGTH), SERIES),
        label=np.repeat(random.choice(["up", "down"], SERIES), LENGTH),
    )


def dated():
    seconds = pd.to_timedelta(37 * np.arange(SERIES * LENGTH), "s")
    return table().assign(time=pd.Timestamp("2024-01-01") + seconds)


def readings():
    rows = table().head(SERIES * LENGTH // 4)
    return rows.melt(["id", "time", "label"]).dropna().sort_index()


def pivoted(path):
    return pd.read_csv(path).pivot(index=["id", "time"], columns="variable", values="value")


# The table, how it is saved, and how pandas reads it.
FILES = {
    "plain": (table, {}, pd.read_csv),
    "17 digits": (lambda: table(17), {}, pd.read_csv),
    "shuffled rows": (lambda: table().sample(frac=1, random_state=0), {}, pd.read_csv),
    "dates": (dated, {}, functools.partial(pd.read_csv, parse_dates=["time"])),
    "decimal commas": (table, GERMAN, functools.partial(pd.read_csv, **GERMAN)),
    "quoted, with NA": (table, {"na_rep": "NA", "quoting": 2}, pd.read_csv),
    "a row for each reading": (readings, {}, pivoted),
    "line breaks in cells": (lambda: table().replace("up", "u\np"), {}, pd.read_csv),
}


ROWS = [pytest.param(row, marks=[pytest.mark.full] * (row != "plain")) for row in FILES]


@pytest.fixture(scope="module", params=ROWS)
def file(request, tmp_path_factory):
    make, saving, _ = FILES[request.param]
    path = tmp_path_factory.mktemp("reading") / "table.csv"
    make().to_csv(path, index=False, **saving)
    yield request.param, path
    path.unlink()


@pytest.mark.parametrize("library", ["fastsde", "pandas"])
def test_reading(measure, file, library):
    row, path = file
    reader = read if library == "fastsde" else FILES[row][2]
    measure(lambda: reader(path), "reading", row, library, seconds=0)
