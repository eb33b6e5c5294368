"""Finds the axis along which rules repeat, and the conditions that only speak of places along it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.aggregates import Aggregated
from logicc.compiler.graph.formulas import (
    CATEGORICAL,
    Atom,
    Classes,
    Comparison,
    Connective,
    Known,
    Quantifier,
)
from logicc.compiler.graph.nodes import Node, remembered, walk
from logicc.compiler.graph.reindexing import difference, linear_form
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.runtime import kernels
from logicc.exact.masks import MaskedTables, counted_parts, unstacked

Form = dict[Node, int]  # a sum of terms, each with its coefficient
FURTHEST = 64  # steps that a chain may look ahead, or tell apart at either end

# The families of the variables that stand for conditions on the step t. Each has one number k as its position.
BEGUN = -1  # t >= k
REMAINS = -2  # t + k is less than the number of steps
COUNTER = -3  # not a condition: how many of the k-th repeat's events hold, in all steps


class NoChain(Exception):
    """The rules do not repeat in a way that one step can stand for."""


class Repeat(NamedTuple):
    """Formulas at a step t, and the variable that counts how often they hold. Its last value stands for any more."""

    events: tuple[int, ...]
    counter: int


@dataclass
class Steps:
    """What grounding rules for a step t, rather than for each step, gives besides their formulas."""

    length: int
    repeats: dict[tuple[tuple[int, ...], int], Repeat] = field(default_factory=dict)
    scores: list[int] = field(default_factory=list)  # at a step t
    least_length: int = 1
    axis: Axis | None = None  # of the quantifier at hand
    relative: dict[Node, int] = field(default_factory=dict)  # the sizes that were read, less the length
    absolute: set[Node] = field(default_factory=set)  # the other sizes and tables that were read


class Bound(NamedTuple):
    """The comparison `axis + offset sign limit`."""

    axis: Axis
    offset: Form
    sign: str
    limit: Node | None  # a size or a mask's length; None is 0


def unwrapped_form(term: Node, clamps: bool) -> Form:
    """A linear form that looks through checks, and with `clamps`, through what keeps an index inside."""
    form: Form = {}
    for part, factor in linear_form(term).items():
        is_open = isinstance(part, t.Checked) and part.operands[1] is const(None)
        inner = unwrapped_form(part.children[0], clamps) if is_open or clamps and isinstance(part, t.Clamped) else None
        for node, own in (inner or {part: 1}).items():
            form[node] = form.get(node, 0) + factor * own
    return {node: factor for node, factor in form.items() if factor}


def is_mask_length(term: Node) -> bool:
    counts = term.source.tensor if isinstance(term, t.Select) and isinstance(term.source, t.Table) else term
    return isinstance(counts, t.Whole) and counts.function is kernels.kept_count


def sizes_under(node: Node) -> Iterator[Node]:
    """A size and those that it is worked out from, or the sizes that a fixed table depends on."""
    for part in walk([node], lambda inner: not isinstance(inner, t.Size)):
        if isinstance(part, t.Size):
            yield from [
                size for size in walk([part], lambda size: isinstance(size, t.Size)) if isinstance(size, t.Size)
            ]


MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


class Timeline:
    """For each table, the first dimension that a quantifier of no fixed length walks; and those quantifiers' axes."""

    def __init__(self, atoms: Sequence[Atom], masked: MaskedTables, row: Axis | None) -> None:
        self.memo: dict[object, object] = {}
        walks: list[tuple[Node, int, Axis]] = []
        for atom in atoms:
            for source, indices in unstacked(atom.source, atom.indices) if atom.reading != "crisp" else ():
                places = masked.indices(atom, source, indices)[: len(indices) - (atom.reading in CATEGORICAL)]
                for dim, index in enumerate(places):
                    for axis, factor in unwrapped_form(index, True).items() if index.axes else ():
                        if (
                            isinstance(axis, Axis)
                            and factor == 1
                            and axis is not row
                            and not isinstance(axis.size, Const)
                        ):
                            walks.append((source, dim, axis))
        self.dims: dict[Node, int] = {}
        for source, dim, _ in walks:
            self.dims[source] = min(dim, self.dims.get(source, dim))
        self.axes = frozenset([axis for source, dim, axis in walks if dim == self.dims[source]])

    @remembered
    def bound(self, node: Comparison) -> Bound | None:
        """None unless a comparison only says how far a step is from the start, the end, or the end of a mask."""
        axes = node.axes & self.axes
        if node.graded is not False or len(axes) != 1:
            return None
        (axis,), form = axes, dict[Node, int]()
        for term, factor in difference(node).items():
            for part, own in unwrapped_form(term, False).items():
                form[part] = form.get(part, 0) + factor * own
        direction = form.pop(axis, 0)
        limits = [term for term in form if isinstance(term, t.Size) or is_mask_length(term)]
        if direction not in (1, -1) or len(limits) > 1 or limits and form.pop(limits[0]) != -direction:
            return None
        if not all(type(factor) is int and _is_listed(term, axis) for term, factor in form.items()):
            return None
        offset = {term: factor * direction for term, factor in form.items()}
        return Bound(axis, offset, node.sign if direction == 1 else MIRRORED[node.sign], next(iter(limits), None))

    @remembered
    def is_positional(self, node: Node) -> bool:
        """Whether a condition is made of such comparisons, and of ones on listed values."""
        if isinstance(node, Comparison):
            return self.bound(node) is not None or node.fixed and not node.axes & self.axes
        if isinstance(node, Quantifier):
            is_plain = not isinstance(node, Classes) and self.axes.isdisjoint(node.over)
            return is_plain and all(map(self.is_positional, (*node.guards, node.body)))
        return isinstance(node, Known) or isinstance(node, Connective) and all(map(self.is_positional, node.operands))

    def has_only_masks(self, nodes: Sequence[Node]) -> bool:
        """Whether masks are all that could hide a bad value from the rules, whose `graded_parts` these are."""
        sums = [part for node in nodes if isinstance(node, Comparison) for part in counted_parts(node)]
        guards = [guard for node in nodes if type(node) is Quantifier for guard in node.guards]
        guards += [guard for part in sums if isinstance(part, Aggregated) for guard in part.cases.guards]
        atoms = [node for node in nodes if isinstance(node, Atom) and node.guarded]
        return all(map(self.is_positional, guards)) and all(any(map(t.is_kept_position, a.indices)) for a in atoms)


def _is_listed(term: Node, axis: Axis) -> bool:
    return term.fixed and axis not in term.axes
