"""What else rules are asked for: exact probability and decoding on padded sequences, and reports."""

import random

import torch

import logicc as lc
from benchmarks.sides import clauses
from benchmarks.sides.back_ends import PRODUCT, SEMANTIC
from benchmarks.sides.interfaces import over, workload
from benchmarks.workloads.untuned import TAGS, logits_of, padded_batches, tag_rules


def tag_order_by_hand():
    """The exact loss, and the sum of the best tags."""
    allowed = torch.ones(9, 9)
    for inside in range(2, 9, 2):
        allowed[:, inside] = (torch.arange(9) == inside) | (torch.arange(9) == inside - 1)

    def forward_algorithm(Tag, Real):
        steps, total = Tag.softmax(-1).unbind(1), 0
        state = steps[0]
        for shares, is_real in zip(steps[1:], Real[:, 1:, None].unbind(1)):
            state = torch.where(is_real, state @ allowed * shares, state)
            scale = state.sum(1, keepdim=True)
            state, total = state / scale, total - scale.log()
        return total.sum()

    def viterbi(Tag, Real):
        steps, came_from, forbidden = Tag.detach().log_softmax(-1).unbind(1), [], allowed.log()
        best = steps[0]
        for scores, is_real in zip(steps[1:], Real[:, 1:, None, None].unbind(1)):
            best, previous = (best[:, :, None] + torch.where(is_real, forbidden, 0)).max(1)
            best = best + scores
            came_from.append(previous)
        path = [best.argmax(1, keepdim=True)]
        for previous in reversed(came_from):
            path.append(previous.gather(1, path[-1]))
        return torch.cat(path[::-1], 1).sum()

    return forward_algorithm, viterbi


def exact_sequences(options):
    batches = padded_batches(32 * options.scale)
    exact = lc.logic_to_loss(tag_rules(), {"Tag": lc.Predicate(activation="softmax", classes=TAGS)}, mode="semantic")
    forward_algorithm, viterbi = tag_order_by_hand()
    trained = [batch["Tag"] for batch in batches]
    ours = {"logicc": over(batches, exact)}
    yield workload("padded sequences, exact", SEMANTIC, ours, trained, over(batches, forward_algorithm))
    ours = {"logicc": over(batches, lambda **bindings: exact.decode(**bindings)["Tag"].sum())}
    yield workload("padded sequences, decoding", SEMANTIC, ours, [], over(batches, viterbi))


def report(options):
    chance, logits = random.Random(2), logits_of(256 * options.scale, 60)
    cnf = [[v * chance.choice((1, -1)) for v in chance.sample(range(1, 61), 3)] for _ in range(150)]
    rows = torch.tensor([[abs(x) - 1 + 60 * (x < 0) for x in clause] for clause in cnf]).t().flatten()
    rules = lc.logic_to_loss(clauses.as_text(cnf), clauses.labels(60))

    def by_hand():
        """The same figures and worst cases, as Python values."""
        truths = logits.detach().t().contiguous().sigmoid()
        literals = torch.cat([truths, 1 - truths]).index_select(0, rows).view(3, 150, -1)
        truth, violated = 1 - (1 - literals).prod(0), literals.amax(0) <= 0.5
        worst = (truth - violated.float()).topk(5, largest=False).indices
        atoms = literals.gather(2, worst.expand(3, -1, -1)).permute(1, 2, 0)
        details = zip(worst.tolist(), truth.gather(1, worst).tolist(), atoms.tolist())
        found = [
            (count, mean, [dict(zip(("row", "truth", "atoms"), case)) for case in zip(*cases)])
            for count, mean, cases in zip(violated.sum(1).tolist(), truth.mean(1).tolist(), details)
        ]
        return sum(count + len(worst) for count, _, worst in found)

    ours = {"logicc": lambda: sum(rule.violations + len(rule.worst) for rule in rules.report(logits).values())}
    yield workload("a report on 150 clauses", PRODUCT, ours, [], by_hand)


WORKLOADS = [exact_sequences, report]
