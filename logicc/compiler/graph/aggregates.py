"""Nodes that stand for sums, means, minima and maxima. All are terms, and `kind` is "sum", "mean", "min" or "max"."""

from __future__ import annotations

from logicc.compiler.graph.formulas import Comparison
from logicc.compiler.graph.nodes import AxisSet, Node, axes_of
from logicc.compiler.graph.tensors import Axis, Calc
from logicc.compiler.runtime import algebra
from logicc.compiler.runtime.site import Site


class Cases(Node):
    """The cases of `over` that the crisp `guards` keep. No gradient passes through them."""

    over: tuple[Axis, ...]
    guards: tuple[Node, ...]


class Aggregated(Node):
    """A term over cases, component by component. It is 0 over no cases.

    Where a mean, minimum or maximum may have no cases, the resolver has already excused the comparison that reads it.
    """

    kind: str
    cases: Cases
    body: Node
    site: Site

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - frozenset(self.cases.over)


class OverEntries(Calc):
    """A term's own dimensions, reduced to one number."""

    @property
    def kind(self) -> str:
        return next(kind for kind, function in algebra.OVER_ENTRIES.items() if function is self.function)


class TruthOf(Node):
    """A resolved formula as a number: 1 where it holds classically, and else 0."""

    formula: Node


class Degree(Node):
    """What the normaliser makes of a `TruthOf` in a graded comparison: the truth of a normal form."""

    normal: Node


class Counted(Comparison):
    """A comparison of floats inside an aggregate. It is crisp, so it must not read anything that is trained."""
