"""Names for what the language's constructors accept. Importing torch or SymPy here would slow every parse."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from logicc.logic.rules import Rule, RuleSet
    from logicc.logic.tree import Expr


class SympyExpr(Protocol):
    """A SymPy Boolean, relation or term."""

    @property
    def free_symbols(self) -> object: ...


class TensorLike(Protocol):
    """A `torch.Tensor`."""

    requires_grad: bool


FormulaLike: TypeAlias = "Expr | SympyExpr"
"""Something that is true or false."""
TermLike: TypeAlias = "Expr | SympyExpr | TensorLike | float | str"
"""Something that has a value. A string is a value too, and is not parsed."""
Domain: TypeAlias = "Expr | TensorLike | Iterable[object]"
"""What a quantifier ranges over: a name, a tensor's rows, a list, set or range, a dict or a graph."""
Variables: TypeAlias = "Expr | str | Sequence[Expr | str]"
"""The variable of a quantifier, or several."""
OneRule: TypeAlias = "str | FormulaLike | Rule | RuleSet"
RulesLike: TypeAlias = "OneRule | Iterable[OneRule] | Mapping[str, str | FormulaLike]"
"""Rules as text or as trees, alone, in a list, or in a dict by name."""
ListedValue: TypeAlias = Any
"""A member of a listed domain: a number, a string, a tuple of those, or anything hashable that a model takes."""
Binding: TypeAlias = object
"""What a call binds to a name: a tensor, number, array, frame, graph, list, or anything that a model takes."""
