"""Runs one set of rules through each way of writing it, beside the peers and hand-written torch."""

import torch

import logicc as lc
from benchmarks.back_ends import BACK_ENDS
from benchmarks.harness import HAND, MODELS, Workload
from benchmarks.peers import pysignet


def back_ends(options, *, only=None, without=()):
    chosen = [back_end for back_end in BACK_ENDS if options.back_end in (None, back_end.name)]
    return [b for b in chosen if b.name not in without and (only is None or b.name in only)]


def interfaces(back_end, rules, predicates, batches, options, grounded=None):
    """`rules` is a formula or a list of them. A step adds up the losses of `batches`, each a dict of bindings."""
    text = "\n".join(map(str, rules)) if isinstance(rules, list) else str(rules)
    by_text = lc.logic_to_loss(text, predicates, **back_end.settings)
    sides = {"logicc, text": over(batches, by_text)}
    if options.scale > 1:  # the others differ by a fixed cost
        return sides
    combined = lc.CombinedLoss({"rules": by_text})
    sides["logicc, operators"] = over(batches, lc.logic_to_loss(rules, predicates, **back_end.settings))
    sides["logicc, CombinedLoss"] = over(batches, lambda **bindings: combined({"rules": bindings}))
    if grounded and back_end.name == "ltn":
        built = [lc.RuleSet(rules) if isinstance(rules, list) else rules for rules in map(grounded, batches)]
        sides["logicc, .value"] = over([{"rules": rules} for rules in built], lambda rules: 1 - rules.value)
    return sides


def over(batches, loss):
    if len(batches) == 1:
        return lambda: loss(**batches[0])
    return lambda: sum(loss(**bindings) for bindings in batches)


def by_pysignet(back_end, build, predicates):
    """A function from bindings to the truths of the formulas `build(pysignet)`, one rule to a row."""
    if not pysignet:
        return None
    compiled = [pysignet.compile_logic(formula, predicates, **back_end.pysignet) for formula in build(pysignet)]
    return lambda **bindings: torch.stack([truth(**bindings) for truth in compiled])


def workload(name, back_end, ours, trained, hand, models=None, **peers):
    sides = {**ours, **peers, HAND: hand, MODELS: models}
    return Workload(name, sides, trained, hand_target=1.5, back_end=back_end and back_end.name)
