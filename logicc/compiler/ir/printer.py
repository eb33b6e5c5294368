"""A region as text, with one line for each node that a kernel usually computes. Its free axes stand in brackets."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis, Const
from logicc.compiler.ir.nodes import (
    Apply,
    Check,
    Foreign,
    Load,
    Op,
    Part,
    Ranking,
    Reduce,
    Region,
    Stepwise,
    Table,
    nodes_under,
    operands_of,
)

_SIGNS = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
    Op.AND: "and", Op.OR: "or",
}  # fmt: skip


class _Printer:
    def __init__(self, name_of: Callable[[Node], str]) -> None:
        self.name_of = name_of
        self.names: dict[Node, str] = {}
        self.lines: list[str] = []

    def listed(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self.name, nodes))

    def name(self, node: Node) -> str:
        if isinstance(node, Const):
            return f"{node.value:g}" if node.kind is float else str(node.value)
        if isinstance(node, t.Offset):
            return f"{self.name(node.base)} + {self.name(node.start)}"
        return self.names.get(node) or self.name_of(node)

    def cases(self, over: Iterable[Axis], guard: Node | None) -> str:
        return f"for {self.listed(over)}" + (f" where {self.name(guard)}" if guard else "")

    def formula(self, node: Node) -> str | None:
        match node:
            case Apply(Op.RARELY, (test, _, usual)):
                return f"{self.name(usual)}, or a slower form in the rare cases where {self.name(test)}"
            case Apply(op, operands) if op in _SIGNS:
                return f" {_SIGNS[op]} ".join(map(self.name, operands))
            case Apply(op, operands):
                return f"{op}({self.listed(operands)})"
            case Load(source, indices, field):
                return f"{self.name(source)}[{self.listed(indices)}]" + (
                    f".{field}" if isinstance(source, Table | Axis) else ""
                )
            case Reduce(fold, over, guard, body):
                return f"{fold}({self.name(body)} {self.cases(over, guard)})"
            case Table(pieces):
                return "table(" + "; ".join(f"{self.listed(p.bodies)} {self.cases(p.dims, None)}" for p in pieces) + ")"
            case Check(holds, value):
                return f"{self.name(value)}, or an error unless {self.name(holds)}"
            case Foreign(_, operands, over, guard):
                return f"torch({self.listed(operands)}{' ' + self.cases(over, guard) if over else ''})"
            case Part(whole, position):
                return f"{self.name(whole)}.{position}"
        return None

    def add(self, node: Node) -> None:
        if isinstance(node, Stepwise) or isinstance(node, Apply) and node.op is Op.REAL:  # neither is worth a line
            self.names[node] = self.name(node.children[0])
        elif formula := self.formula(node):
            self.names[node] = f"v{len(self.lines)}"
            axes = f"[{self.listed(t.in_order(node.axes))}]" if node.axes else ""
            self.lines.append(f"{self.names[node]}{axes} = {formula}")


def _usual_operands(node: Node) -> Iterable[Node]:
    if isinstance(node, Stepwise):
        return [node.recurrence]
    return node.operands[::2] if isinstance(node, Apply) and node.op is Op.RARELY else operands_of(node)


def printed(region: Region, name_of: Callable[[Node], str]) -> list[str]:
    """`name_of` names an axis, a size or a whole tensor."""
    printer = _Printer(name_of)
    for node in nodes_under(region.children, _usual_operands):
        printer.add(node)
    result = printer.name(region.body)
    if isinstance(region, Ranking):
        result = f"the {region.count} cases with the greatest {result} {printer.cases(region.over, region.guard)}"
    return [*printer.lines, f"result{f'[{printer.listed(region.dims)}]' if region.dims else ''} = {result}"]
