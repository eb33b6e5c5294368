"""Keeps the best few cases in order, as they come."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from logicc.compiler.render.llvm.memory import Index, Memory
from logicc.compiler.render.llvm.writer import BOOL, INT, Spread, Value, Writer

_PLACES = 8  # that are moved at once


def enter_case(
    w: Writer,
    keys: Memory,
    cases: Memory,
    row: Sequence[Index],
    key: Value,
    case: Value,
    active: Value | None,
    count: int,
) -> None:
    """Most cases are worse than the last that is kept, which one comparison tells for a whole vector of them."""
    last = w.constant(count - 1, INT)
    is_good = w.both(w.compare("le", keys.load([*row, Index(last, True)], active, 0.0), key), active)
    assert is_good is not None
    with w.each_lane(is_good) if active else nullcontext("0") as lane:
        row = [Index(w.lane(index.value, lane), True) for index in row]
        key, case = w.lane(key, lane), w.lane(case, lane)

        def at(place: Value) -> list[Index]:
            return [*row, Index(place, True)]

        def beats(place: Value) -> Value:
            other = keys.load(at(place), None, 0.0)
            is_earlier = w.compare("ult", case, cases.load(at(place), None, 0.0))  # an empty place holds -1
            return w.binary("or", w.compare("lt", other, key), w.binary("and", w.compare("eq", other, key), is_earlier))

        def enter_among(start: Value, length: int, before: list[Value]) -> None:
            """Each place that the case beats gets the entry before it, or the case itself.

            `before` has what the place before these held: its key, its case and whether it was beaten.
            """
            with w.with_lanes(length):
                places, down = start._replace(spread=Spread.RAMP), [length, *range(length - 1)]
                old = [memory.load(at(places), None, 0.0) for memory in (keys, cases)] + [beats(places)]
                *earlier, moves = [w.shuffled(own, w.vector(other), down) for own, other in zip(old, before)]
                for memory, value, own, moved in zip((keys, cases), (key, case), old, earlier):
                    memory.store(at(places), None, w.select(old[-1], w.select(moves, moved, value), own))
                before[:] = [w.lane(own, str(length - 1)) for own in old]

        # Whole vectors of places move, since a branch on each place would be mispredicted.
        first, before = (count - 1) % _PLACES + 1, [key, case, w.constant(False, BOOL)]
        if count == first:
            enter_among(w.constant(0, INT), first, before)
            return
        with w.only_if(beats(last)):
            enter_among(w.constant(0, INT), first, before)
            with w.loop(w.constant(first, INT), w.constant(count, INT), _PLACES, before) as start:
                is_reached = beats(w.binary("add", start, _PLACES - 1))
                with w.only_if(is_reached, before):
                    enter_among(start, _PLACES, before)
