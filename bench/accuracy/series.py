"""Public series that come with sktime and statsmodels, with the length of their season."""

import functools

import pandas as pd
from sktime import datasets

# The horizon is one season, or eight steps where there is none.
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


@functools.cache
def load(name: str) -> pd.Series:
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
