"""Runs a call that differs from an earlier one only in its tensors' values, without working anything out again.

A *stamp* is all else that a call depends on. It stands for the call's plan, sizes and launches.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import itemgetter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.plan import Plan
from logicc.compiler.planner import connected
from logicc.compiler.render.regions import Runner, add_layouts
from logicc.compiler.runtime import columns, components, kernels
from logicc.compiler.runtime.blocks import Block, Step, in_order
from logicc.compiler.runtime.signature import Inputs, Key
from logicc.compiler.tracing import Cache, PlanOutdated
from logicc.grounding.models import Model
from logicc.torch_internals import is_eager, is_jit_traced

_KEPT_STAMPS = 256
# The layout of each one's result follows from the layouts of its inputs.
_KEEP_LAYOUTS = (kernels.shaped, kernels.classes_last, columns.in_precision, components.flattened, components.as_index)


def stamp_of(options: list[object], tensors: Sequence[object], models: Sequence[Model]) -> Hashable:
    """None unless they are all ordinary tensors, and nothing traces the call. It adds to `options`."""
    if not is_eager() or is_jit_traced():
        return None
    if len(tensors) > 1:  # which of them are one and the same
        places: dict[int, int] = {}
        options += [places.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
        tensors = [tensors[place] for place in places.values()] if len(places) < len(tensors) else tensors
    if not add_layouts(options, tensors, False):
        return None
    for model in dict.fromkeys(models) if len(models) > 2 else models:
        options += model.ending()
    return *options, torch.is_grad_enabled(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


class Split:
    """A plan's steps in two blocks: those that a stamp decides, and the rest, which take their results as well."""

    def __init__(self, plan: Plan, inputs: Sequence[object]) -> None:
        self.first_slot = 1 + len(inputs)
        self.models = {slot for slot, value in enumerate(inputs, 1) if not isinstance(value, Tensor)}
        self.laid_out: set[Step] = set()  # a stamp decides their layouts
        self.decided: set[Step] = set()  # and even their values
        self.known: list[Step] = []
        self.twins: dict[Step, Step] = {}
        for step in in_order(plan.outputs):
            self.twins[step] = self.twin(step)
        self.ahead, self.rest = Block(self.known), Block([self.twins[step] for step in plan.outputs])

    def as_known(self, step: Step) -> Step:
        self.known.append(step)
        return Step(slot=self.first_slot + len(self.known) - 1)

    def twin(self, step: Step) -> Step:
        """What stands for a step among the rest."""
        function, inputs = step.function, step.inputs
        if function is None:
            if step.slot not in self.models:
                (self.decided if step.slot is None else self.laid_out).add(step)
            return step
        follows = all(own in self.laid_out or own in self.decided for own in inputs)
        # A size of constants alone reads something that may change, as `p` does.
        is_size = isinstance(step.node, t.Size) and any(own.function or own.slot for own in inputs)
        if follows and is_size or function is kernels.together and self.decided.issuperset(inputs):
            self.decided.add(step)
            return self.as_known(step)
        if follows and function in _KEEP_LAYOUTS:
            self.laid_out.add(step)
        twins = [self.twins[own] for own in inputs]
        if follows and isinstance(function, Runner):
            return Step(function.run, [self.as_known(Step(function.launches_of, inputs[1:])), *twins])
        return Step(function, twins)


_splits: WeakKeyDictionary[Plan, Split] = WeakKeyDictionary()


class Rerun:
    """`places` says where each of the plan's inputs stands among a call's tensors and models. It holds none of them."""

    def __init__(self, plan: Plan, places: Sequence[int], inputs: Inputs) -> None:
        self.plan, self.device, self.dtype = plan, inputs.device, inputs.dtype
        self.pick = itemgetter(*places, 0)  # with one more, since a single place would give no tuple
        self.split: Split | None = None  # made when a call comes again, which many never do
        self.known: list[object] = []

    def loss(self, cache: Cache, given: Sequence[object]) -> Tensor | None:
        """None if the plan turns out not to allow for this call."""
        inputs = self.pick(given)[:-1]
        if self.split is None:
            split = _splits.get(self.plan) or _splits.setdefault(self.plan, Split(self.plan, inputs))
            self.known, self.split = split.ahead.run([None, *inputs]), split
        try:
            loss = self.plan.run([*inputs, *self.known], None, self.split.rest)[-1]
        except PlanOutdated:
            cache.clear()
            return None
        return loss if loss.requires_grad else connected(loss, inputs)


def remember(cache: Cache, stamp: Hashable, given: Sequence[object], key: Key, inputs: Inputs) -> None:
    """After a call that went the long way, unless that made an input of its own or looked at a model's device."""
    places, plan = {id(value): place for place, value in enumerate(given)}, cache.values.get(key)
    if not (plan and inputs.values and all(id(value) in places for value in inputs.values)):
        return
    if inputs.followers and any(isinstance(value, Model) and value.inputs for value in inputs.values):
        return
    cache.reruns = cache.reruns if len(cache.reruns) < _KEPT_STAMPS else {}
    cache.reruns[stamp] = Rerun(plan, [places[id(value)] for value in inputs.values], inputs)
