"""Compile first-order logic into fast, correct PyTorch losses."""

from logicc import grounded as _grounded  # noqa: F401  (gives trees their `.value`)
from logicc.api import compile_logic, logic_to_loss
from logicc.budgets import limits
from logicc.checking import Finding, check
from logicc.compilers import LinearThresholdUnitCompiler, LogicCompiler, SemanticLossCompiler, TNormCompiler
from logicc.crf import CRF
from logicc.errors import ConflictError, CycleError, LimitError, LogicError, ParseError
from logicc.grounding import Constant, Function, Predicate
from logicc.logic import *  # noqa: F403
from logicc.logic import __all__ as _language
from logicc.losses.combined import CombinedLoss
from logicc.losses.expression import CompiledExpression
from logicc.losses.logic_loss import LogicLoss
from logicc.losses.multiplier import Multiplier
from logicc.losses.reports import Report
from logicc.tnorms import *  # noqa: F403
from logicc.tnorms import __all__ as _back_ends

__version__ = "0.1.0"
__all__ = [
    "CRF", "CombinedLoss", "CompiledExpression", "ConflictError", "Constant", "CycleError", "Finding",
    "Function", "LimitError",
    "LinearThresholdUnitCompiler", "LogicCompiler", "LogicError", "LogicLoss", "Multiplier", "ParseError",
    "Predicate", "Report", "SemanticLossCompiler", "TNormCompiler", "check",
    "compile_logic", "limits", "logic_to_loss",
]  # fmt: skip
__all__ += _language
__all__ += _back_ends

_IN_PYSIGNET = {
    "consistency_report": "logic_to_loss(rules, predicates).report(**bindings), and add the reports of batches with +",
    "ConsistencyReport": "logic_to_loss(rules, predicates).report(**bindings), and add the reports of batches with +",
    "ConsistencyChecker": "compile_logic(rules, predicates)(**bindings, return_boolean=True)",
}


def __getattr__(name: str) -> object:
    advice = f". Use {_IN_PYSIGNET[name]}" if name in _IN_PYSIGNET else ""
    raise AttributeError(f"module 'logicc' has no attribute {name!r}{advice}")
