"""Resolves terms: variables, arithmetic, indices and model calls."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import CATEGORICAL, Atom, Comparison, Usage, in_range
from logicc.compiler.graph.nodes import Node, substitute, walk
from logicc.compiler.graph.reindexing import make_call
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.resolve.scope import Environment, Scope, Symbol, Term, literal
from logicc.compiler.runtime import algebra, calls, lookup
from logicc.compiler.runtime.guarded_calls import Guarding
from logicc.errors import suggestion
from logicc.grounding.models import Predicate
from logicc.logic.tree import Expr

Indexed = tuple[Node, tuple[Node, ...], str, tuple[str, ...]]


@dataclass
class Quantifying:
    """What a quantifier learns about its variables while its body is resolved."""

    universal: bool
    axes: list[Axis] = field(default_factory=list)
    bounds: list[tuple[Node, Node]] = field(default_factory=list)  # computed indices, with their limits


class Pending(t.Size):
    """The size of an axis that a variable will turn out to index."""


class Terms(Scope):
    def __init__(self, environment: Environment, rule: Expr, usage: Usage) -> None:
        super().__init__(environment, rule)
        self.usage = usage
        self.bindings: list[Quantifying] = []
        self.witnesses: dict[Node, list[tuple[bool, Node]]] = {}  # for a pending size: (exact, a size)
        self.guarded = False
        self.by_data = False  # some enclosing guard depends on tensors
        self.place: Any = None  # the guard or body of the innermost quantifier
        self.in_call = False
        self.uncalled: set[Any] = set()  # empty listed domains whose values would be a model's inputs
        self.conditions: list[Node] = []  # unless these hold, the atom at hand is false
        self.class_atoms: dict[Any, Atom] = {}  # for the softmax terms in it

    def term(self, expr: Expr, classes: tuple[Any, ...] | None = None) -> Term:
        """`classes` are those of the predicate that the term indexes."""
        parts = expr.children
        match expr.kind:
            case "literal":
                return literal(expr.label[0])
            case "name":
                return self.named(expr, classes)
            case "apply":
                return self.applied(expr)
            case "item":
                term = self.term(parts[0])
                for index in parts[1:]:
                    term = self.item(term, index)
                return term
            case "unary" if expr.label == "abs":
                term = self.number(parts[0])
                if isinstance(term.node, Const):
                    return literal(abs(term.node.value))
                return Term(t.calc(algebra.absolute, term.node), term.kind, computed=True)
            case "unary":
                return self.arithmetic("*", literal(-1), self.number(parts[0]), expr)
        term = self.number(parts[0])
        for sign, part in zip(expr.label, parts[1:]):
            term = self.arithmetic(sign, term, self.number(part), expr)
        return term

    def number(self, expr: Expr) -> Term:
        term = self.term(expr)
        if term.kind == "text" or term.bundle:
            raise self.site(expr).error(f"`{expr}` is not a number or a tensor, so it cannot be computed with.")
        return term

    def arithmetic(self, sign: str, a: Term, b: Term, expr: Expr) -> Term:
        kinds = (a.kind, b.kind, "float" if sign == "/" else "")
        kind = "float" if "float" in kinds else "any" if "any" in kinds else "int"
        if isinstance(a.node, Const) and isinstance(b.node, Const):
            try:
                if sign == "**" and abs(b.node.value) > 1000:
                    raise OverflowError("the power is too large")
                value = algebra.SIGNS[sign](a.node.value, b.node.value)
                if isinstance(value, complex) or isinstance(value, int) and value.bit_length() > 10_000:
                    raise ArithmeticError("the result is out of range")
            except ArithmeticError as error:
                raise self.site(expr).error(f"Cannot compute `{expr}`: {error}.") from None
            return replace(literal(value), computed=True)
        if sign == "+" and isinstance(a.node, Const):
            a, b = b, a
        if sign in "+-" and kind == "int" and isinstance(a.node, Axis | t.Offset) and isinstance(b.node, Const):
            return Term(t.offset(a.node, const(b.node.value * (1 if sign == "+" else -1))), kind, computed=True)
        return Term(
            t.calc(algebra.arithmetic(sign), a.node, b.node, site=self.site(expr)),
            kind,
            computed=True,
            classifier=a.classifier or b.classifier,
        )

    def named(self, expr: Expr, classes: tuple[Any, ...] | None) -> Term:
        name, environment = expr.label, self.environment
        if name in self.variables:
            return self.variables[name]
        if classes and name in classes:
            environment.classes_used.add(name)
            return literal(name)
        symbol = environment.symbols.get(name)
        if symbol is not None:
            return self.applied(expr)
        role = "a variable" if not classes else f"a class or variable ({suggestion(name, classes)})"
        entry = self.required(name, expr, role)
        if entry[0] == "variable":
            return self.individuals(
                name, entry[1], expr, lambda size, rank: self.free.setdefault(name, Axis(size, name, rank))
            )
        if name in environment.constants:
            return self.rows(name, entry, expr, lambda source: None)
        return self.rows(name, entry, expr, lambda source: self.batch_axis(name, source, expr))

    def item(self, term: Term, index: Expr) -> Term:
        if term.bundle:
            container, keys, parts = term.bundle
            key = self.term(index).python
            keys = range(len(parts)) if keys is None else keys
            if not isinstance(key, Const) or key.value not in keys:
                raise self.site(index).error(f"`{index}` is not a key here. {suggestion(index, keys)}")
            return parts[keys.index(key.value)]
        if self.is_unknown(term) and self.term(index).kind == "text":
            return term
        if isinstance(term.node, Const | Axis | t.Offset):
            raise self.site(index).error("A single number takes no index.")
        rows, site = t.as_select(term.node), self.site(index)
        limit = t.size_of(rows.source, len(rows.indices), site)
        return Term(t.item(rows, self.index(index, limit), site), term.kind)

    def index(self, expr: Expr, limit: Node, classes: tuple[Any, ...] | None = None) -> Node:
        """A term as an index into an axis of size `limit`."""
        term, site = self.coded(self.term(expr, classes), classes, expr), self.site(expr)
        node = term.node
        if term.kind == "text" or term.bundle:
            raise site.error(f"`{expr}` cannot be an index. Name the classes with Predicate(classes=[...]).")
        for axis in node.axes:
            if axis.size in self.witnesses:
                self.witnesses[axis.size].append((node is axis, limit))
        if isinstance(node, Const):
            if node.value != int(min(node.value, 2**62)):
                raise site.error(f"The index {node.value} is not a whole number.")
            position = int(node.value)
            node = const(position)
            if not term.computed:
                lookup.check_index(position, limit.value if isinstance(limit, Const) else None, site)
                return node
        elif not term.computed:
            if isinstance(node, Axis) and (node.size is limit or node.size in self.witnesses):
                return node
            if isinstance(node, Axis | t.Offset) and (not self.guarded or node in self.free.values()):
                return node
            if not (self.guarded and self.in_call):
                return t.checked(node, limit, site)
            # A model sees every row, so here the check must wait for the guard.
            self.conditions.append(Comparison(">=", t.checked(node, limit, site), const(0), False, None))
            return t.clamped(t.calc(lookup.lenient_index, node, site=site), limit)
        if not isinstance(node, Axis | t.Offset):
            node = t.checked(node, None, site)
        owner = next((b for b in self.bindings if b.universal and node.axes and node.axes <= set(b.axes)), None)
        if owner is not None and self.follows_variables(node):
            owner.bounds.append((node, limit))
        else:
            self.conditions += in_range(node, limit)
        return t.clamped(node, limit)

    def follows_variables(self, index: Node) -> bool:
        """Whether no free variable, not even a single number, takes part in an index."""
        numbers = (n for n in walk([index], lambda n: not isinstance(n, t.Size)) if isinstance(n, t.Calc))
        return all(o.axes or o.fixed for node in numbers for o in node.operands)

    def coded(self, term: Term, classes: tuple[Any, ...] | None, expr: Expr) -> Term:
        """A class name, or a variable over some, as positions among `classes`."""
        if term.kind != "text" or classes is None:
            return term

        def position(name: Any) -> int:
            if isinstance(name, int):
                return name
            if name not in classes:
                raise self.site(expr).error(f"{name!r} is not a class. {suggestion(name, classes)}")
            return classes.index(name)

        if term.values is None:
            return literal(position(term.node.fields[0]))
        assert term.axis is not None
        return Term(t.select(t.table([position(name) for name in term.values]), [term.axis]), "int")

    def applied(self, expr: Expr) -> Term:
        head, arguments = (expr.children[0], expr.children[1:]) if expr.children else (expr, ())
        symbol = self.environment.symbols.get(head.label)
        if symbol is None:
            known = suggestion(head.label, self.environment.symbols)
            raise self.site(expr).error(
                f"{head} is used as a function, but `predicates` has none of that name. {known} "
                f"To compare classes, put a softmax Predicate there; to index a tensor, write {head}[...]."
            )
        if isinstance(symbol.model, Predicate):
            return self.class_term(symbol, expr)
        if len(arguments) < symbol.model.inputs:
            raise self.site(expr).error(
                f"{head} takes {symbol.model.inputs} input(s) in round brackets, not {len(arguments)}."
            )
        source, axes = self.call(symbol, arguments[: symbol.model.inputs], None, expr)
        term = Term(t.select(source, axes), "any")
        for index in arguments[symbol.model.inputs :]:
            term = self.item(term, index)
        is_whole = len(arguments) == symbol.model.inputs and symbol.model.may_be_classifier()
        return replace(term, computed=True, classifier=head.label if is_whole else None)

    def class_term(self, symbol: Symbol, expr: Expr) -> Term:
        if symbol.model.reading() not in CATEGORICAL:
            raise self.site(expr).error(
                f"`{expr}` is a truth value, but a term is needed here. Between formulas, write <-> for == and "
                "-> for <=. Only a softmax Predicate stands for its class; for a number, use a Function."
            )
        if self.in_call:
            raise self.site(expr).error(f"`{expr}` is a class, which cannot be a model's input. Use `exists`.")
        source, indices, reading, label = key = self.indexed(expr, 1)
        if key not in self.class_atoms:
            axis = self.new_axis(t.size_of(source, len(indices), self.site(expr)), t.SHORT)
            self.class_atoms[key] = Atom(source, (*indices, axis), reading, label, self.guarded, self.site(expr))
        return Term(self.class_atoms[key].indices[-1], "int", classes=symbol.model.classes)

    def indexed(self, expr: Expr, missing: int) -> Indexed:
        """An atom's source, indices, reading and label, with the last `missing` selectors left off."""
        raise NotImplementedError

    def call(self, symbol: Symbol, arguments: Any, selectors: int | None, expr: Expr) -> tuple[Node, list[Node]]:
        """A model's whole table, and the indices at which these arguments read it."""
        if self.guarded:
            by_data, as_term = self.usage.guarded_models.get(symbol.runner, Guarding())
            self.usage.guarded_models[symbol.runner] = Guarding(by_data or self.by_data, as_term or selectors is None)
        outer, self.in_call = self.in_call, True
        inputs = tuple([self.term(argument) for argument in arguments])
        self.in_call = outer
        self.uncalled.update(term.axis for term in inputs if term.values is not None and not term.values)
        listed = list(dict.fromkeys(term.axis for term in inputs if term.values))
        counts = [len(next(term.values or () for term in inputs if term.axis is axis)) for axis in listed]
        site = self.site(expr)
        classes = len(symbol.model.classes) if symbol.model.classes and selectors else None
        outputs: list[Node] = []
        indices: list[Node] = []
        for positions in itertools.product(*[range(count) for count in counts]):
            at = dict(zip(listed, positions))
            leaves: list[Node] = []
            layout = self.layout((tuple, None, inputs), at, leaves)
            call, indices = make_call(symbol.runner, layout, substitute(tuple(leaves), _constants(at)))
            self.usage.calls.setdefault(call, set()).add((tuple(indices), self.place))
            if not self.guarded and (len(indices) == 1 or all(getattr(i, "rank", 0) < t.HUGE for i in indices)):
                self.usage.whole_calls.add(call)
            outputs.append(t.Output(call, symbol.reader, selectors, classes, site))
        for count in reversed(counts):
            outputs = [t.Stack(tuple(outputs[i : i + count]), site) for i in range(0, len(outputs), count)]
        return outputs[0], [*listed, *indices]  # type: ignore[list-item]

    def layout(self, bundle: Any, at: dict[Any, int], leaves: list[Node]) -> Any:
        container, keys, parts = bundle
        layouts = []
        for term in parts:
            if term.bundle:
                layouts.append(self.layout(term.bundle, at, leaves))
                continue
            value = const(term.values[at[term.axis]]) if term.values else term.python
            leaves.append(term.node if value is None else value)
            layouts.append(calls.ROWS if value is None else calls.VALUE)
        return container, keys, tuple(layouts)


def _constants(positions: dict[Any, int]) -> dict[Any, Node]:
    return {axis: const(position) for axis, position in positions.items()}
