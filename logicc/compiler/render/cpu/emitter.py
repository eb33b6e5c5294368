"""On a CPU, each thread takes a share of every outermost loop, and they meet at a barrier after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import TILE, Const, const
from logicc.compiler.ir.nodes import (
    AddTo,
    Apply,
    Check,
    Fold,
    FoldInto,
    Load,
    Offer,
    Ranking,
    Region,
    Slopes,
    Store,
    Totals,
)
from logicc.compiler.render.cpu.lookahead import ask_ahead
from logicc.compiler.render.cpu.places import CpuPlaces
from logicc.compiler.render.cpu.ranking import enter_case
from logicc.compiler.render.cpu.single_lanes import LaneByLane, in_lane
from logicc.compiler.render.llvm import arguments, machine, operations
from logicc.compiler.render.llvm.arguments import Allocation, Arguments
from logicc.compiler.render.llvm.emitter import TYPES, Emitter, Scope, Span
from logicc.compiler.render.llvm.memory import Addition, Memory, add_in_turns
from logicc.compiler.render.llvm.writer import BOOL, DOUBLE, INT, Value, Writer
from logicc.compiler.schedule.blocks import Nest, Step, nodes_in, read_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import memory_of, rows_to_turn, sums_left_in_lanes

_PARAMETERS = "ptr noalias %numbers, ptr noalias %pointers, i64 %thread, i64 %threads"
FAILED = -1.75e308  # what a kernel returns if a check fails
_MANY_CASES = 10_000  # from which a loop is busy
_SHORT_BODY = 150  # steps, up to which it is compiled twice
_MOST_WRITTEN_OUT = 300  # steps


def _written_out(steps: Sequence[Step]) -> float:
    """The number of steps, with each loop's body once for each of its cases. Infinite if the data sizes a loop."""
    return sum(
        (step.axis.size.value if isinstance(step.axis.size, Const) else math.inf) * (1 + _written_out(step.steps))
        if isinstance(step, Nest)
        else isinstance(step, Apply | Load | Store)
        for step in steps
    )


class CpuEmitter(Emitter):
    places: CpuPlaces
    own_groups: tuple[Value, Value] | None = None  # the first and their number, where threads share a join's rankings

    def __init__(self, w: Writer, region: Region, steps: Sequence[Step], facts: Facts) -> None:
        super().__init__(CpuPlaces(Arguments(w), region, steps, facts))
        self.region, self.steps, self.left_in_lanes = region, steps, sums_left_in_lanes(steps)
        self.outcome = w.stack(DOUBLE)
        self.failed = w.stack(BOOL)
        self.saved: dict[tuple[Nest, Node], Memory] = {}
        self.is_threaded = Value("%threaded", BOOL)

    def text(self) -> str:
        w = self.w
        w.entry += ["%spare = alloca i64", "%threaded = icmp sgt i64 %threads, 1", "%leads = icmp eq i64 %thread, 0"]
        w.lines += [f"store i1 false, ptr {self.failed}", f"store double 1.0, ptr {self.outcome}"]
        if self.places.clear_gradients():
            self.barrier()
        self.run(self.steps, Scope(self.steps))
        failed = Value(w.run(f"load i1, ptr {self.failed}"), BOOL)
        outcome = w.select(failed, FAILED, Value(w.run(f"load double, ptr {self.outcome}"), DOUBLE))
        w.lines.append(f"ret double {outcome.text}")
        return "\n".join([*sorted(w.declarations), w.function("kernel", _PARAMETERS, DOUBLE)])

    def barrier(self) -> None:
        with self.w.only_if(self.is_threaded):
            self.w.lines.append(f"call void {self.arguments.pointer(arguments.TARGETS_OWN)}()")

    def once(self, scope: Scope) -> AbstractContextManager[None]:
        return nullcontext() if scope.axes else self.w.only_if(Value("%leads", BOOL))

    def run(self, steps: Sequence[Step], scope: Scope) -> None:
        folds = [step for step in steps if isinstance(step, FoldInto) and scope.live]
        for step in steps:
            if step not in folds:
                super().run([step], scope)
            if not scope.axes and isinstance(step, AddTo) and isinstance(step.target, Slopes):
                self.barrier()  # since the other threads will read it
        self.fold_together(folds, scope)

    def fold_together(self, folds: Sequence[FoldInto], scope: Scope) -> None:
        """Bins with one key share their lanes' turns. No loop reads the bins that it fills, so they can come last."""
        by_place: dict[object, list[Addition]] = {}
        for node in folds:
            memory = self.places.of(node)[0]
            place = memory.place(self.indices(node.indices))
            if place.offsets is None:
                self.effect(node, scope)
            else:
                addition = Addition(memory, place, self.folded(node), node.fold)
                by_place.setdefault((place.offsets, place.inside), []).append(addition)
        for additions in by_place.values():
            add_in_turns(additions, scope.active)

    def fail_if(self, node: Check, fails: Value) -> None:
        w = self.w
        place = w.pure(f"select i1 {w.any_lane(fails).text}, ptr {self.failed}, ptr %spare")
        w.lines.append(f"store i1 true, ptr {place}")

    def load(self, node: Load, scope: Scope) -> Value:
        w, state, memory = self.w, [super().load(node, scope)], memory_of(node)
        fold = Fold.SUM if isinstance(node.source, Slopes) else memory.fold if isinstance(memory, Totals) else None
        if fold and memory and not memory.axes:  # each thread has added to a copy
            indices = self.indices(node.indices)
            with w.loop(w.constant(1, INT), Value("%threads", INT), 1, state) as thread:
                copy = self.places.of_other_thread(node, thread)
                state[:] = operations.joined(w, fold, state, [copy.load(indices, scope.live, 0.0)])
        return state[0]

    def effect(self, node: Store | Offer, scope: Scope) -> None:
        if isinstance(node, AddTo) and self.places.is_first(node):
            memory = self.places.of(node)[0]
            memory.add_first(self.indices(node.indices), scope.active, self.value(node.value, TYPES[memory.dtype]))
            return
        if not isinstance(node, Offer):
            super().effect(node, scope)
            return
        assert isinstance(self.region, Ranking)
        indices = self.indices(node.indices)
        key, case = self.value(node.key, TYPES[self.facts.real]), self.value(node.case, INT)
        w, active, is_own = self.w, scope.active, self.w.constant(True, BOOL)
        if self.own_groups:
            first, count = self.own_groups
            is_own = w.compare("ult", w.binary("sub", indices[0].value, first), count)
        with nullcontext() if active else w.only_if(is_own):
            enter_case(
                w, *self.places.ranking(), indices, key, case, active and w.both(active, is_own), self.region.count
            )

    def share(self, nest: Nest, size: Value, outer: Scope) -> tuple[Value, Value, int]:
        """An outermost loop whose cases depend on each other goes to the first thread."""
        w, step = self.w, self.w.lanes if nest.in_lanes else 1
        thread, threads = Value("%thread", INT), Value("%threads", INT)
        if outer.axes:
            return w.constant(0, INT), size, step
        if self.places.ranks_groups(nest):  # each thread looks at all cases, and enters those of its own groups
            count = w.binary("udiv", w.binary("add", self.value(self.region.dims[0].size, INT), threads), threads)
            self.own_groups = w.binary("mul", count, thread), count
            return w.constant(0, INT), size, step
        if nest.order or self.places.is_one_ranking(nest):
            return w.constant(0, INT), w.select(Value("%leads", BOOL), size, 0), step
        steps = w.binary("udiv", w.binary("add", size, step - 1), w.constant(step, INT))
        ends = [
            w.binary("udiv", w.binary("mul", steps, part), threads) for part in (thread, w.binary("add", thread, 1))
        ]
        return w.binary("mul", ends[0], step), w.call("smin", w.binary("mul", ends[1], step), size), step

    def nest(self, nest: Nest, outer: Scope) -> None:
        for node in nest.saved:
            by_lane = outer.live is not None
            self.saved[nest, node] = self.places.set_aside([nest.axis.size], self.types.of(node), None, by_lane, False)
        if not nest.for_each_lane:
            super().nest(nest, outer)
            return
        assert outer.active is not None
        w, known, turned = self.w, self.values, self.places.turned
        results = [LaneByLane(w, self.start_of(node, False)[-1], self.type(node)) for node in nest.reductions]
        with w.each_lane(outer.active) as lane:
            self.values = known | {node: in_lane(w, known[node], lane) for node in read_in([nest]) if node in known}
            self.places.turned = {}
            super().nest(nest, Scope(outer.steps, outer.axes))
            for node, result in zip(nest.reductions, results):
                result.put(lane, self.values[node])
        self.places.turned = turned
        self.values = known | {node: result.vector() for node, result in zip(nest.reductions, results)}

    def cases(self, nest: Nest, outer: Scope, span: Span, state: list[Value]) -> None:
        """A busy loop may be written out. Where masks are slow, one runs its whole vectors without any."""
        w, known, (start, stop, step) = self.w, self.values, span
        is_busy = self.is_busy(nest, outer)
        if is_busy and outer.live and stop.text.isdigit() and _written_out([nest]) <= _MOST_WRITTEN_OUT:
            for position in range(int(stop.text)):
                self.values = dict(known)
                self.loop(nest, outer, (w.constant(position, INT), w.constant(position + 1, INT), 1), state)
            return
        if is_busy and nest.in_lanes and not machine.has_cheap_masks() and self.has_short_whole_vectors(nest):
            whole = w.binary("and", w.call("smax", w.binary("sub", stop, start), 0), -w.lanes)
            middle, self.values = w.binary("add", start, whole), dict(known)
            self.loop(nest, outer, (start, middle, step), state, is_whole=True)
            start, self.values = middle, known
        self.loop(nest, outer, (start, stop, step), state)

    def is_busy(self, nest: Nest, outer: Scope) -> bool:
        """Whether longer code for a loop is worth the time that it takes to compile."""
        axes = outer.axes | {nest.axis}
        return all(axis.role != TILE for axis in axes) and math.prod(map(self.facts.length, axes)) >= _MANY_CASES

    def has_short_whole_vectors(self, nest: Nest) -> bool:
        is_short = sum(1 for _ in nodes_in(nest.steps)) <= _SHORT_BODY
        return is_short and self.facts.length(nest.axis) >= 2 * self.w.lanes

    def work_out(self, index: Node) -> None:
        """Ahead of its turn. A check is still made in its own."""
        if isinstance(index, Apply | Check) and index not in self.values:
            for operand in index.operands if isinstance(index, Apply) else [index.value]:
                self.work_out(operand)
            self.values[index] = self.applied(index) if isinstance(index, Apply) else self.value(index.value)

    def body(self, nest: Nest, scope: Scope, kept: Value | None, state: list[Value]) -> None:
        case = self.indices([nest.axis])
        if nest.in_lanes and scope.live == self.w.every_lane():
            ask_ahead(nest, case[0].value, self.places)
        for node, earlier in nest.recalled.items():
            self.values[node] = self.saved[earlier].load(case, scope.live, 0.0)
        turned = rows_to_turn(nest, scope.axes, self.facts) if nest.in_lanes else []
        for tensor, indices in turned:
            for index in indices:
                self.work_out(index)
            self.places.turn_in(nest, (tensor, indices), self.indices(indices), scope.live)
        super().body(nest, scope, kept, state)
        for node in nest.saved:
            self.saved[nest, node].store(case, scope.live, self.value(node, self.type(node)))
        for rows in turned:
            self.places.turn_out(rows)

    def across_threads(self, nest: Nest, states: list[list[Value]], outer: Scope) -> list[list[Value]]:
        """Every thread joins all the parts, in the threads' order, so that timing changes nothing."""
        if outer.axes:
            return states
        w, flat = self.w, [value for state in states for value in state]
        with w.only_if(self.is_threaded, flat):
            offset, size = self.arguments.allocate(Allocation([const(len(flat))], 8, True, 0))

            def slots(thread: Value) -> list[str]:
                start = self.places.scratch(offset, size, thread)
                return [w.pure(f"getelementptr i64, ptr {start}, i64 {place}") for place in range(len(flat))]

            def parts(thread: Value) -> list[Value]:
                return [Value(w.run(f"load {v.type}, ptr {slot}"), v.type) for v, slot in zip(flat, slots(thread))]

            w.lines += [f"store {v.type} {v.text}, ptr {slot}" for v, slot in zip(flat, slots(Value("%thread", INT)))]
            self.barrier()
            flat[:] = parts(w.constant(0, INT))
            with w.loop(w.constant(1, INT), Value("%threads", INT), 1, flat) as thread:
                own, other = iter(list(flat)), iter(parts(thread))
                flat[:] = [
                    value
                    for node, state in zip(nest.reductions, states)
                    for value in operations.joined(
                        w, node.fold, [next(own) for _ in state], [next(other) for _ in state]
                    )
                ]
        return [[flat.pop(0) for _ in state] for state in states]
