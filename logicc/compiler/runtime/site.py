"""Where in a rule something comes from, so that an error can point there."""

from __future__ import annotations

from typing import ClassVar

from logicc.errors import LogicError, Place
from logicc.logic.tree import Expr, true


class Site:
    """Where in a rule a node comes from. All sites are equal, so that they never prevent sharing."""

    __slots__ = ("expr", "rule")
    NOWHERE: ClassVar[Site]

    def __init__(self, rule: Expr, expr: Expr) -> None:
        self.rule, self.expr = rule, expr

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site)

    def error(self, message: str, kind: type[LogicError] = LogicError) -> LogicError:
        if self is Site.NOWHERE:
            return kind(message)
        text = str(self.rule)
        return kind(f"{message}\n  at {self.expr.place or Place(text, max(text.find(str(self.expr)), 0))}")


Site.NOWHERE = Site(true, true)
