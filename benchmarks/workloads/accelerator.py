"""Steps at the sizes that people train with on a GPU. They run only with `--device`, or with `--only accelerator`."""

import torch
from torch import nn
from torch.nn import functional as F

import logicc as lc
from benchmarks.harness import HAND, MODELS, Workload, parameters
from benchmarks.sides import circuits, clauses, trees
from benchmarks.sides.back_ends import PRODUCT
from benchmarks.sides.interfaces import by_peers
from benchmarks.workloads.queries import tag_order_by_hand
from benchmarks.workloads.untuned import SIGMOID, TAGS, logits_of, tag_rules

SOFTMAX = lc.Predicate(activation="softmax")


def beside(name, rule, bindings, by_hand=None, by_peer=None, back_end="product"):
    peers = by_peers(PRODUCT, by_peer) if by_peer else {}
    trained = [tensor for tensor in bindings.values() if tensor.requires_grad]
    return Workload(name, {"logicc": lambda: rule(**bindings), HAND: by_hand, **peers}, trained, back_end)


def one_implication(options):
    x, nets = torch.randn(64, 32), [nn.Linear(32, 1), nn.Linear(32, 1)]
    symbols = {name: lc.Predicate(net, activation="sigmoid") for name, net in zip("PQ", nets)}
    rule = lc.logic_to_loss("P(X) -> Q(X)", symbols)
    sides = {
        "logicc": lambda: rule(X=x),
        HAND: lambda: (F.logsigmoid(nets[0](x)) - F.logsigmoid(nets[1](x))).relu().sum(),
        MODELS: lambda: (nets[0](x) + nets[1](x)).sum(),
        **by_peers(PRODUCT, lambda peer: -peer.truth(trees.IMPLIES, [net(x).sigmoid() for net in nets]).log().sum()),
    }
    yield Workload("one implication, two linear models, batch 64", sides, parameters(*nets))


def many_clauses(options):
    cnf = clauses.road_like(options.cnf)
    text, count = clauses.as_text(cnf), clauses.width(cnf)
    matrix, tables = clauses.incidence(cnf), clauses.padded(cnf)
    rule, exact = [lc.logic_to_loss(text, clauses.labels(count), mode=mode) for mode in ("tnorm", "semantic")]
    for batch in (96, 262_144):
        logits = logits_of(batch, count)
        yield beside(
            f"243 clauses, batch {batch:,}", rule, {"logits": logits},
            lambda z=logits: clauses.by_hand(z, matrix), lambda peer, z=logits: clauses.by_peer(z, tables, peer),
        )  # fmt: skip
    for batch in (256, 65_536):
        logits = logits_of(batch, count)
        workload = beside(f"243 clauses, exact, batch {batch:,}", exact, {"logits": logits}, back_end="semantic")
        if circuits.klay:
            module = circuits.best_klay(cnf, [F.logsigmoid(logits), F.logsigmoid(-logits)])
            workload.sides["KLay"] = lambda z=logits, module=module: -module(F.logsigmoid(z), F.logsigmoid(-z)).sum()
        yield workload


def wide_hierarchy(options):
    logits, parent = logits_of(256, 5000), (torch.rand(4999) * torch.arange(1, 5000)).long()
    symbols = {"Y": SIGMOID, "Parent": list(zip(range(1, 5000), parent.tolist()))}

    def by_hand():
        logs = F.logsigmoid(logits)
        return (logs[:, 1:] - logs.index_select(1, parent)).relu().sum()

    def by_peer(peer):
        truths = logits.sigmoid()
        return -peer.truth(trees.IMPLIES, [truths[:, 1:], truths.index_select(1, parent)]).log().sum()

    rule = lc.logic_to_loss("forall (c, p) in Parent: Y(c) -> Y(p)", symbols)
    yield beside("a hierarchy of 5,000, batch 256", rule, {"Y": logits}, by_hand, by_peer)


def tag_order(options):
    logits, real = logits_of(32, 128, 9), torch.arange(128) < torch.randint(40, 129, (32, 1))
    symbols, bindings = {"Tag": lc.Predicate(activation="softmax", classes=TAGS)}, {"Tag": logits, "Real": real}

    def by_hand():
        logs = logits.log_softmax(-1)
        allowed = torch.logaddexp(logs[:, :-1, 1::2], logs[:, :-1, 2::2])
        return ((logs[:, 1:, 2::2] - allowed).relu() * real[:, 1:, None]).sum()

    yield beside("tag order, 32 × 128 × 9", lc.logic_to_loss(tag_rules(), symbols), bindings, by_hand)
    exact = lc.logic_to_loss(tag_rules(), symbols, mode="semantic")
    forward_algorithm, viterbi = tag_order_by_hand()
    yield beside("tag order, exact", exact, bindings, lambda: forward_algorithm(**bindings), back_end="semantic")
    sides = {"logicc": lambda: exact.decode(**bindings)["Tag"].sum(), HAND: lambda: viterbi(**bindings)}
    yield Workload("tag order, decoding", sides, [], "semantic")


def neighbouring_pixels(options):
    logits, symbols = logits_of(8, 19, 512, 512), {"Seg": lc.Predicate(activation="softmax", dim=1)}

    def atoms():
        shares = logits.softmax(1)
        return shares[:, 0, :-1], shares[:, 1, 1:]

    rule = lc.logic_to_loss("forall h, w: ~(Seg(h, w, 0) & Seg(h + 1, w, 1))", symbols)
    yield beside(
        "a neighbour rule, 8 × 19 × 512²", rule, {"Seg": logits},
        lambda: -torch.log1p(-torch.mul(*atoms())).sum(), lambda peer: -peer.truth(trees.NOT_BOTH, atoms()).log().sum(),
    )  # fmt: skip


def transitive_table(options):
    text, small, large = "forall i, j, k: R(i, j) & R(j, k) -> R(i, k)", logits_of(1024, 1024), logits_of(4096, 4096)

    def by_hand():
        logs = F.logsigmoid(small)
        return (logs[:, :, None] + logs - logs[:, None]).relu().sum()

    def contracted():
        truths = large.sigmoid()
        squares = truths.square()
        return ((squares @ squares * (1 - truths).square()).sum() / len(large) ** 3).sqrt()

    yield beside("transitivity, 1,024²", lc.logic_to_loss(text, {"R": SIGMOID}), {"R": small}, by_hand)
    rule = lc.logic_to_loss(text, {"R": SIGMOID}, mode="ltn")
    yield beside("transitivity, 4,096², ltn", rule, {"R": large}, contracted, back_end="ltn")


def digits_from_logits(options):
    first, second, total = logits_of(64, 10), logits_of(64, 10), torch.randint(19, (64,))
    sums = torch.arange(10)[:, None] + torch.arange(10)

    def by_hand():
        pairs = first.log_softmax(1)[:, :, None] + second.log_softmax(1)[:, None]
        return -pairs.masked_fill(sums != total[:, None, None], -torch.inf).logsumexp((1, 2)).sum()

    rule = lc.logic_to_loss("exists a, b where a + b == s: A(a) & B(b)", {"A": SOFTMAX, "B": SOFTMAX})
    yield beside("digit addition from logits, batch 64", rule, {"A": first, "B": second, "s": total}, by_hand)


def few_of_many(options):
    logits = (torch.randn(256, 1000) - 6).requires_grad_()

    def by_hand():
        """The elementary symmetric polynomials of the odds, by Newton's identities."""
        one, two, three = [(logits * power).exp().sum(1) for power in (1, 2, 3)]
        ways = 1 + one + (one**2 - two) / 2 + (one**3 - 3 * one * two + 2 * three) / 6
        return F.softplus(logits).sum() - ways.log().sum()

    rule = lc.logic_to_loss("at_most 3 i: Y(i)", {"Y": SIGMOID})
    yield beside("at most 3 of 1,000, batch 256", rule, {"Y": logits}, by_hand)


def monotone_pairs(options):
    x, y = torch.randn(8192), logits_of(8192)
    rule = lc.logic_to_loss("forall i, j where x[i] < x[j]: y[i] <= y[j]")
    yield beside(
        "monotonicity, 8,192² pairs", rule, {"x": x, "y": y}, lambda: ((y[:, None] - y).relu() * (x[:, None] < x)).sum()
    )


def large_vocabulary(options):
    logits, labels, tokens = logits_of(4096, 32_000), torch.randint(32_000, (4096,)), torch.tensor([17, 4242])
    logits.data[:, tokens] += 9  # or the second loss is all but 0, and any value would agree with it

    def two_tokens():
        first, second = logits.log_softmax(1).index_select(1, tokens).exp().unbind(1)
        return -torch.log1p(-first[:-1] * second[1:]).sum()

    def labelled():
        return F.cross_entropy(logits, labels, reduction="sum")

    for name, validate in (("class labels, 4,096 × 32,000", True), ("the same with validate=False", False)):
        rule = lc.logic_to_loss("Word(y)", {"Word": SOFTMAX}, validate=validate)
        yield beside(name, rule, {"Word": logits, "y": labels}, labelled)
    rule = lc.logic_to_loss("forall t: ~(Word(t, 17) & Word(t + 1, 4242))", {"Word": SOFTMAX})
    yield beside("two tokens of the same", rule, {"Word": logits}, two_tokens)


WORKLOADS = [
    one_implication, many_clauses, wide_hierarchy, tag_order, neighbouring_pixels, transitive_table, digits_from_logits,
    few_of_many, monotone_pairs, large_vocabulary,
]  # fmt: skip
