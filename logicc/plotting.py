"""matplotlib, which is an extra."""

from typing import Any

from logicc.errors import LogicError


def new_axes(width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise LogicError('Plots need matplotlib. Install the "plot" extra.') from None
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
