"""On a GPU, teams of threads share the loops. A team's first thread does its effects, and adds atomically."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import (
    AddTo,
    Buffer,
    Check,
    Filled,
    Fold,
    FoldInto,
    Load,
    Offer,
    Op,
    Reduce,
    Region,
    Slopes,
    Store,
)
from logicc.compiler.render.cuda.places import MOST_SLOTS, CudaPlaces
from logicc.compiler.render.cuda.teams import FACTOR, FAILED, SPARE, Team
from logicc.compiler.render.cuda.writer import ONCE, CudaWriter
from logicc.compiler.render.llvm import arguments, operations
from logicc.compiler.render.llvm.emitter import Emitter, Scope, Span
from logicc.compiler.render.llvm.writer import BOOL, INT, Value
from logicc.compiler.schedule.additions import first_additions
from logicc.compiler.schedule.blocks import Nest, Step, nodes_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import memory_of
from logicc.compiler.schedule.teams import BLOCK, Sizes, splits

_USUAL_THREADS = 2**17  # of a large card
_AT_ONCE, _NARROW_SUM = 4, 32  # cases: whose loads are under way together, and that are added up in float32
_MOST_UNROLLED = 100  # steps


def _additions(step: Step) -> list[AddTo]:
    return [node for node in nodes_in([step]) if isinstance(node, AddTo)]


class CudaEmitter(Emitter):
    w: CudaWriter
    places: CudaPlaces

    def __init__(
        self, region: Region, steps: Sequence[Step], facts: Facts, sizes: Sizes, is_deterministic: bool, reports: bool
    ) -> None:
        """`reports` is false where an earlier kernel has made the same checks."""
        super().__init__(CudaPlaces(region, steps, facts))
        self.sizes, self.is_deterministic, self.teams = sizes, is_deterministic, self.places.teams
        self.fetched: dict[Load, Value] = {}
        w, places, control = self.w, self.places, self.teams.control
        self.outcome = self.teams.at(control, "i8", FACTOR)
        w.lines.append(f"%spare = getelementptr i8, ptr {control}, i64 {SPARE}")
        checks = [node for node in nodes_in(steps) if isinstance(node, Check) and reports]
        self.tests = [check.holds for check in checks if not self.is_sure(check.holds)]
        self.pointers = arguments.FIRST_TENSOR + len(facts.forms) + len(places.gradients) + 1
        with self.once(Scope(steps)):
            w.lines.append(f"store double 1.0, ptr {self.outcome}")
            if self.tests:
                self.take_over_flag(self.arguments.pointer(self.pointers - 1))
        self.firsts = {node: first for node, first in first_additions(steps, facts).items() if first.covers(facts)}
        for node, place in places.gradients.items():
            entries = places.entries_to_clear(node, self.firsts.get(node))
            places.clear(self.arguments.pointer(place), places.gradient_types[node], entries)
        self.is_clearing = bool(places.gradients)  # some threads may not have finished that
        if self.tests:  # no thread may raise the flag before it has been set up
            self.barrier()
        self.run(steps, Scope(steps))
        w.lines.append("ret void")

    def is_sure(self, test: Node) -> bool:
        """That an integer is a whole number, say, which would cost the host a wait to hear."""
        if b.is_op(test, Op.OR):
            return any(map(self.is_sure, test.children))
        if b.is_op(test, Op.EQ) and test.children[0] is b.apply(Op.INT, test.children[1]):
            return not self.types.of(test.children[1]).is_floating_point
        return b.is_number(test, True)

    def take_over_flag(self, earlier: str) -> None:
        """The last pointer is null, or the flag of the call's kernel before this one. The host then reads only one."""
        w = self.w
        state = [w.constant(0, "i8")]
        with w.only_if(Value(w.pure(f"icmp ne ptr {earlier}, null"), BOOL), state):
            state[0] = Value(w.run(f"load i8, ptr {earlier}"), "i8")
        w.lines.append(f"store i8 {state[0].text}, ptr {self.teams.at(self.teams.control, 'i8', FAILED)}")

    def barrier(self) -> None:
        team = self.teams.stack[-1]
        self.teams.barrier(team.size)
        team.has_written = False
        self.is_clearing &= team.nest is not None

    def must_wait(self, step: Step) -> bool:
        """Whether a step depends on what the team's other members have written."""
        if isinstance(step, Filled | Slopes):
            return True
        if self.is_clearing and len(self.teams.stack) == 1:
            return any(self.is_deterministic or not isinstance(node.target, Slopes) for node in _additions(step))
        return any(self.is_deterministic or node.target in self.firsts for node in _additions(step))

    def run(self, steps: Sequence[Step], scope: Scope) -> None:
        team = self.teams.stack[-1]
        # A case begins. It may follow from the one before, or overwrite buffers that the other members still read.
        is_first = team.nest is not None and steps is team.nest.test
        if is_first and (not team.is_split or any(isinstance(step, Buffer) for step in scope.steps)):
            self.barrier()
        for step in steps:
            if team.has_written and self.must_wait(step):
                self.barrier()
            super().run([step], scope)

    def once(self, scope: Scope) -> AbstractContextManager[None]:
        size = self.teams.size
        return nullcontext() if size == 1 else self.w.only_if(self.w.compare("eq", self.teams.member(size), 0))

    def fail_if(self, node: Check, fails: Value) -> None:
        if self.tests:
            with self.w.only_if(fails):
                self.w.lines.append(f"store volatile i8 1, ptr {self.teams.at(self.teams.control, 'i8', FAILED)}")

    def effect(self, node: Store | Offer, scope: Scope) -> None:
        assert isinstance(node, Store)
        is_first = any(first.source is node for first in self.firsts.values())
        if isinstance(memory_of(node), Buffer) or is_first or self.is_deterministic and isinstance(node, AddTo):
            for team in self.teams.stack:
                team.has_written = True
        memory = self.places.of(node)[0] if isinstance(node, AddTo | FoldInto) else None
        if memory is None or memory.pointer in self.places.of_one_thread:
            super().effect(node, scope)
            return
        w, value, place = self.w, self.value(node.value, memory.stored), memory.place(self.indices(node.indices))
        if is_first:
            memory.add_first(self.indices(node.indices), None, value)
            return
        fold = node.fold if isinstance(node, FoldInto) else Fold.SUM
        counts = w.both(place.inside, w.compare("ne", value, operations.identity(fold, value.type)))
        assert counts is not None
        with w.only_if(counts):
            w.fold_atomically(fold, place.pointer, value)

    def nest(self, nest: Nest, outer: Scope) -> None:
        """Once the whole block has left a loop, later buffers may take the shared memory of that loop's."""
        before = self.places.shared_bytes
        super().nest(nest, outer)
        if self.teams.size >= BLOCK and self.places.shared_bytes is not before:
            self.teams.barrier(BLOCK)
            self.places.shared_bytes = before

    def cases(self, nest: Nest, outer: Scope, span: Span, state: list[Value]) -> None:
        """A thread with many cases takes a few at a time: most cards are slow in float64, and all wait for loads."""
        w, (start, stop, step), (around, team) = self.w, span, self.teams.stack[-2:]
        each = self.facts.length(nest.axis) * team.size / min(around.size, _USUAL_THREADS)
        if team.size > 1 or not team.is_split or each < _NARROW_SUM or self.while_unknown(nest, outer, state):
            super().cases(nest, outer, span, state)
            return
        if loads := self.known_ahead(nest):
            super().cases(nest, outer, (self.unrolled(nest, outer, span, state, loads), stop, step), state)
            return
        stride = w.binary("mul", step, _NARROW_SUM)
        with w.loop(start, stop, stride, state) as first, self.apart(nest, state, False) as part:
            super().cases(nest, outer, (first, w.call("smin", w.binary("add", first, stride), stop), step), part)

    def unrolled(self, nest: Nest, outer: Scope, span: Span, state: list[Value], loads: Sequence[Load]) -> Value:
        """Gives the position at which too few cases are left."""
        w, known, (start, stop, step) = self.w, self.values, span
        carried, stride = [start, *state], w.binary("mul", step, _AT_ONCE)
        with w.loop(start, w.binary("sub", stop, w.binary("sub", stride, step)), stride, carried) as first:
            places, fetched = [w.binary("add", first, w.binary("mul", step, i)) for i in range(_AT_ONCE)], []
            for place in places:
                self.values = known | {nest.axis: place}
                fetched.append({node: self.load(node, outer) for node in loads})
            totals = carried[1:]
            with self.apart(nest, totals, False) as part:
                for place, self.fetched in zip(places, fetched):
                    self.values = dict(known)
                    super().cases(nest, outer, (place, stop, ONCE), part)
            carried[:] = w.binary("add", first, stride), *totals
        self.values, self.fetched, state[:] = known, {}, carried[1:]
        return carried[0]

    def known_ahead(self, nest: Nest) -> list[Load]:
        """The loads of a short loop that several cases can start before the first is done."""
        nodes = list(nodes_in([nest]))
        has_loops = any(isinstance(step, Nest) and step.axis.role != t.TILE for step in nest.steps)
        if has_loops or len(nodes) > _MOST_UNROLLED or any(isinstance(node, Buffer) for node in nodes):
            return []
        return [
            step
            for step in nest.steps
            if isinstance(step, Load)
            and not isinstance(memory_of(step), Buffer)
            and all(isinstance(index, t.Const | t.Axis | t.Offset) or index in self.values for index in step.indices)
        ]

    def load(self, node: Load, scope: Scope) -> Value:
        return self.fetched.get(node) or super().load(node, scope)

    def share(self, nest: Nest, size: Value, outer: Scope) -> Span:
        w, teams, team = self.w, self.teams, Team(self.sizes[nest], nest, splits(nest, self.is_deterministic))
        part, parts = teams.part(teams.size, team.size), teams.parts(teams.size, team.size)
        teams.stack.append(team)
        if team.is_split:
            return part, size, parts
        return w.constant(0, INT), w.select(w.compare("eq", part, 0), size, 0), 1

    def across_threads(self, nest: Nest, states: list[list[Value]], outer: Scope) -> list[list[Value]]:
        part, joined = self.teams.stack.pop().size, list[list[Value]]()
        if part == self.teams.size:
            return states
        for first in range(0, len(states), MOST_SLOTS // 2):
            some = slice(first, first + MOST_SLOTS // 2)
            flat = self.joined_by_team(nest.reductions[some], [value for own in states[some] for value in own], part)
            joined += [[flat.pop(0) for _ in own] for own in states[some]]
        return joined

    def joined_by_team(self, reductions: Sequence[Reduce], state: list[Value], part: int) -> list[Value]:
        teams, join = self.teams, partial(self.joined, reductions)
        if teams.size < BLOCK:
            return teams.across_lanes(state, join, part, teams.size)
        if part < BLOCK:
            state = teams.across_block(state, join, part, self.places.shared)
        if teams.size == BLOCK:
            return state
        start = [value for node in reductions for value in self.start_of(node, False)]
        state = teams.across_blocks(state, start, join, part, self.places.slots_of_blocks(len(state)))
        teams.stack[-1].has_written = False
        self.is_clearing &= len(teams.stack) > 1
        return teams.across_block(state, join, 1, self.places.shared)

    def joined(self, reductions: Sequence[Reduce], first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        result: list[Value] = []
        for node in reductions:
            own = slice(len(result), len(result) + len(self.start_of(node, False)))
            result += operations.joined(self.w, node.fold, first[own], second[own])
        return result
