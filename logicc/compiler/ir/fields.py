"""Drops the fields of tables that nothing reads."""

from __future__ import annotations

from logicc.compiler.graph.nodes import Node
from logicc.compiler.ir.nodes import Load, Table, operands_of, rewritten_in_pairs


def _fields_read(roots: tuple[Node | None, ...]) -> dict[Table, set[int]]:
    """A table that reads its own rows is left whole, and is not listed."""
    read: dict[Table, set[int]] = {}
    seen = {root for root in roots if root}
    waiting = list(seen)
    for node in waiting:
        operands = operands_of(node)
        if isinstance(node, Load) and isinstance(node.source, Table) and node.source.own is None:
            read.setdefault(node.source, set()).add(node.field)
            operands = [*node.indices, *[piece.bodies[node.field] for piece in node.source.pieces]]
        fresh = {operand for operand in operands if operand not in seen}
        seen |= fresh
        waiting += fresh
    return read


def without_unread_fields(roots: tuple[Node | None, ...]) -> tuple[Node | None, ...]:
    read = _fields_read(roots)
    if all(len(fields) == len(table.pieces[0].bodies) for table, fields in read.items()):
        return roots
    kept: dict[Node, list[int]] = {table: sorted(fields) for table, fields in read.items()}

    def narrowed(original: Node, node: Node) -> Node:
        if isinstance(node, Table) and original in kept:
            own = kept[original]
            pieces = [piece.changed(bodies=tuple([piece.bodies[field] for field in own])) for piece in node.pieces]
            return Table(tuple(pieces), sum(field < node.trained for field in own), None)
        if isinstance(original, Load) and original.field in kept.get(original.source, ()):
            return node.changed(field=kept[original.source].index(original.field))
        return node

    return rewritten_in_pairs(roots, narrowed)
