"""`explain()`: a plan as text."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import Quantifier
from logicc.compiler.graph.nodes import Node, walk
from logicc.compiler.ir.nodes import Region
from logicc.compiler.ir.printer import printed
from logicc.compiler.plan import Plan
from logicc.compiler.planner import build_plan
from logicc.compiler.render.regions import Runner
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.blocks import Step
from logicc.compiler.runtime.entries import TensorEntry
from logicc.compiler.runtime.signature import Inputs, Key
from logicc.grounding.undisturbed import undisturbed
from logicc.logic.tree import Expr

_MOST_RULES, _MOST_STEPS = 8, 80


class Explanation(str):
    """Text that has been printed already, so a console or notebook does not echo it."""

    def __repr__(self) -> str:
        return ""


class _Names:
    """Short names for the axes, sizes and whole tensors of a plan."""

    def __init__(self, variables: dict[Hashable, str], bindings: dict[int, str]) -> None:
        self.variables, self.bindings = variables, bindings
        self.given: dict[Node, str] = {}

    def of_binding(self, node: Node | None) -> str | None:
        if isinstance(node, t.Table):
            return self.of_binding(node.tensor)
        if isinstance(node, t.Input):
            return self.bindings.get(node.slot)
        return node.name if isinstance(node, t.Unbound) else None

    def __call__(self, node: Node) -> str:
        if binding := self.of_binding(node):
            return binding
        if node not in self.given:
            if isinstance(node, t.Axis):
                name = _label(node.tag, self.variables)
            else:
                name = "n" if isinstance(node, t.Size) else "t"
            taken = sum(other.rstrip("0123456789") == name for other in self.given.values())
            self.given[node] = name if isinstance(node, t.Axis) and not taken else f"{name}{taken + 1}"
        return self.given[node]


def _is_of_sizes(step: Step) -> bool:
    return isinstance(step.node, t.Size) or step.node is None and step.function is kernels.together


def _title(step: Step, bound: bool) -> str:
    if isinstance(step.function, Runner):
        return step.function.ran if bound else "kernel" if step.function.target else "torch"
    if isinstance(step.node, t.Call):
        return "call model"
    if isinstance(step.node, t.Output):
        return "its output"
    return getattr(step.function, "__name__", type(step.function).__name__).strip("_").replace("_", " ")


def _axis_names(plan: Plan) -> dict[Hashable, str]:
    names: dict[Hashable, str] = {}
    for node in walk(rule.node for goal in plan.goals for rule in goal.rules):
        for shown in node.shown if isinstance(node, Quantifier) else ():
            for axis in shown.axes & set(node.over):  # type: ignore[attr-defined]
                names.setdefault(axis.tag, shown.name)
    return names


def _label(tag: Hashable, names: dict[Hashable, str]) -> str:
    if isinstance(tag, tuple) and len(tag) == 2 and tag[1] == "cases":
        return f"kept_{_label(tag[0], names)}"
    return names.get(tag) or ("class" if isinstance(tag, int) else str(tag[0] if isinstance(tag, tuple) else tag))


def _head(expr: Expr) -> str:
    return str(expr.children[0] if expr.children else expr)


def explain(owner: Any, key: Key, inputs: Inputs, bound: bool) -> Explanation:
    plan = build_plan(owner._members(), key, lenient=not bound)
    shapes: dict[Step, str] = {}
    sizes: list[tuple[int, str]] = []

    def observe(step: Step, result: object) -> None:
        if isinstance(result, Tensor):
            shapes[step] = str(tuple(result.shape))
            if step.function is not kernels.shaped:  # which only passes a binding on
                sizes.append((result.numel() * result.element_size(), shapes[step]))

    if bound:
        undisturbed(owner, lambda: plan.run(inputs.values, observe))
    names, lines = _axis_names(plan), []
    for goal in plan.goals:
        rules = goal.definition.rules
        lines.append(f"Back end: {goal.operators.name}")
        lines += [f"  {rule if goal.definition.is_set else rule.formula}" for rule in rules[:_MOST_RULES]]
        lines += [f"  ... and {len(rules) - _MOST_RULES} more rules"] * (len(rules) > _MOST_RULES)
    nodes = list(walk(rule.node for goal in plan.goals for rule in goal.rules))
    batch = ["batch"] * any(rule.batch for goal in plan.goals for rule in goal.rules)
    free = [name for goal in plan.goals for rule in goal.rules for name in rule.free]
    lines.append(f"Axes: {', '.join(dict.fromkeys([*batch, *free, *names.values()])) or 'none'}")
    outputs = {node.call: node.site.expr for node in nodes[::-1] if isinstance(node, t.Output)}
    lines.append(f"Model calls: {len(outputs)}")
    lines += [f"  {_head(expr)}, for {expr}" for expr in list(outputs.values())[::-1][:_MOST_STEPS]]
    rewrites = [*plan.notes, *[note for goal in plan.goals for note in goal.normaliser.notes]]
    lines += [f"Rewrites: {'' if rewrites else 'none'}".rstrip(), *[f"  {note}" for note in dict.fromkeys(rewrites)]]
    entries = [item for goal in plan.goals for item in goal.environment.entries.items()]
    name_of = _Names(names, {own.slot: name for name, own in entries if isinstance(own, TensorEntry)})
    steps = [step for step in plan.block.steps if not (_is_of_sizes(step) or name_of.of_binding(step.node))]
    lines.append(f"Steps: {len(steps)}")
    for number, step in enumerate(steps[:_MOST_STEPS], 1):
        result = f"{name_of(step.node)} = " if step.node else ""
        lines.append(f"  {number:>3}  {result + _title(step, bound):<28} {shapes.get(step, '')}".rstrip())
        if isinstance(step.node, Region):
            code = printed(step.node, name_of)
            code[_MOST_STEPS:-1] = [f"... and {len(code) - _MOST_STEPS - 1} more"] * (len(code) > _MOST_STEPS + 1)
            lines += [f"         {line}" for line in code]
    lines += [f"  ... and {len(steps) - _MOST_STEPS} more"] * (len(steps) > _MOST_STEPS)
    if sizes:
        lines.append(f"Largest intermediate: {max(sizes)[1]}, {max(sizes)[0] / 1e6:.3g} MB")
    if not bound:
        lines.append("Pass the bindings to see sizes. This plan takes every table to have a batch axis.")
    print(text := "\n".join(lines))
    return Explanation(text)
