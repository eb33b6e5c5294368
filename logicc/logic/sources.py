"""Where rules come from: Python objects, rule files and DIMACS files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from logicc.budgets import MAX_TEXT
from logicc.errors import LimitError, LogicError, ParseError, Place, parse_error
from logicc.logic.parser import checked_text, parse
from logicc.logic.rules import Rule, RuleSet
from logicc.logic.tree import Expr, Name, Not, Or, as_formula, is_sympy, is_tensor, normal_name, services


def as_rules(source: Any) -> Expr | RuleSet:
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
    entries: list[tuple[str | None, float | None, Expr]] = []
    for key, member in source.items() if isinstance(source, Mapping) else ((None, m) for m in source):
        name, weight = (None, None) if key is None else _name_and_weight(str(key))
        rules = as_rules(member)
        if isinstance(rules, Expr):
            entries.append((name, weight, rules))
            continue
        for rule in rules:
            own = None if re.fullmatch(r"rule_\d+", rule.name) else rule.name
            full = own if name is None else f"{name}.{rule.name}"
            entries.append((full, rule.weight * (1.0 if weight is None else weight), rule.formula))
    return RuleSet.of(entries)


def _name_and_weight(key: str) -> tuple[str, float | None]:
    weighted = re.fullmatch(r"(.*\S) \[(\d+\.?\d*|\.\d+)\]", key)
    return (normal_name(weighted[1]), float(weighted[2])) if weighted else (normal_name(key), None)


def _read(path: str | os.PathLike[str]) -> str:
    if Path(path).stat().st_size > MAX_TEXT:
        raise LimitError(f"{path} is past the text limit of 10 MB. Split it.")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ParseError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_rules(path: str | os.PathLike[str]) -> RuleSet:
    """The rule set in a UTF-8 text file."""
    rules = parse(_read(path))
    return rules if isinstance(rules, RuleSet) else RuleSet.of([(None, None, rules)])


def read_dimacs(path: str | os.PathLike[str], names: Sequence[str] | None = None) -> RuleSet:
    """One rule for each clause of a DIMACS CNF file; variable i is `names[i - 1]`, or `y_0`, `y_1`, ..."""
    return parse_dimacs(_read(path), names)


def parse_dimacs(text: str, names: Sequence[str] | None = None) -> RuleSet:
    text = checked_text(text)
    header: Place | None = None
    variables = clause_count = 0
    clauses: list[Expr] = []
    literals: list[Expr] = []
    for line in re.finditer(r"[^\s\ufeff][^\n\r]*", text):
        place = Place(text, line.start())
        if line[0][0] in "c#":
            continue
        if line[0][0] == "%":
            break
        if header is None:
            sizes = re.fullmatch(r"p\s+cnf\s+([0-9]{1,18})\s+([0-9]{1,18})\s*(#.*)?", line[0], re.IGNORECASE)
            if not sizes:
                raise parse_error("A DIMACS file starts with `p cnf <variables> <clauses>`.", place)
            header, variables, clause_count = place, int(sizes[1]), int(sizes[2])
            if names is not None and not len(set(names)) == len(names) == variables:
                raise parse_error(f"Give {variables} different names, not {len(set(names))}.", place)
            continue
        for word in re.finditer(r"\S+", line[0]):
            place = Place(text, line.start() + word.start())
            if word[0] == "c" or word[0][0] == "#":
                break
            if not re.fullmatch(r"[-−–+]?[0-9]{1,18}", word[0]):
                raise parse_error("A clause holds whole numbers, and ends with 0.", place)
            number = int(word[0].lstrip("-−–+"))
            if number > variables:
                raise parse_error(f"The header declares only {variables} variables. Correct one.", place)
            if number == 0:
                clauses.append(Or(*literals))
                literals = []
            else:
                atom = Name.assemble(f"y_{number - 1}" if names is None else normal_name(names[number - 1]))
                literals.append(Not(atom) if word[0][0] in "-−–" else atom)
    if header is None:
        raise parse_error("There is no header. Add `p cnf <variables> <clauses>`.", Place(text, 0))
    if literals:
        clauses.append(Or(*literals))
    if len(clauses) != clause_count:
        message = f"The header declares {clause_count} clauses, but there are {len(clauses)}."
        raise parse_error(f"{message} Check that the file is whole, and that each ends with 0.", header)
    return RuleSet.of((f"clause_{i}", None, clause) for i, clause in enumerate(clauses, 1))


services["as_rules"] = as_rules
