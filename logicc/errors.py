"""The errors that logicc raises, and how they point into a user's text."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NamedTuple

_QUOTED_WIDTH = 100


class LogicError(ValueError):
    """A formula, or what was bound to it, cannot be used."""


class ParseError(LogicError):
    """Text cannot be read."""


class LimitError(LogicError):
    """The input is beyond a stated limit."""


class ConflictError(LogicError):
    """The rules named in `rules` cannot all hold."""

    def __init__(self, message: str, rules: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.rules = rules


class CycleError(LogicError):
    """Each atom in `cycle` depends on the next, and the last on the first."""

    def __init__(self, message: str, cycle: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.cycle = cycle


class Place(NamedTuple):
    """A position in a text."""

    text: str
    offset: int

    def __str__(self) -> str:
        start = max(self.text.rfind(end, 0, self.offset) for end in "\n\r") + 1
        column = self.offset - start
        skipped = max(0, column - _QUOTED_WIDTH // 2) if column > _QUOTED_WIDTH else 0
        lines = self.text[start + skipped : start + skipped + _QUOTED_WIDTH + 20].splitlines()
        line = "".join(c if c.isprintable() else " " for c in (lines or [""])[0])
        number = len((self.text[:start] + ".").splitlines())
        return f"line {number}, column {column + 1}:\n    {line}\n    {' ' * (column - skipped)}^"


def parse_error(message: str, place: Place) -> ParseError:
    return ParseError(f"{message}\n  at {place}")


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists the known ones."""
    names = [str(candidate) for candidate in known]
    close = difflib.get_close_matches(str(name), names, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(names) > 12 else ""
    return f"Choose from: {', '.join(names[:12])}{more}." if names else ""


def one_of(option: str, value: object, allowed: Iterable[object]) -> None:
    """Refuse a value that an option does not take."""
    choices = list(allowed)
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise LogicError(f"{option}={value!r} is not known. Choose from: {listed}.")
