"""A plan: tensor operations in order, each result freed after its last use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

Frame = dict[int, Any]
TRACE = -1  # the key of a frame's observer, which `explain` sets
CALLED = -2  # present once a block has called a model, or done anything else that cannot be repeated
_numbers = itertools.count(-3, -1)  # a call's inputs have the numbers from 0 up


class Op:
    """A value in a plan: computed by `function`, or a constant, or, with neither, set from outside."""

    __slots__ = ("function", "inputs", "kept", "note", "number", "once", "value")

    def __init__(self, function: Any = None, inputs: Sequence[Op] = (), value: Any = ..., once: bool = False):
        self.function, self.inputs, self.value, self.once = function, tuple(inputs), value, once
        self.number = next(_numbers)
        self.kept = once  # to the end of the call, for any later block that needs it
        self.note: Any = None


class Control:
    """A step that runs blocks of its own. They may use whatever is `live` where the step stands."""

    name: str

    def placed(self, op: Op, live: frozenset[Op]) -> Callable[[Frame], Any]:
        raise NotImplementedError


class Block:
    """The steps that compute `outputs`, given that the values in `live` are in the frame."""

    def __init__(self, outputs: Sequence[Op], live: frozenset[Op] = frozenset(), traced: bool = False) -> None:
        self.ops = _in_order(outputs, live)
        self.outputs = tuple([op.number for op in outputs])
        self.constants = {op.number: op.value for op in self.ops if op.value is not ...}
        self.ops = [op for op in self.ops if op.function is not None]
        last_use = {used: op for op in self.ops for used in op.inputs if used.function and not used.kept}
        ending: dict[Op, list[Op]] = {}
        for used, op in last_use.items():
            if used not in live and used.number not in self.outputs:
                ending.setdefault(op, []).append(used)
        current = set(live)
        steps: list[tuple[Any, Any, int, tuple[int, ...]]] = []
        for op in self.ops:
            function, inputs = op.function, tuple([used.number for used in op.inputs])
            dead = tuple([used.number for used in ending.get(op, ())])
            if isinstance(function, Control):
                steps.append((function.placed(op, frozenset(current)), None, op.number, dead))
            elif op.once and live:
                steps.append((_Once(function, inputs, op.number), None, op.number, dead))
            else:
                steps.append((function, inputs if traced else _getter(inputs), op.number, dead))
            current.add(op)
            current.difference_update(ending.get(op, ()))
        self.steps = tuple(steps)

    def run(self, frame: Frame) -> list[Any]:
        frame.update(self.constants)
        observer = frame.get(TRACE)
        for function, inputs, result, dead in self.steps:
            if inputs is None:
                frame[result] = function(frame)
            elif type(inputs) is int:
                frame[result] = function(frame[inputs])
            elif type(inputs) is tuple:  # torch.compile cannot follow an itemgetter
                frame[result] = function(*[frame[number] for number in inputs])
            else:
                frame[result] = function(*inputs(frame))
            if observer is not None:
                observer(self, result, frame)
            for number in dead:
                del frame[number]
        return [frame[number] for number in self.outputs]


def _getter(numbers: tuple[int, ...]) -> Any:
    """What `Block.run` fetches a step's arguments with. On small inputs, that loop is much of the cost."""
    return numbers[0] if len(numbers) == 1 else itemgetter(*numbers) if numbers else _nothing


def _nothing(frame: Frame) -> tuple[Any, ...]:
    return ()


def _in_order(outputs: Iterable[Op], live: frozenset[Op]) -> list[Op]:
    seen, order = set(live), []
    stack = [(op, False) for op in outputs][::-1]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack.extend([(used, False) for used in op.inputs[::-1]])
    return order


class _Once:
    def __init__(self, function: Callable[..., Any], inputs: tuple[int, ...], result: int) -> None:
        self.function, self.inputs, self.result = function, inputs, result

    def __call__(self, frame: Frame) -> Any:
        if self.result in frame:
            return frame[self.result]
        frame[CALLED] = True
        return self.function(*[frame[i] for i in self.inputs])


class Branching(Control):
    """Runs the block that `build` makes for the value of the first input."""

    name = "choose"

    def __init__(self, build: Callable[[Any], Op], ahead: tuple[Any, ...] = ()) -> None:
        self.build = build
        self.ahead = ahead  # keys to build for now, because a tracer cannot follow the building

    def placed(self, op: Op, live: frozenset[Op]) -> Callable[[Frame], Any]:
        blocks = {key: Block([self.build(key)], live, traced=True) for key in self.ahead}
        chooser, is_flag = op.inputs[0].number, bool(self.ahead)

        def run(frame: Frame) -> Any:
            key = frame[chooser]
            if is_flag:
                return (blocks[True] if key else blocks[False]).run(frame)[0]
            if key not in blocks:
                blocks[key] = Block([self.build(key)], live)
            return blocks[key].run(frame)[0]

        return run


class Fallback(Control):
    """The first input, if `test` accepts the others; or else the result of the block that `build` makes."""

    def __init__(self, test: Callable[..., bool], build: Callable[[], Op]) -> None:
        self.test, self.build = test, build
        self.name = f"keep if {test.__name__.replace('_', ' ')}"

    def placed(self, op: Op, live: frozenset[Op]) -> Callable[[Frame], Any]:
        fast, *watched = [used.number for used in op.inputs]
        blocks: list[Block] = []

        def run(frame: Frame) -> Any:
            if self.test(*[frame[i] for i in watched]):
                return frame[fast]
            if not blocks:
                blocks.append(Block([self.build()], live))
            return blocks[0].run(frame)[0]

        return run
