"""matplotlib, which is loaded only when a result is plotted."""

from typing import Any


def axes_or_new(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install 'fastsde[plots]'") from error
    return pyplot.subplots(layout="constrained")[1]
