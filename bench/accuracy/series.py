"""Public series, with the length of their season."""

import functools
from pathlib import Path

import pandas as pd
from sktime import datasets

# These come with sktime and statsmodels.
SEASONS = {
    "Airline passengers": 12,
    "CO2 at Mauna Loa": 12,
    "El Nino temperatures": 12,
    "Prescriptions": 12,
    "US real GDP": 1,
    "US consumption": 1,
    "Sunspots": 11,
    "Lynx": 10,
    "Nile": 1,
}
# From Hyndman's Time Series Data Library, under their names in github.com/jbrownlee/Datasets.
FILES = {
    "Champagne sales": ("monthly_champagne_sales.csv", 12),
    "Car sales": ("monthly-car-sales.csv", 12),
    "Writing paper sales": ("monthly-writing-paper-sales.csv", 12),
    "Robberies": ("monthly-robberies.csv", 12),
    "Nottingham temperatures": ("monthly-mean-temp.csv", 12),
    "Daily births": ("daily-total-female-births.csv", 7),
    "Melbourne weekly minima": ("daily-min-temperatures.csv", 52),
}


def season(name: str) -> int:
    return SEASONS[name] if name in SEASONS else FILES[name][1]


@functools.cache
def load(name: str, folder: Path = Path()) -> pd.Series:
    """The values alone, so that a forecaster gets no hint of the season from dates."""
    if name in FILES:
        y = pd.read_csv(folder / FILES[name][0]).iloc[:, 1].astype(float)
        return y.groupby(y.index // 7).mean()[: len(y) // 7] if "weekly" in name else y
    from statsmodels import datasets as more

    loaders = {
        "Airline passengers": datasets.load_airline,
        "CO2 at Mauna Loa": lambda: more.co2.load().data.co2.resample("MS").mean().interpolate(),
        "El Nino temperatures": lambda: more.elnino.load().data.set_index("YEAR").stack(),
        "Prescriptions": datasets.load_PBS_dataset,
        "US real GDP": lambda: more.macrodata.load().data.realgdp,
        "US consumption": lambda: more.macrodata.load().data.realcons,
        "Sunspots": lambda: more.sunspots.load().data.SUNACTIVITY,
        "Lynx": datasets.load_lynx,
        "Nile": lambda: more.nile.load().data.volume,
    }
    return pd.Series(loaders[name]().to_numpy(float))
