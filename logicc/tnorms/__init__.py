"""Back ends: t-norms, aggregators, and the interface for your own."""

from logicc.tnorms.aggregators import Aggregator, Max, Mean, Min, PMean, PMeanError
from logicc.tnorms.base import TNorm
from logicc.tnorms.families import (
    GodelTNorm,
    LukasiewiczTNorm,
    MixedTNorm,
    ProductTNorm,
    RProductTNorm,
    SProductTNorm,
)

__all__ = [
    "Aggregator", "GodelTNorm", "LukasiewiczTNorm", "Max", "Mean", "Min", "MixedTNorm", "PMean", "PMeanError",
    "ProductTNorm", "RProductTNorm", "SProductTNorm", "TNorm",
]  # fmt: skip
