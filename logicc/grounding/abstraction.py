"""Takes the tensors and models out of a grounded tree, leaving names and what each name means."""

from __future__ import annotations

from typing import Any

from logicc.errors import LogicError
from logicc.grounding.models import Function, Model
from logicc.logic.quantifiers import Quantified
from logicc.logic.tree import Expr, Held, Name

Rows = tuple[tuple[Any, Any, tuple[int, ...]], ...]  # a tree, as `unflatten` reads it


class Abstraction:
    """Names are given in order of first use, so that formulas of one form come out equal."""

    def __init__(self, lift_powers: bool = False) -> None:
        self.lift_powers = lift_powers  # so that a `p` that changes in every step needs no new plan
        self.models: dict[str, Model] = {}
        self.data: dict[str, Any] = {}
        self.constants: list[str] = []
        self.names: dict[int, str] = {}
        self.plain: set[str] = set()

    def rows(self, expr: Expr) -> Rows:
        rows: list[Any] = []
        positions: dict[int, int] = {}

        def visit(node: Expr) -> int:
            position = positions.get(id(node))
            if position is not None:
                return position
            if node.kind == "held":
                rows.append((Name, self.name(node), ()))  # type: ignore[arg-type]
            elif self.lift_powers and isinstance(node, Quantified) and node.binders and node.p is not None:
                children = [visit(child) for child in node.children[:-1]]
                name = f"<p {len(self.data)}>"
                self.data[name] = node.p.label[0]
                rows.append((Name, name, ()))
                rows.append((type(node), node.label, (*children, len(rows) - 1)))
            else:
                if node.kind == "name":
                    self.plain.add(node.label)
                rows.append((type(node), node.label, tuple([visit(child) for child in node.children])))
            position = positions[id(node)] = len(rows) - 1
            return position

        visit(expr)
        for name in self.plain.intersection(self.data):
            raise _same_name(name)
        return tuple(rows)

    def name(self, leaf: Held) -> str:
        name, identity = leaf.label
        meaning = identity.target
        if name is not None:
            if self.data.setdefault(name, meaning).data is not meaning.data:
                raise _same_name(name)
            return name
        if id(meaning) not in self.names:
            if isinstance(meaning, Model):
                name = f"{'function' if isinstance(meaning, Function) else 'predicate'}#{len(self.models)}"
                self.models[name] = meaning
            else:
                name = f"constant#{len(self.constants)}"
                self.data[name] = meaning
                self.constants.append(name)
            self.names[id(meaning)] = name
        return self.names[id(meaning)]


def _same_name(name: str) -> LogicError:
    return LogicError(f"Two different variables are named {name}. Rename one, or use the same Variable object.")
