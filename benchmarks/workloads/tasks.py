"""The rules of the manual's task pages, at sizes of their own, through each way of calling them."""

import torch
from torch.nn.functional import logsigmoid, pad, softplus

import logicc as lc
from benchmarks.harness import peer
from benchmarks.sides.back_ends import PRODUCT
from benchmarks.sides.interfaces import workload
from benchmarks.workloads.untuned import logits_of

SIGMOID, SOFTMAX = lc.Predicate(activation="sigmoid"), lc.Predicate(activation="softmax")
EXCLUSIVE = "exclusive alternatives add up"
LEAVES, GROUPS = 336, 14
PARENTS = torch.arange(LEAVES) // (LEAVES // GROUPS) + LEAVES


def task(name, ours, trained, by_hand, changed=""):
    return workload(name, PRODUCT, {"logicc": ours}, trained, by_hand, changed=changed)


def _taxonomy(text):
    pairs = list(enumerate(PARENTS.tolist()))
    return lc.logic_to_loss(text, {"Is": SIGMOID, "Parent": pairs, "Leaves": range(LEAVES)})


def _upward(logits):
    logs = logsigmoid(logits)
    return (logs[:, :LEAVES] - logs.index_select(1, PARENTS)).relu().sum()


def taxonomy(options):
    logits = logits_of(380 * options.scale, LEAVES + GROUPS)
    upward = "forall (child, parent) in Parent: Is(child) -> Is(parent)"
    rules, tree = _taxonomy(f"{upward}\nexactly 1 leaf in Leaves: Is(leaf)"), _taxonomy(upward)

    def by_hand():
        leaves = logits[:, :LEAVES]
        return _upward(logits) + softplus(leaves).sum() - leaves.logsumexp(1).sum()

    def decoded_by_hand():
        leaves, groups = logits.detach()[:, :LEAVES].unflatten(1, (GROUPS, -1)), logits.detach()[:, LEAVES:]
        is_on = groups + leaves.relu().sum(2) > 0
        return torch.cat([((leaves > 0) & is_on[..., None]).flatten(1), is_on], 1).sum()

    yield task("a taxonomy with one leaf", lambda: rules(Is=logits), [logits], by_hand)
    yield task("a taxonomy, decoding", lambda: tree.decode(Is=logits)["Is"].sum(), [], decoded_by_hand)


def tagging(options):
    logits = logits_of(48 * options.scale, 90, 3)
    words = torch.arange(90) < torch.randint(20, 91, (len(logits), 1))
    tags = {"Tag": lc.Predicate(activation="softmax", classes=["O", "B", "I"])}
    rule = lc.logic_to_loss("forall t in Words: Tag(t + 1, I) -> Tag(t, B) | Tag(t, I)", tags)

    def by_hand():
        logs = logits.log_softmax(-1)
        return ((logs[:, 1:, 2] - torch.logaddexp(logs[:, :-1, 1], logs[:, :-1, 2])).relu() * words[:, 1:]).sum()

    yield task("tags over a mask", lambda: rule(Tag=logits, Words=words), [logits], by_hand)


def smooth_segments(options):
    logits = logits_of(3 * options.scale, 6, 90, 150)
    text = "forall i, j: Seg(i, j) == Seg(i + 1, j)\nforall i, j: Seg(i, j) == Seg(i, j + 1)"
    rules = lc.logic_to_loss(text, {"Seg": lc.Predicate(activation="softmax", dim=1)})

    def by_hand():
        p = logits.softmax(1)
        return -(p[:, :, 1:] * p[:, :, :-1]).sum(1).log().sum() - (p[..., 1:] * p[..., :-1]).sum(1).log().sum()

    yield task("neighbouring pixels agree", lambda: rules(Seg=logits), [logits], by_hand)


def policy(options):
    rows, pandas = 45_000 * options.scale, peer("pandas")
    if not pandas:
        return
    logits, debt, group = logits_of(rows), 60 * torch.rand(rows), torch.randint(2, (rows,))
    frame = pandas.DataFrame({"debt": debt.cpu().numpy(), "group": ["ab"[number] for number in group.tolist()]})
    text = """
        debt > 45 -> ~Approve
        mean(Approve for rows where group == "a") == mean(Approve for rows where group == "b")
    """
    rules = lc.logic_to_loss(text, {"Approve": SIGMOID}).partial(frame).to(options.device)
    is_high, shares = (debt > 45).float(), group / group.sum() - (1 - group) / (1 - group).sum()

    def by_hand():
        return softplus(logits) @ is_high + (logits.sigmoid() @ shares).abs()

    yield task("a policy on a frame", lambda: rules(Approve=logits), [logits], by_hand)


def forecasts(options):
    shops, total = logits_of(730 * options.scale, 54), 20 + torch.rand(730 * options.scale)
    y, whole = lc.Variable("shops total")
    rules = lc.logic_to_loss(lc.Eq(lc.Sum(y), whole) & (y >= 0))
    combined = lc.CombinedLoss({"adds up": lc.logic_to_loss("sum(y) == total"), "positive": lc.logic_to_loss("y >= 0")})
    combined.weights["positive"] = 0.3

    def by_hand(weight=1):
        return (shops.sum(1) - total).abs().sum() + weight * (-shops).relu().sum()

    def projected_by_hand():
        """Onto a simplex, by sorting."""
        levels = (shops.sort(1, descending=True).values.cumsum(1) - total[:, None]) / torch.arange(1, 55).to(shops)
        return (shops - levels.amax(1, keepdim=True)).relu().square().sum()

    def projected():
        return rules.project("shops", shops=shops, total=total)["shops"].square().sum()

    bindings = {"adds up": {"y": shops, "total": total}, "positive": {"y": shops}}
    yield task("coherent forecasts, operators", lambda: rules(shops=shops, total=total), [shops], by_hand)
    yield task("coherent forecasts, CombinedLoss", lambda: combined(bindings), [shops], lambda: by_hand(0.3))
    yield task("coherent forecasts, projected", projected, [shops], projected_by_hand)


def clubs(options):
    logits = logits_of(2700 * options.scale, 7)
    edges = torch.randint(len(logits), (len(logits) * 4, 2))
    edges = edges[edges[:, 0] != edges[:, 1]]
    rule, (first, second) = (
        lc.logic_to_loss("forall (u, v) in E: Club(u) == Club(v)", {"Club": SOFTMAX}),
        edges.T.clone(),
    )

    def by_hand():
        p = logits.softmax(1)
        return -(p.index_select(0, first) * p.index_select(0, second)).sum(1).log().sum()

    yield task("friends share a club", lambda: rule(Club=logits, E=edges), [logits], by_hand, EXCLUSIVE)


def three_digits(options):
    a, b, c = (logits_of(500 * options.scale, 10) for _ in range(3))
    total = torch.randint(28, (len(a),))
    rule = lc.logic_to_loss("A + B + C == total", dict.fromkeys("ABC", SOFTMAX))
    sums = (torch.arange(10)[:, None] + torch.arange(10)).flatten()

    def by_hand():
        pairs = (a.softmax(1)[:, :, None] * b.softmax(1)[:, None]).flatten(1)
        two = pad(a.new_zeros(len(a), 19).index_add(1, sums, pairs), (9, 9))
        return -(two.gather(1, total[:, None] + 9 - torch.arange(10).to(total)) * c.softmax(1)).sum(1).log().sum()

    yield task("the sum of three digits", lambda: rule(A=a, B=b, C=c, total=total), [a, b, c], by_hand, EXCLUSIVE)


WORKLOADS = [taxonomy, tagging, smooth_segments, policy, forecasts, clubs, three_digits]
