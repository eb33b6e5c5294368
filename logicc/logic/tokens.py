"""From text to the tokens of each rule: keywords, brackets and line breaks."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

from lark import Lark

from logicc.budgets import MAX_DEPTH
from logicc.errors import LogicError, Place, parse_error
from logicc.logic.tree import too_deep

_WORDS = {
    "not": "NOT", "and": "AND", "or": "OR", "xor": "XOR", "implies": "IMPLIES", "iff": "IFF",
    "true": "TRUTH", "false": "TRUTH", "forall": "QUANTIFIER", "exists": "QUANTIFIER", "in": "IN",
    "where": "WHERE", "exactly": "COUNT", "at_least": "COUNT", "at_most": "COUNT",
}  # fmt: skip
KEYWORDS = _WORDS | {word.upper(): kind for word, kind in _WORDS.items()} | {"True": "TRUTH", "False": "TRUTH"}
_FOR = ("for", "FOR")  # a keyword only where no name could stand
_CLOSERS = {"LPAR": "RPAR", "LSQB": "RSQB", "LBRACE": "RBRACE"}
_CLOSING = frozenset(_CLOSERS.values())
_CONNECTIVES = {"AND", "OR", "XOR", "IMPLIES", "IFF", "WHERE"}
_GOES_ON = _CONNECTIVES | {"COLON", "DOT"}
_ENDS_AN_OPERAND = {"NAME", "NUMBER", "STRING", "TRUTH", *_CLOSING}
_PLAIN_NAME = re.compile(r"(?!\d)\w+")
_CHARACTER_HINTS = {
    "^": "^ can mean and, xor or a power. Write &, xor or ** instead.",
    "<": "<- is not a connective. Write b -> a for a <- b, or `< -` to compare with a negative.",
    ";": "Put each rule on its own line, or join them with &.",
    "`": "This backtick is never closed.",
    **dict.fromkeys("\"'“”„‘’", "This quote is never closed. A name that holds one goes between backticks."),
}


class Token(str):
    """A word or a sign. Its `type` is a terminal of the grammar."""

    __slots__ = ("start", "type")
    start: int
    type: str


def scanner(grammar: Lark) -> re.Pattern[str]:
    """One pattern for the grammar's terminals, which finds tokens several times faster than lark's own lexer."""
    terminals = sorted(grammar.terminals, key=lambda terminal: -terminal.priority)
    patterns = {terminal.name: terminal.pattern.to_regexp() for terminal in terminals}
    ignored = "|".join([patterns.pop(name) for name in grammar.ignore_tokens])
    named = "|".join([f"(?P<{name}>{pattern})" for name, pattern in patterns.items()])
    return re.compile(rf"(?:{ignored})*+(?:{named}|(?P<UNREADABLE>.)|\Z)")


def is_plain_name(name: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(name)) and name not in KEYWORDS and name not in ("abs", "range", *_FOR)


def place_of(token: Token, text: str) -> Place:
    return Place(text, token.start)


def rule_tokens(terminals: re.Pattern[str], text: str) -> Iterator[Token | None]:
    """The tokens, with None after each rule."""
    opened: list[Token] = []
    last: Token | None = None
    after_break = False
    for match in terminals.finditer(text):
        kind = match.lastgroup
        if kind == "NEWLINE" or kind is None:
            after_break = last is not None and not opened and last.type not in _GOES_ON
            continue
        token = Token(match[kind])
        token.type, token.start = kind, match.start(kind)
        if kind == "NAME" and token in _FOR and not after_break and last is not None and last.type in _ENDS_AN_OPERAND:
            kind = token.type = "FOR"
        elif kind == "NAME":
            kind = token.type = KEYWORDS.get(token, kind)
        elif kind in _CLOSERS:
            if kind == "LPAR" and last in ("zip", "ZIP") and last is not None and not after_break:
                last.type = "ZIP"
            opened.append(token)
            if len(opened) > MAX_DEPTH + 1:
                raise too_deep()
        elif kind == "UNREADABLE":
            raise _bad_character(place_of(token, text))
        elif kind in _CLOSING and (not opened or _CLOSERS[opened.pop().type] != kind):
            message = f"The bracket {token} has no opening bracket to match. Add one, or remove it."
            raise parse_error(message, place_of(token, text))
        if last is not None:
            yield last
            if after_break and kind not in _CONNECTIVES:
                yield None
        last, after_break = token, False
    if opened:
        raise _unclosed(opened[-1], text)
    if last is not None:
        yield last
        yield None


def _bad_character(place: Place) -> LogicError:
    character = place.text[place.offset]
    shown = character if character.isprintable() else unicodedata.name(character, repr(character))
    hint = "Remove it, or put the name that holds it between backticks."
    return parse_error(f"Cannot read {shown}. {_CHARACTER_HINTS.get(character, hint)}", place)


def _unclosed(bracket: Token, text: str) -> LogicError:
    message = f"The bracket {bracket} is never closed. Add the missing closing bracket."
    return parse_error(message, place_of(bracket, text))
