"""What gives symbols a meaning: predicates, functions and constants."""

from logicc.grounding.constant import Constant
from logicc.grounding.models import Function, Predicate

__all__ = ["Constant", "Function", "Predicate"]
