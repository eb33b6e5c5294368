"""Reads clauses. A term or atom is a `Variable`, or a tuple of a name and its arguments."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from lark import Lark, Token, Transformer, UnexpectedInput

from logicc.budgets import MAX_DEPTH
from logicc.errors import LimitError, Place, parse_error
from logicc.logic.parser import checked_text, grammar_text
from logicc.programs import built_ins
from logicc.programs.comments import QUOTED, without_comments

Term: TypeAlias = Any  # a `Variable`, or a tuple of a name and its arguments. Plain tuples hash and compare fastest
_DIFFERENT = "!="  # no predicate can have this name
_SMALL_LETTER = "A predicate's name starts with a small letter; capitals are variables."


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


def signature(atom: Term) -> built_ins.Signature:
    return atom[0], len(atom) - 1


@dataclass(frozen=True)
class Clause:
    head: Term
    positive: tuple[Term, ...]
    negative: tuple[Term, ...]
    different: tuple[Term, ...] = ()  # each is like an atom with two arguments, which must differ
    fails: bool = False  # the body holds `false`

    @property
    def atoms(self) -> tuple[Term, ...]:
        return self.head, *self.positive, *self.negative

    def wildcards(self, negated: Term) -> list[Variable]:
        """The variables that only this negative literal has: `not e(X, _)` holds if e(X, Y) holds for no Y."""
        bound = variables_in(self.head, *self.positive)
        return [variable for variable in variables_in(negated) if variable not in bound]

    def __str__(self) -> str:
        body = [*map(show, self.positive), *[f"not {show(atom)}" for atom in self.negative]]
        body += [f"{show(left)} != {show(right)}" for _, left, right in self.different] + ["false"] * self.fails
        return f"{show(self.head)} :- {', '.join(body)}." if body else f"{show(self.head)}."


def terms_of(clauses: Iterable[Clause]) -> list[Term]:
    """The atoms and the inequalities, whose arguments are all the terms of a program."""
    return [atom for clause in clauses for atom in (*clause.atoms, *clause.different)]


class _Literal(NamedTuple):
    atom: Term
    offset: int
    negations: int = 0


class _Written(NamedTuple):
    term: Term
    token: Token  # its first


class _Builder(Transformer):
    def program(self, clauses: list[list[_Literal]]) -> list[list[_Literal]]:
        return clauses

    def clause(self, parts: list[Any]) -> list[_Literal]:
        """The head, and then the body."""
        return [self.holds(parts), *parts[1:]]

    def holds(self, parts: list[_Written]) -> _Literal:
        return _Literal(parts[0].term, parts[0].token.start_pos or 0)

    def different(self, parts: tuple[_Written, Token, _Written]) -> _Literal:
        left, sign, right = parts
        return _Literal((_DIFFERENT, left.term, right.term), sign.start_pos or 0)

    def negated(self, parts: tuple[Token, _Literal]) -> _Literal:
        _, literal = parts
        return literal._replace(negations=literal.negations + 1)

    def bracketed(self, parts: list[_Literal]) -> _Literal:
        return parts[0]

    def atom(self, parts: list[Any]) -> _Written:
        name = str(parts[0])
        if parts[0].type == "QUOTED":
            name = name[1:-1] if re.fullmatch(r"[a-z]\w*", name[1:-1]) and name[1:-1] != "not" else repr(name[1:-1])
        elif name[0].isupper() and len(parts) == 1:  # a capital of another script
            return _Written(Variable(name), parts[0])
        return _Written((name, *[part.term for part in parts[1:]]), parts[0])

    def variable(self, parts: list[Token]) -> _Written:
        (token,) = parts
        return _Written(Variable(str(token), (token.start_pos or 0) if token == "_" else -1), token)

    def integer(self, parts: list[Token]) -> _Written:
        (token,) = parts
        return _Written((str(int(token.replace("−", "-"))),), token)


@cache
def _parser() -> Lark:
    return Lark(
        grammar_text("program.lark"), parser="lalr", lexer="basic", start=["program", "atom"], transformer=_Builder()
    )


def _parse(text: str, start: str) -> Any:
    code = without_comments(text)
    brackets = re.findall(r"[()]", re.sub(QUOTED, "", code))
    if max(itertools.accumulate(1 if c == "(" else -1 for c in brackets), default=0) > MAX_DEPTH + 1:
        raise LimitError(f"A term is past the nesting limit of {MAX_DEPTH} levels.")
    try:
        return _parser().parse(code, start)
    except UnexpectedInput as error:
        token = getattr(error, "token", None)
        at = len(code.rstrip()) if token is not None and token.type == "$END" else error.pos_in_stream or 0
        fix = _likely_fix(code, at, token and token.type, getattr(error, "expected", ()))
        raise parse_error(f"Cannot read the program here. {fix}", Place(text, at)) from None


def _likely_fix(code: str, at: int, found: str | None, expected: Collection[str]) -> str:
    """`found` and `expected` are kinds of token, as the grammar names them."""
    character, before = code[at : at + 1], re.sub(QUOTED, "", code[:at])
    if re.match(r"is\b|\w*\s*(=|@?[<>]|[-+*/]|\.\.)", code[at : at + 99]):
        return "Of arithmetic and comparisons, only X != Y is supported. Use a table for others, as in less(X, Y)."
    if character in (";", "|"):
        return "A clause has no `or`. Write one clause for each alternative."
    if character in ("!", "[", "{", "#"):
        return "Cuts, lists, choices and directives are not supported. A comment starts with %."
    if found == "_IF" and "WORD" in expected:
        return "Constraints and directives are not supported. Give the clause a head, as in `violated :- ...`."
    is_open = before.count("(") > before.count(")")
    if character == "," and is_open and "RPAR" in expected:
        return "Brackets hold one literal. To negate several, give them a clause of their own, and negate its head."
    follows_capital = character == "(" and re.search(r"\b[A-Z_]\w*$", before[-99:])
    if follows_capital or found == "VARIABLE" and "WORD" in expected:
        return _SMALL_LETTER
    if is_open and "RPAR" in expected:
        return "A comma or a closing bracket is missing."
    if "DOT" in expected:
        return "Put a comma between literals, and a full stop after each clause."
    return "A clause looks like `head(X) :- body(X), not other(X).`"


def parse_program(text: str) -> list[Clause]:
    text, clauses = checked_text(text), []
    written: list[list[_Literal]] = _parse(text, "program")
    for literal in itertools.chain.from_iterable(written):
        if isinstance(literal.atom, Variable):
            raise parse_error(_SMALL_LETTER, Place(text, literal.offset))
    defined = {signature(head.atom) for head, *_ in written}
    arities: dict[str, int] = {}
    for literals in written:
        clause, place = _clause(_with_numbered_wildcards(literals), defined, text), Place(text, literals[0].offset)
        _check_safety(clause, place)
        for name, *arguments in clause.atoms:
            if arities.setdefault(name, len(arguments)) != len(arguments):
                raise parse_error(
                    f"{name} has {len(arguments)} argument(s) here, but {arities[name]} before. Make them agree.", place
                )
        clauses.append(clause)
    return clauses


def _with_numbered_wildcards(literals: list[_Literal]) -> list[_Literal]:
    """Each `_` numbered within its clause, so that the layout of the text does not matter."""
    serials = itertools.count()

    def numbered(term: Term) -> Term:
        if isinstance(term, Variable):
            return term if term.serial < 0 else Variable(term.name, next(serials))
        return (term[0], *[numbered(part) for part in term[1:]])

    return [literal._replace(atom=numbered(literal.atom)) for literal in literals]


def _clause(literals: list[_Literal], defined: set[built_ins.Signature], text: str) -> Clause:
    """A program's own clauses for a predicate take the place of a built-in of that name."""
    positive: dict[Term, None] = {}
    negative: dict[Term, None] = {}
    different: dict[Term, None] = {}
    fails = False
    for atom, offset, negations in literals[1:]:
        built_in = None if signature(atom) in defined else signature(atom)
        if negations > 1:
            raise parse_error("A double negation is not supported. Leave out both.", Place(text, offset))
        if built_in in built_ins.UNSUPPORTED:
            raise parse_error(built_ins.refusal(signature(atom)), Place(text, offset))
        if built_in == built_ins.DIFFERENT or atom[0] == _DIFFERENT:
            if negations:
                raise parse_error("To make two terms equal, write the same one in both places.", Place(text, offset))
            different[_DIFFERENT, *atom[1:]] = None
        elif built_in in built_ins.TRUE or built_in in built_ins.FALSE:
            fails = fails or (built_in in built_ins.TRUE) == bool(negations)
        else:
            (negative if negations else positive)[atom] = None
    return Clause(literals[0].atom, tuple(positive), tuple(negative), tuple(different), fails)


def _check_safety(clause: Clause, place: Place) -> None:
    if clause.fails:
        return
    tests = (*clause.negative, *clause.different)
    uses = Counter(variable for test in tests for variable in variables_in(test))
    safe = {*variables_in(*clause.positive), *[variable for variable in variables_in(clause.head) if uses[variable]]}
    safe.update(v for v in variables_in(*clause.negative) if v.name.startswith("_") and uses[v] == 1)
    for variable in variables_in(clause.head, *tests):
        if variable not in safe:
            hint = ", or write _ for any value" if variable in variables_in(*clause.negative) else ""
            raise parse_error(
                f"The clause is unsafe: nothing bounds {variable.name}. Use it in a positive literal{hint}.", place
            )


def parse_atom(text: str) -> Term:
    atom, _ = _parse(checked_text(text), "atom")
    if isinstance(atom, Variable) or variables_in(atom):
        raise parse_error(
            "An atom of an interpretation has no variables. Start names with a small letter.", Place(text, 0)
        )
    return atom
