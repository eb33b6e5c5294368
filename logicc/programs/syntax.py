"""Reads clauses. A term or atom is a `Variable`, or a tuple of a name and its arguments."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput

from logicc.budgets import MAX_DEPTH
from logicc.errors import LimitError, Place, parse_error
from logicc.logic.parser import checked_text, load_grammar

Term = Any
_anonymous = itertools.count()


@dataclass(frozen=True)
class Variable:
    name: str
    serial: int = -1  # each `_` is a variable of its own


def show(term: Term) -> str:
    if isinstance(term, Variable):
        return term.name
    return term[0] if len(term) == 1 else f"{term[0]}({','.join([show(part) for part in term[1:]])})"


def subterms(atom: Term) -> Iterator[tuple[Term, int]]:
    """The atom's arguments and their parts, each with the number of function symbols around it."""
    stack = [(part, 0) for part in atom[:0:-1]]
    while stack:
        term, depth = stack.pop()
        yield term, depth
        if not isinstance(term, Variable):
            stack.extend((part, depth + 1) for part in term[:0:-1])


def nesting(atom: Term) -> int:
    return max([depth for _, depth in subterms(atom)], default=0)


def variables_in(*atoms: Term) -> list[Variable]:
    return list(dict.fromkeys(term for atom in atoms for term, _ in subterms(atom) if isinstance(term, Variable)))


@dataclass(frozen=True)
class Clause:
    head: Term
    positive: tuple[Term, ...]
    negative: tuple[Term, ...]

    @property
    def atoms(self) -> tuple[Term, ...]:
        return self.head, *self.positive, *self.negative

    def __str__(self) -> str:
        body = [*map(show, self.positive), *[f"not {show(atom)}" for atom in self.negative]]
        return f"{show(self.head)} :- {', '.join(body)}." if body else f"{show(self.head)}."


class _Builder(Transformer):
    def program(self, clauses: list[Any]) -> list[Any]:
        return clauses

    def clause(self, parts: list[Any]) -> tuple[Clause, Token]:
        (head, token), *body = parts
        sides = [tuple(dict.fromkeys(atom for atom, negated in body if negated == side)) for side in (False, True)]
        return Clause(head, *sides), token

    def literal(self, parts: list[Any]) -> tuple[Term, bool]:
        return parts[-1][0], len(parts) == 2

    def atom(self, parts: list[Any]) -> tuple[Term, Token]:
        name = str(parts[0])
        if parts[0].type == "QUOTED":
            name = name[1:-1] if re.fullmatch(r"[a-z]\w*", name[1:-1]) and name[1:-1] != "not" else repr(name[1:-1])
        elif name[0].isupper() and len(parts) == 1:  # a capital of another script
            return Variable(name), parts[0]
        return (name, *[term for term, _ in parts[1:]]), parts[0]

    def variable(self, parts: list[Any]) -> tuple[Term, Token]:
        return Variable(str(parts[0]), next(_anonymous) if parts[0] == "_" else -1), parts[0]

    def integer(self, parts: list[Any]) -> tuple[Term, Token]:
        return (str(int(parts[0].replace("−", "-"))),), parts[0]


@cache
def _parser() -> Lark:
    return load_grammar("program.lark", start=["program", "atom"], transformer=_Builder())


def _parse(text: str, start: str) -> Any:
    code = re.sub(r"%.*|'.*?'|\".*?\"", "", text)
    if max(itertools.accumulate(1 if c == "(" else -1 for c in re.findall(r"[()]", code)), default=0) > MAX_DEPTH + 1:
        raise LimitError(f"A term is past the nesting limit of {MAX_DEPTH} levels.")
    try:
        return _parser().parse(text, start)
    except UnexpectedInput as error:
        token = getattr(error, "token", None)
        at = len(text.rstrip()) if token is not None and token.type == "$END" else error.pos_in_stream or 0
        expected = getattr(error, "expected", ())
        if re.match(r"\w*\s*(\\=|!=|[=<>])", text[at : at + 99]):
            fix = "Comparisons are not supported. Pass a table for one, such as different(X, Y)."
        elif token is not None and token.type == "VARIABLE" and "WORD" in expected:
            fix = "A predicate's name starts with a small letter; capitals are variables."
        elif "RPAR" in expected and "DOT" not in expected:
            fix = "A comma or a closing bracket is missing."
        elif "DOT" in expected:
            fix = "Put a comma between literals, and a full stop after each clause."
        else:
            fix = "A clause looks like `head(X) :- body(X), not other(X).`"
        raise parse_error(f"Cannot read the program here. {fix}", Place(text, at)) from None


def parse_program(text: str) -> list[Clause]:
    text, clauses = checked_text(text), []
    arities: dict[str, int] = {}
    for clause, token in _parse(text, "program"):
        place = Place(text, token.start_pos)
        if any(isinstance(atom, Variable) for atom in clause.atoms):
            raise parse_error("A predicate's name starts with a small letter; capitals are variables.", place)
        safe = {*variables_in(*clause.positive), *set(variables_in(clause.head)) & set(variables_in(*clause.negative))}
        for variable in variables_in(*clause.atoms):
            if variable not in safe:
                raise parse_error(
                    f"The clause is unsafe: nothing bounds {variable.name}. Use it in a positive literal.",
                    place,
                )
        for name, *arguments in clause.atoms:
            if arities.setdefault(name, len(arguments)) != len(arguments):
                raise parse_error(
                    f"{name} has {len(arguments)} argument(s) here, but {arities[name]} before. Make them agree.", place
                )
        clauses.append(clause)
    return clauses


def parse_atom(text: str) -> Term:
    atom, _ = _parse(checked_text(text), "atom")
    if isinstance(atom, Variable) or variables_in(atom):
        raise parse_error(
            "An atom of an interpretation has no variables. Start names with a small letter.", Place(text, 0)
        )
    return atom
