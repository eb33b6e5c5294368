"""Where rules come from: Python objects, rule files and DIMACS files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from logicc.budgets import MAX_TEXT
from logicc.errors import LimitError, LogicError, ParseError, Place, parse_error
from logicc.logic.parser import checked_text, parse
from logicc.logic.rules import Entry, Rule, RuleSet
from logicc.logic.tree import Expr, Name, Not, Or, as_formula, is_sympy, is_tensor, normal_name, services

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_WEIGHTED = re.compile(rf"(.*\S)\s+\[\s*({_NUMBER})\s*\]\s*")
_LIKE_A_WEIGHT = re.compile(
    r"""
      (?<![^\W_]) weight \s* [=:] \s* [-−+.]? \d                    # a weight=5, a (weight: 5)
    | [\[({] \s* (?:weight|wt|w) \s* (?:[=:]\s*)? [-−+.]? \d        # a [w=5], a [weight 5]
    | (?:^|\s) \[ \s* [-−+x×*]? (?:[.]?\d[-+\d.,/_e]*|inf|nan) [x×%]? \s* \] [\s:]* $  # a [-1], a [2,5], a [2x]
    | \[ \d* \. \d+ \] [\s:]* $                                     # a[2.0], though a[2] is a name with an index
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Some generators add a third number, such as the length of the clauses.
_HEADER = re.compile(r"p\s+cnf\s+([0-9]{1,18})\s+([0-9]{1,18})(\s+[0-9]+)?\s*(#.*|c\s.*)?", re.IGNORECASE)


def as_rules(source: object) -> Expr | RuleSet:
    """One formula or a rule set, from text, a tree, SymPy, a list or a dict."""
    if isinstance(source, Expr):
        return as_formula(source)
    if isinstance(source, RuleSet):
        return source
    if isinstance(source, str):
        return parse(source)
    if isinstance(source, Rule):
        return RuleSet((source,))
    if isinstance(source, os.PathLike):
        raise LogicError("A path is not a formula. Use read_rules(path) or read_dimacs(path).")
    if is_sympy(source) or is_tensor(source) or not isinstance(source, Iterable):
        return as_formula(source)
    entries: list[Entry] = []
    for key, member in source.items() if isinstance(source, Mapping) else ((None, m) for m in source):
        name, weight = (None, None) if key is None else _name_and_weight(str(key))
        rules = as_rules(member)
        if isinstance(rules, Expr):
            entries.append(Entry(name, weight, rules))
            continue
        for rule in rules:
            own = None if re.fullmatch(r"rule_\d+", rule.name) else rule.name
            full = own if name is None else f"{name}.{rule.name}"
            entries.append(Entry(full, rule.weight * (1.0 if weight is None else weight), rule.formula))
    return RuleSet.of(entries)


def _name_and_weight(key: str) -> tuple[str, float | None]:
    if weighted := _WEIGHTED.fullmatch(key):
        return normal_name(weighted[1]), float(weighted[2])
    if _LIKE_A_WEIGHT.search(key):
        raise LogicError(
            f"The key {key!r} seems to hold a weight, which would be ignored. Write a weight as in 'name [5]': "
            "a space, and a number of 0 or more in square brackets. If it is only a name, rename it."
        )
    return normal_name(key), None


def read_text(path: str | os.PathLike[str]) -> str:
    if Path(path).stat().st_size > MAX_TEXT:
        raise LimitError(f"{path} is past the text limit of 10 MB. Split it.")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ParseError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_rules(path: str | os.PathLike[str]) -> RuleSet:
    """The rule set in a UTF-8 text file."""
    rules = parse(read_text(path))
    return rules if isinstance(rules, RuleSet) else RuleSet.of([Entry(None, None, rules)])


def read_dimacs(path: str | os.PathLike[str], names: Sequence[str] | None = None) -> RuleSet:
    """One rule for each clause of a DIMACS CNF file; variable i is `names[i - 1]`, or `y_0`, `y_1`, ..."""
    return parse_dimacs(read_text(path), names)


class _Header(NamedTuple):
    variables: int
    clauses: int
    place: Place


def _header(line: str, place: Place, names: Sequence[str] | None) -> _Header:
    sizes = _HEADER.fullmatch(line)
    if not sizes:
        raise parse_error("The header of a DIMACS CNF file is `p cnf <variables> <clauses>`.", place)
    if names is not None and len(names) != int(sizes[1]):
        raise parse_error(f"Give {int(sizes[1])} different names, not {len(names)}.", place)
    return _Header(int(sizes[1]), int(sizes[2]), place)


def _numbers(line: str, start: Place) -> Iterator[tuple[int, Place]]:
    for word in re.finditer(r"\S+", line):
        place = Place(start.text, start.offset + word.start())
        if word[0] == "c" or word[0][0] == "#":
            return
        if not re.fullmatch(r"[-−–+]?[0-9]{1,18}", word[0]):
            raise parse_error("A clause holds whole numbers, and ends with 0. A comment starts with c.", place)
        yield int(re.sub("[−–]", "-", word[0])), place


def parse_dimacs(text: str, names: Sequence[str] | None = None) -> RuleSet:
    text = checked_text(text)
    if names is not None and len(set(names)) < len(names):
        raise LogicError(f"Give {len(names)} different names, not {len(set(names))}.")
    header: _Header | None = None
    clauses: list[list[Expr]] = []
    literals: list[Expr] = []
    place, used = Place(text, 0), set[int]()
    for line in re.finditer(r"[^\s\ufeff][^\n\r]*", text):
        if line[0][0] in "cC#":
            continue
        if line[0][0] == "%":  # the end of the file, in SATLIB's benchmarks
            if header is None and text[line.end() :].split() not in ([], ["0"]):
                raise parse_error(
                    "% ends a DIMACS file, but more follows. A comment starts with c.", Place(text, line.start())
                )
            break
        if line[0][0] in "pP" and header is None and not clauses and not literals:
            header = _header(line[0], Place(text, line.start()), names)
            continue
        for number, place in _numbers(line[0], Place(text, line.start())):
            if header and abs(number) > header.variables:
                raise parse_error(f"The header declares only {header.variables} variables. Correct one.", place)
            if names is not None and abs(number) > len(names):
                raise parse_error(f"There are only {len(names)} names. Give one for each variable.", place)
            if number == 0:
                clauses.append(literals)
                literals = []
            else:
                atom = Name.assemble(f"y_{abs(number) - 1}" if names is None else normal_name(names[abs(number) - 1]))
                used.add(abs(number))
                literals.append(Not(atom) if number < 0 else atom)
    if literals and header is None:  # nothing else would show that the clauses have run together
        raise parse_error(
            "The last clause does not end with 0. Check that the file is whole, and that each does.", place
        )
    if literals:
        clauses.append(literals)
    elif clauses and not clauses[-1] and (header is None or len(clauses) == header.clauses + 1):
        clauses.pop()  # a lone 0 that marks the end of the file, and is no empty clause
    if header is None and not clauses:
        raise parse_error("There are no clauses. Each is a line of whole numbers that ends with 0.", place)
    if header and len(clauses) != header.clauses:
        message = f"The header declares {header.clauses} clauses, but there are {len(clauses)}."
        raise parse_error(f"{message} Check that the file is whole, and that each ends with 0.", header.place)
    rules = RuleSet.of(Entry(f"clause_{i}", None, Or(*clause)) for i, clause in enumerate(clauses, 1))
    return RuleSet(rules.rules, header.variables - len(used) if header else 0)


services["as_rules"] = as_rules
