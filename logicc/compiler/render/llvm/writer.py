"""Writes the text of one LLVM function, on scalars and vectors alike."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

BOOL, SHORT, INT, FLOAT, DOUBLE = "i1", "i32", "i64", "float", "double"
FLOATS = (FLOAT, DOUBLE)
BITS = {BOOL: 1, "i8": 8, "i16": 16, "half": 16, SHORT: 32, INT: 64, FLOAT: 32, DOUBLE: 64}
_SUFFIXES = {FLOAT: "f32", DOUBLE: "f64", "half": "f16"}


class Spread(Enum):
    """How a value differs from lane to lane."""

    SAME = auto()  # it is held as one scalar
    RAMP = auto()  # an integer that rises by 1 in each lane, held as that of the first
    VECTOR = auto()


class Value(NamedTuple):
    text: str
    type: str
    spread: Spread = Spread.SAME


Operand = Value | float


class Writer:
    """Python numbers take the type of the other operands. An instruction that has been written is reused."""

    def __init__(self, lanes: int, has_splat: bool) -> None:
        self.lanes, self.has_splat = lanes, has_splat
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.numbers = itertools.count()
        self.block = "start"
        self.written: dict[str, str] = {}

    def function(self, name: str, parameters: str, returns: str = "void") -> str:
        return "\n".join([f"define {returns} @{name}({parameters}) {{", "start:", *self.entry, *self.lines, "}"])

    @contextmanager
    def with_lanes(self, lanes: int) -> Iterator[None]:
        """For work on vectors of another length. Only scalars pass in and out."""
        usual, self.lanes = self.lanes, lanes
        yield
        self.lanes = usual

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self.numbers)}"

    def run(self, instruction: str) -> str:
        """An instruction whose result may differ each time, such as a load."""
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        name = self.written.get(instruction)
        if name is None:
            name = self.written[instruction] = self.run(instruction)
        return name

    def stack(self, kind: str, count: int = 1) -> str:
        name = self.fresh()
        self.entry.append(f"{name} = alloca {kind}, i32 {count}, align 64")
        return name

    def kind(self, type: str, is_vector: bool) -> str:
        return f"<{self.lanes} x {type}>" if is_vector else type

    def suffix(self, type: str, is_vector: bool) -> str:
        return (f"v{self.lanes}" if is_vector else "") + _SUFFIXES.get(type, type)

    def literal(self, number: float, type: str, is_vector: bool = False) -> str:
        if type in FLOATS:
            if type == FLOAT:
                number = struct.unpack("f", struct.pack("f", number))[0] if abs(number) < 3.4e38 else number * 1e300
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = ("true" if number else "false") if type == BOOL else str(int(number))
        if not is_vector:
            return text
        return f"splat ({type} {text})" if self.has_splat else f"<{', '.join([f'{type} {text}'] * self.lanes)}>"

    def constant(self, number: float, type: str) -> Value:
        return Value(self.literal(number, type), type)

    def positions(self, type: str = SHORT, values: Sequence[int] = ()) -> Value:
        """The number of each lane."""
        return Value(f"<{', '.join([f'{type} {i}' for i in values or range(self.lanes)])}>", type, Spread.VECTOR)

    def vector(self, value: Value) -> Value:
        if value.spread is Spread.VECTOR:
            return value
        kind = self.kind(value.type, True)
        if value.text[0] != "%" and self.has_splat:
            text = f"splat ({value.type} {value.text})"
        else:
            one = self.pure(f"insertelement {kind} poison, {value.type} {value.text}, i32 0")
            text = self.pure(f"shufflevector {kind} {one}, {kind} poison, <{self.lanes} x i32> zeroinitializer")
        if value.spread is Spread.RAMP:
            text = self.pure(f"add {kind} {text}, {self.positions(value.type).text}")
        return Value(text, value.type, Spread.VECTOR)

    def aligned(self, operands: Sequence[Operand], is_vector: bool = False) -> tuple[list[str], str, bool]:
        """The operands' texts, their one type, and whether they are vectors."""
        type = ""
        for operand in operands:
            if isinstance(operand, Value):
                type, is_vector = operand.type, is_vector or operand.spread is not Spread.SAME
        texts = [
            (self.vector(o) if is_vector else o).text if isinstance(o, Value) else self.literal(o, type, is_vector)
            for o in operands
        ]
        return texts, type, is_vector

    def result(self, instruction: str, type: str, is_vector: bool) -> Value:
        return Value(self.pure(instruction), type, Spread.VECTOR if is_vector else Spread.SAME)

    def binary(self, name: str, a: Operand, c: Operand) -> Value:
        (x, y), type, is_vector = self.aligned((a, c))
        return self.result(
            f"{'f' if type in FLOATS else ''}{name} {self.kind(type, is_vector)} {x}, {y}", type, is_vector
        )

    def compare(self, name: str, a: Operand, c: Operand) -> Value:
        """`name` is one of lt, le, eq and ne; or, for integers, ult."""
        (x, y), type, is_vector = self.aligned((a, c))
        if type in FLOATS:
            test = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            test = f"icmp s{name}" if name in ("lt", "le") else f"icmp {name}"
        return self.result(f"{test} {self.kind(type, is_vector)} {x}, {y}", BOOL, is_vector)

    def select(self, test: Value | None, then: Operand, otherwise: Operand) -> Value:
        if test is None:
            assert isinstance(then, Value)
            return then
        is_mask = test.spread is Spread.VECTOR
        (x, y), type, is_vector = self.aligned((then, otherwise), is_mask)
        kind = self.kind(type, is_vector)
        return self.result(f"select {self.kind(BOOL, is_mask)} {test.text}, {kind} {x}, {kind} {y}", type, is_vector)

    def both(self, a: Value | None, c: Value | None) -> Value | None:
        if a is None or c is None:
            return a or c
        if self.every_lane() in (a, c):
            return self.vector(c if a == self.every_lane() else a)
        return self.binary("and", a, c)

    def every_lane(self) -> Value:
        return Value(self.literal(True, BOOL, True), BOOL, Spread.VECTOR)

    def call(self, name: str, *operands: Operand) -> Value:
        """An intrinsic whose operands and result have one type."""
        texts, type, is_vector = self.aligned(operands)
        kind, function = self.kind(type, is_vector), f"@llvm.{name}.{self.suffix(type, is_vector)}"
        self.declarations.add(f"declare {kind} {function}({', '.join([kind] * len(texts))})")
        return self.result(f"call {kind} {function}({', '.join([f'{kind} {x}' for x in texts])})", type, is_vector)

    def cast(self, name: str, value: Value, type: str) -> Value:
        is_vector = value.spread is not Spread.SAME
        text = (self.vector(value) if is_vector else value).text
        before, after = self.kind(value.type, is_vector), self.kind(type, is_vector)
        return self.result(f"{name} {before} {text} to {after}", type, is_vector)

    def converted(self, value: Value, type: str) -> Value:
        if value.type == type:
            return value
        if type == BOOL:
            return self.compare("ne", value, 0)
        if value.type == BOOL:
            return self.select(value, self.constant(1, type), 0)
        if value.type in FLOATS and type in FLOATS:
            return self.cast("fpext" if type == DOUBLE else "fptrunc", value, type)
        if type in FLOATS:
            return self.cast("sitofp", value, type)
        if value.type in FLOATS:  # a float that fits no integer would give an undefined result
            fits = self.compare("lt", self.call("fabs", value), 2.0**62)
            return self.cast("fptosi", self.select(fits, value, -1.0), type)
        return self.cast("sext" if BITS[type] > BITS[value.type] else "trunc", value, type)

    def bits(self, mask: Value) -> Value:
        """A mask as one integer, with a bit for each lane."""
        type = f"i{self.lanes}"
        return Value(self.pure(f"bitcast {self.kind(BOOL, True)} {self.vector(mask).text} to {type}"), type)

    def mask(self, bits: Value) -> Value:
        return self.result(f"bitcast {bits.type} {bits.text} to {self.kind(BOOL, True)}", BOOL, True)

    def any_lane(self, mask: Value) -> Value:
        return mask if mask.spread is Spread.SAME else self.compare("ne", self.bits(mask), 0)

    def shuffled(self, a: Value, c: Value, lanes: Sequence[int]) -> Value:
        kind, order = self.kind(a.type, True), self.positions(SHORT, lanes).text
        return self.result(
            f"shufflevector {kind} {a.text}, {kind} {c.text}, <{self.lanes} x i32> {order}", a.type, True
        )

    def lane(self, value: Value, number: str) -> Value:
        if value.spread is Spread.SAME:
            return value
        kind = self.kind(value.type, True)
        return Value(self.pure(f"extractelement {kind} {self.vector(value).text}, i64 {number}"), value.type)

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def only_if(self, test: Value, state: list[Value] | None = None, is_rare: bool = False) -> Iterator[None]:
        """What the body puts in `state` replaces what was there, if the body runs."""
        state = [] if state is None else state
        inside, after, before, old, written = (
            self.fresh("b"),
            self.fresh("b"),
            self.block,
            list(state),
            dict(self.written),
        )
        self.lines.append(f"br i1 {test.text}, label %{inside}, label %{after}" + (", !prof !99" if is_rare else ""))
        if is_rare:  # so that the common path keeps its values in registers
            self.declarations.add('!99 = !{!"branch_weights", i32 1, i32 2000}')
        self.begin(inside)
        yield
        self.lines.append(f"br label %{after}")
        last, self.written = self.block, written
        self.begin(after)
        state[:] = [self._merged(a, before, c, last) for a, c in zip(old, state)]

    def either(self, test: Value, usual: Callable[[], list[Value]], other: Callable[[], list[Value]]) -> list[Value]:
        """What `usual` gives if the test holds, and else what `other` gives. Only that one runs."""
        first, second, after, written = self.fresh("b"), self.fresh("b"), self.fresh("b"), self.written
        self.declarations.add('!98 = !{!"branch_weights", i32 20, i32 1}')
        self.lines.append(f"br i1 {test.text}, label %{first}, label %{second}, !prof !98")
        results, ends = [], []
        for label, branch in ((first, usual), (second, other)):
            self.written = dict(written)
            self.begin(label)
            results.append(branch())
            ends.append(self.block)
            self.lines.append(f"br label %{after}")
        self.written = written
        self.begin(after)
        return [self._merged(a, ends[0], c, ends[1]) for a, c in zip(*results)]

    def _merged(self, a: Value, block_of_a: str, c: Value, block_of_c: str) -> Value:
        kind = self.kind(a.type, a.spread is Spread.VECTOR)
        return a._replace(text=self.run(f"phi {kind} [{a.text}, %{block_of_a}], [{c.text}, %{block_of_c}]"))

    @contextmanager
    def repeat(self, state: list[Value]) -> Iterator[list[Value]]:
        """Runs the body, which updates `state`, and again for as long as the test that it appends to the list holds."""
        head, after, before, first = self.fresh("b"), self.fresh("b"), self.block, list(state)
        self.lines.append(f"br label %{head}")
        self.begin(head)
        place, names = len(self.lines), [self.fresh() for _ in state]
        self.lines += [""] * len(state)
        state[:] = [value._replace(text=name) for value, name in zip(state, names)]
        tests: list[Value] = []
        yield tests
        for position, (name, a, c) in enumerate(zip(names, first, state)):
            kind = self.kind(a.type, a.spread is Spread.VECTOR)
            self.lines[place + position] = f"{name} = phi {kind} [{a.text}, %{before}], [{c.text}, %{self.block}]"
        self.lines.append(f"br i1 {tests[0].text}, label %{head}, label %{after}")
        self.begin(after)

    @contextmanager
    def loop(
        self, start: Value, stop: Value, step: Value | int, state: list[Value] | None = None,
        goes_on: Callable[[], Value] | None = None,
    ) -> Iterator[Value]:  # fmt: skip
        """Yields each position from `start` to before `stop`, while it `goes_on`. The body may update `state`."""
        state = [] if state is None else state
        if start.text.isdigit() and stop.text == str(int(start.text) + 1):
            yield start
            return
        with self.only_if(self.compare("lt", start, stop), state):
            carried = [start, *state]
            with self.repeat(carried) as tests:
                state[:] = carried[1:]
                yield carried[0]
                carried[:] = [self.binary("add", carried[0], step), *state]
                is_left = self.compare("lt", carried[0], stop)
                tests.append(self.binary("and", is_left, goes_on()) if goes_on else is_left)

    @contextmanager
    def each_lane(self, mask: Value, state: list[Value] | None = None) -> Iterator[str]:
        """Yields the number of each lane in which `mask` holds. The body may update `state`."""
        state, bits = [] if state is None else state, self.bits(mask)
        type = bits.type
        self.declarations.add(f"declare {type} @llvm.cttz.{type}({type}, i1)")
        with self.only_if(self.compare("ne", bits, 0), state), self.repeat(carried := [bits, *state]) as tests:
            left, *state[:] = carried
            first = self.pure(f"call {type} @llvm.cttz.{type}({type} {left.text}, i1 true)")
            yield first if type == INT else self.pure(f"zext {type} {first} to i64")
            carried[:] = [self.binary("and", left, self.binary("sub", left, 1)), *state]
            tests.append(self.compare("ne", carried[0], 0))
