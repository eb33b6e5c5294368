"""A score, which is a sum of table entries at classes, as one rule for each addend."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from logicc.errors import LogicError
from logicc.logic.aggregates import Aggregation, is_over_rows
from logicc.logic.kinds import TermLike
from logicc.logic.parser import parse
from logicc.logic.quantifiers import ForAll
from logicc.logic.rules import Rule
from logicc.logic.tree import Arithmetic, Compare, Expr, Unary

_FORM = "A score is a sum of table entries at classes, such as sum(Move[Tag(t), Tag(t + 1)] for t in Words)"


def score_rules(score: TermLike) -> list[Rule]:
    """Each reads `forall ...: addend >= 0`, so that its names, cases and ends mean what they do in any rule."""
    term: object = score
    if isinstance(score, str):
        compared = parse(f"0 <= ({score}\n)") if "\n" in score or "#" in score else parse(f"{score} >= 0")
        is_term = isinstance(compared, Compare)
        term = compared.children[compared.label == "<="] if is_term else None  # type: ignore[union-attr]
    if not isinstance(term, Expr) or not term.is_term:
        raise LogicError(f"{_FORM}, and not {str(score)[:100]!r}.")
    return [Rule("score", formula) for formula in _addends(term, lambda addend: addend)]


def _has_sum(term: Expr) -> bool:
    return any(isinstance(node, Aggregation) for node in term.walk())


def _addends(term: Expr, scaled: Callable[[Expr], Expr], is_in_sum: bool = False) -> Iterator[Expr]:
    """`scaled` applies the signs and factors that stand around the term. The cases of a sum are not split."""
    signs = term.label if isinstance(term, Arithmetic) else ()
    inner = [position for position, child in enumerate(term.children) if _has_sum(child)]
    if isinstance(term, Aggregation) and term.kind == "sum" and not any(map(is_over_rows, term.binders)):
        for body in _addends(term.body, scaled, True):
            yield ForAll(list(term.binders), body, where=term.guard)
    elif signs and set(signs) <= {"+", "-"} and (inner or not is_in_sum):
        for sign, child in zip(("+", *signs), term.children):
            yield from _addends(child, scaled if sign == "+" else lambda x: scaled(Unary("-", x)), is_in_sum)
    elif not _has_sum(term):
        yield Compare(">=", scaled(term), 0)
    elif isinstance(term, Unary) and term.label == "-":
        yield from _addends(term.children[0], lambda x: scaled(Unary("-", x)), is_in_sum)
    elif signs and set(signs) <= {"*", "/"} and len(inner) == 1 and ("*", *signs)[inner[0]] == "*":
        before, after = term.children[: inner[0]], term.children[inner[0] + 1 :]
        yield from _addends(term.children[inner[0]], lambda x: scaled(Arithmetic(signs, *before, x, *after)), is_in_sum)
    else:
        raise LogicError(f"{_FORM}. Sums can be added and scaled, but `{term}` is not made so.")
