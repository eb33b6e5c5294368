"""Workloads of many kinds, written after the compiler. `--scale 10` makes each about ten times larger."""

import functools
import operator
import random

import torch
from torch import nn
from torch.nn import functional as F

import logicc as lc
from benchmarks import clauses
from benchmarks.harness import HAND, MODELS, Workload, mlp, parameters
from benchmarks.peers import COLUMN, L, ltn, picked, signet
from benchmarks.real_logic import Pair, error

SIGMOID = lc.Predicate(activation="sigmoid")
COLUMNS = {"Y": lc.Predicate(nn.Identity(), activation="sigmoid")}
SIGNET_TNORMS = {"s-product": "SProductTNorm", "lukasiewicz": "LukasiewiczTNorm", "godel": "GodelTNorm"}
LINEAR_MEAN = {"quantify": "none", "reduction": "mean", "post_processing": "linear"}
untuned = functools.partial(Workload, hand_target=1.5)


def logits_of(*shape):
    return torch.randn(shape, requires_grad=True)


def random_tree(chance, depth, labels):
    """Nested (connective, operands), with label numbers as leaves. No operand repeats, since SymPy would drop it."""
    if depth == 0 or chance.random() < 0.1:
        return chance.randrange(labels)
    kind = chance.choice(["And", "Or", "Or", "Implies", "Not"])
    count = {"Not": 1, "Implies": 2}.get(kind) or chance.randint(2, 3)
    operands = tuple(random_tree(chance, depth - 1, labels) for _ in range(count))
    return (kind, operands) if len(set(operands)) == count else random_tree(chance, depth, labels)


def built(tree, leaf, connectives):
    return (
        leaf(tree)
        if isinstance(tree, int)
        else connectives(tree[0])(*[built(part, leaf, connectives) for part in tree[1]])
    )


def as_formula(tree, library):
    Y, X = library.Symbol("Y"), library.Variable("X")
    return built(tree, lambda i: Y(X, i), functools.partial(getattr, library))


def plain_connectives(tnorm):
    both, either = {
        "s-product": (operator.mul, lambda a, b: a + b - a * b),
        "lukasiewicz": (lambda a, b: (a + b - 1).relu(), lambda a, b: (a + b).clamp(max=1)),
        "godel": (torch.minimum, torch.maximum),
    }[tnorm]
    table = {"And": lambda *v: functools.reduce(both, v), "Or": lambda *v: functools.reduce(either, v)}
    return {**table, "Not": lambda a: 1 - a, "Implies": lambda a, b: either(1 - a, b)}.get


def irregular(options):
    tree = ("Or", tuple(random_tree(random.Random(seed), 6, 200) for seed in (0, 2)))
    for tnorm in SIGNET_TNORMS:
        yield _irregular(tree, tnorm, logits_of(256 * options.scale, 200))


def _irregular(tree, tnorm, logits):
    tree = ("Not", (tree,))
    rule = lc.compile_logic(as_formula(tree, lc), COLUMNS, tnorm=tnorm)
    sides = {
        "logicc": lambda: 1 - rule(X=logits).mean(),
        "pysignet": signet(
            functools.partial(as_formula, tree), COLUMN, SIGNET_TNORMS[tnorm], LINEAR_MEAN, X=logits.sigmoid
        ),
        HAND: lambda: (
            1 - built(tree, logits.sigmoid().t().contiguous().unbind().__getitem__, plain_connectives(tnorm)).mean()
        ),
    }
    return untuned(f"a deep irregular formula, {tnorm}", sides, [logits])


def mixed_rules(options):
    chance, logits = random.Random(1), logits_of(64, 100)
    trees = [
        ("Implies", (random_tree(chance, 1, 50), ("Or", (50 + i % 50, random_tree(chance, i % 3, 50)))))
        for i in range(1000 * options.scale)
    ]
    rules = lc.logic_to_loss([as_formula(tree, lc) for tree in trees], COLUMNS, mode="ltn")
    connectives = ltn and {
        "And": lambda *v: functools.reduce(L.And, v),
        "Or": lambda *v: functools.reduce(L.Or, v),
        "Not": L.Not,
        "Implies": L.Implies,
    }

    def ltntorch():
        columns, x = logits.sigmoid().t().unbind(), ltn.Variable("x", logits)
        return 1 - L.all_of(
            *[L.Forall(x, built(tree, lambda i: ltn.LTNObject(columns[i], ["x"]), connectives.get)) for tree in trees]
        )

    def by_hand():
        columns = logits.sigmoid().t().contiguous().unbind()
        return error(
            1 - torch.stack([built(tree, columns.__getitem__, plain_connectives("s-product")) for tree in trees])
        )

    yield untuned(
        "1,000 rules of mixed shapes",
        {"logicc": lambda: rules(X=logits), "LTNtorch": ltn and ltntorch, HAND: by_hand},
        [logits],
    )


def hierarchy(options):
    count = 5000 * options.scale
    child, parent, logits = (
        torch.arange(1, count),
        (torch.rand(count - 1) * torch.arange(1, count)).long(),
        logits_of(64, count),
    )
    pairs = list(zip(child.tolist(), parent.tolist()))
    domain = lc.logic_to_loss("forall (c, p) in Parent: Y(c) -> Y(p)", {"Y": SIGMOID, "Parent": pairs})
    rule_set = lc.logic_to_loss([f"y{c + 1} -> y{p + 1}" for c, p in pairs], clauses.labels(count))
    Is = ltn and ltn.Predicate(func=lambda truths: truths)

    def ltntorch():
        truths = logits.sigmoid().t()
        c, p = ltn.diag(ltn.Variable("c", truths[child].flatten()), ltn.Variable("p", truths[parent].flatten()))
        return -L.Goguen(Is(c), Is(p)).value.log().sum()

    def by_hand():
        logs = F.logsigmoid(logits).t().contiguous()
        return (logs[1:] - logs.index_select(0, parent)).relu().sum()

    sides = {
        "logicc, domain": lambda: domain(Y=logits),
        "logicc, rule set": lambda: rule_set(logits),
        "LTNtorch": ltn and ltntorch,
        HAND: by_hand,
    }
    yield untuned("a hierarchy of 5,000 labels", sides, [logits])


def sequences(options):
    tags = ["O", *[prefix + kind for kind in "PLMC" for prefix in "BI"]]
    text = [f'forall t where Real(t + 1): Tag(t + 1, "I{k}") -> Tag(t, "B{k}") | Tag(t, "I{k}")' for k in "PLMC"]
    symbols = {"Tag": lc.Predicate(activation="softmax", classes=tags)}
    rules, exact = lc.logic_to_loss(text, symbols), lc.logic_to_loss(text, symbols, mode="semantic")
    rows = 32 * options.scale
    batches = [
        (logits_of(rows, n, 9), torch.arange(n) < torch.randint(n // 3, n + 1, (rows, 1))) for n in (37, 90, 61, 128)
    ]
    allowed = torch.ones(9, 9)
    for inside in range(2, 9, 2):
        allowed[:, inside] = (torch.arange(9) == inside) | (torch.arange(9) == inside - 1)

    def over_batches(loss):
        return lambda: sum(loss(*batch) for batch in batches)

    def by_hand(logits, real):
        shares = logits.softmax(-1)
        begun, inside = shares[:, :-1, 1::2], shares[:, :-1, 2::2]
        return ((shares[:, 1:, 2::2] / (begun + inside - begun * inside)).log().relu() * real[:, 1:, None]).sum()

    def ltntorch(logits, real):
        shares, kept = logits.softmax(-1), real[:, 1:]
        now, after = ltn.diag(ltn.Variable("now", shares[:, :-1][kept]), ltn.Variable("after", shares[:, 1:][kept]))
        tag = [ltn.Predicate(func=lambda shares, i=i: shares[:, i]) for i in range(9)]
        return -sum(
            L.Goguen(tag[i](after), L.Or(tag[i - 1](now), tag[i](now))).value.log().sum() for i in range(2, 9, 2)
        )

    def forward_algorithm(logits, real):
        steps, total = logits.softmax(-1).unbind(1), 0
        state = steps[0]
        for shares, is_real in zip(steps[1:], real[:, 1:, None].unbind(1)):
            state = torch.where(is_real, state @ allowed * shares, state)
            scale = state.sum(1, keepdim=True)
            state, total = state / scale, total - scale.log()
        return total.sum()

    def viterbi(logits, real):
        steps, came_from, forbidden = logits.detach().log_softmax(-1).unbind(1), [], allowed.log()
        best = steps[0]
        for scores, is_real in zip(steps[1:], real[:, 1:, None, None].unbind(1)):
            best, previous = (best[:, :, None] + torch.where(is_real, forbidden, 0)).max(1)
            best = best + scores
            came_from.append(previous)
        path = [best.argmax(1, keepdim=True)]
        for previous in reversed(came_from):
            path.append(previous.gather(1, path[-1]))
        return torch.cat(path[::-1], 1).sum()

    trained = [logits for logits, _ in batches]
    sides = {
        "logicc": over_batches(lambda z, real: rules(Tag=z, Real=real)),
        "LTNtorch": ltn and over_batches(ltntorch),
        HAND: over_batches(by_hand),
    }
    yield untuned("padded sequences of four lengths", sides, trained)
    sides = {"logicc": over_batches(lambda z, real: exact(Tag=z, Real=real)), HAND: over_batches(forward_algorithm)}
    yield untuned("padded sequences, exact", sides, trained)
    sides = {
        "logicc": over_batches(lambda z, real: exact.decode(Tag=z, Real=real)["Tag"].sum()),
        HAND: over_batches(viterbi),
    }
    yield untuned("padded sequences, decoding", sides)


def batch_sizes(options):
    for batch in (1, 65_536):
        yield _pets(batch * options.scale, f"two rules, batch {batch:,}")


def _pets(batch, name):
    logits = logits_of(batch, 3)
    rules = lc.logic_to_loss("y1 | y2 -> y3\n~(y1 & y2)", clauses.labels(3))
    tree = ("And", (("Implies", (("Or", (0, 1)), 2)), ("Not", (("And", (0, 1)),))))

    def by_hand():
        cat, dog, animal = logits.t().contiguous().sigmoid()
        both = cat * dog
        return (((cat + dog - both) / animal).log().relu() - torch.log1p(-both)).sum()

    sides = {
        "logicc": lambda: rules(logits),
        "pysignet": signet(functools.partial(as_formula, tree), COLUMN, X=logits.sigmoid),
        HAND: by_hand,
    }
    return untuned(name, sides, [logits])


def alternating(options):
    count = round(48 * options.scale ** (1 / 3))
    table = torch.rand(count, count, requires_grad=True)
    text = "forall x: exists y: R(x, y) & (forall z: R(y, z) -> R(x, z))"
    rules = {
        name: lc.logic_to_loss(text, **settings)
        for name, settings in {"ltn": {"mode": "ltn"}, "godel": {"tnorm": "godel"}}.items()
    }
    R = ltn and ltn.Predicate(func=lambda a, b: table[a.long(), b.long()])

    def ltntorch(And, Implies, Forall, Exists):
        x, y, z = (ltn.Variable(name, torch.arange(count)) for name in "xyz")
        return 1 - Forall(x, Exists(y, And(R(x, y), Forall(z, Implies(R(y, z), R(x, z)))))).value

    def means():
        inner = 1 - ((1 - table).square() @ table.square().t() / count).sqrt()
        return error(1 - (table * inner).square().mean(1).sqrt())

    sides = {
        "logicc": lambda: rules["ltn"](R=table),
        "LTNtorch": ltn and (lambda: ltntorch(L.And, L.Implies, L.Forall, L.Exists)),
        HAND: means,
    }
    yield untuned("forall, exists, forall, ltn", sides, [table])
    sides = {
        "logicc": lambda: rules["godel"](R=table),
        HAND: lambda: 1 - torch.minimum(table, torch.maximum(1 - table, table[:, None]).amin(2)).amax(1).amin(),
    }
    yield untuned("forall, exists, forall, godel", sides, [table])


def lambdas(options):
    x, net = torch.randn(128 * options.scale, 16), nn.Linear(16, 1)
    symbols = {
        "Young": lambda x: (x[:, 0] < 0).float(),
        "Tall": lambda x: x[:, 1].sigmoid(),
        "Plays": lambda x: net(x)[:, 0].sigmoid(),
    }

    def formula(library):
        (Young, Tall, Plays), X = library.Symbol("Young Tall Plays"), library.Variable("X")
        return library.Implies(library.And(Young(X), Tall(X)), Plays(X))

    rule = lc.logic_to_loss(formula(lc), symbols)
    sides = {
        "logicc": lambda: rule(X=x),
        "pysignet": signet(formula, symbols, X=x),
        HAND: lambda: (symbols["Young"](x) * symbols["Tall"](x) / symbols["Plays"](x)).clamp(min=1).log().sum(),
        MODELS: lambda: sum(symbol(x) for symbol in symbols.values()).sum(),
    }
    yield untuned("lambdas as predicates", sides, parameters(net))


def combined(options):
    count = 20 * options.scale
    net, x = mlp(64, 64, 2 * count), torch.randn(64, 64)
    symbols, weights = {"Y": lc.Predicate(net, activation="sigmoid")}, torch.rand(count)
    members = {f"m{i}": lc.logic_to_loss(f"Y(X, {2 * i}) -> Y(X, {2 * i + 1})", symbols) for i in range(count)}
    loss, bindings = (
        lc.CombinedLoss(members, dict(zip(members, weights.tolist()))),
        {name: {"X": x} for name in members},
    )
    shared = []
    theirs = [
        signet(functools.partial(as_formula, ("Implies", (2 * i, 2 * i + 1))), COLUMN, X=lambda: shared[0])
        for i in range(count)
    ]

    def pysignet():
        shared[:] = [net(x).sigmoid()]
        return sum(weight * side() for weight, side in zip(weights.tolist(), theirs))

    def by_hand():
        logs = F.logsigmoid(net(x))
        return (logs[:, ::2] - logs[:, 1::2]).relu().sum(0) @ weights

    sides = {
        "logicc": lambda: loss(bindings),
        "pysignet": theirs[0] and pysignet,
        HAND: by_hand,
        MODELS: lambda: net(x).sum(),
    }
    yield untuned("a CombinedLoss of 20 over one model", sides, parameters(net))


class Yager(lc.TNorm):
    def conjunction(self, values):
        return (1 - torch.linalg.vector_norm(1 - values, dim=0)).relu()

    def disjunction(self, values):
        return torch.linalg.vector_norm(values, dim=0).clamp(max=1)


def other_back_ends(options):
    chance, logits = random.Random(2), logits_of(256 * options.scale, 60)
    cnf = [[v * chance.choice((1, -1)) for v in chance.sample(range(1, 61), 3)] for _ in range(150)]
    rows = torch.tensor([[abs(x) - 1 + 60 * (x < 0) for x in clause] for clause in cnf]).t().flatten()

    def literals():
        truths = logits.t().contiguous().sigmoid()
        return torch.cat([truths, 1 - truths]).index_select(0, rows).view(3, 150, -1)

    by_hand = {
        "a user's own t-norm": ({"tnorm": Yager()}, lambda: -Yager().disjunction(literals()).log().sum()),
        "threshold units": ({"mode": "ltu"}, lambda: F.softplus(5 * (0.5 - literals().sum(0))).sum()),
        "lukasiewicz": ({"tnorm": "lukasiewicz"}, lambda: (1 - literals().sum(0)).relu().sum()),
        "godel": ({"tnorm": "godel"}, lambda: (1 - literals().amax(0).amin(1)).sum()),
        "mixed": ({"tnorm": "mixed"}, lambda: -torch.log1p(-(1 - literals()).prod(0)).sum()),
    }
    for name, (settings, side) in by_hand.items():
        rules = lc.logic_to_loss(clauses.as_text(cnf), clauses.labels(60), **settings)
        yield untuned(f"150 clauses, {name}", {"logicc": lambda rules=rules: rules(logits), HAND: side}, [logits])
    sides = {
        "logicc": lambda: sum(rule.violations for rule in rules.report(logits).values()),
        HAND: lambda: report_by_hand(literals().detach()),
    }
    yield untuned("150 clauses, a report", sides)


def report_by_hand(literals):
    """The same figures and worst cases, as Python values."""
    truth, violated = 1 - (1 - literals).prod(0), ~(literals > 0.5).any(0)
    worst = (truth - violated.float()).topk(5, largest=False).indices
    details = zip(
        worst.tolist(),
        truth.gather(1, worst).tolist(),
        literals.gather(2, worst.expand(3, -1, -1)).permute(1, 2, 0).tolist(),
    )
    rules = [
        {
            "violations": count,
            "mean_truth": mean,
            "worst": [dict(zip(("row", "truth", "atoms"), case)) for case in zip(*cases)],
        }
        for count, mean, cases in zip(violated.sum(1).tolist(), truth.mean(1).tolist(), details)
    ]
    return sum(rule["violations"] for rule in rules)


def labels_and_counts(options):
    logits, labels = logits_of(256 * options.scale, 100), torch.randint(100, (256 * options.scale,))
    selected = lc.logic_to_loss("D(label)", {"D": lc.Predicate(activation="softmax")})
    D = ltn and ltn.Predicate(func=picked)
    sides = {
        "logicc": lambda: selected(D=logits, label=labels),
        "LTNtorch": ltn
        and (lambda: -D(*ltn.diag(ltn.Variable("x", logits.softmax(-1)), ltn.Variable("y", labels))).value.log().sum()),
        HAND: lambda: F.cross_entropy(logits, labels, reduction="sum"),
    }
    yield untuned("cross-entropy as a rule", sides, [logits])
    targets, agrees = (
        torch.randint(2, logits.shape).float(),
        lc.logic_to_loss("forall c: Label(c) <-> Y(c)", {"Y": SIGMOID}),
    )
    sides = {
        "logicc": lambda: agrees(Y=logits, Label=targets),
        HAND: lambda: F.binary_cross_entropy_with_logits(logits, targets, reduction="sum"),
    }
    yield untuned("binary cross-entropy as a rule", sides, [logits])
    few = lc.logic_to_loss("at_most 3 c: Y(c)", {"Y": SIGMOID})

    def recurrence():
        odds, ways, total = logits.double().exp(), 1, 1
        for _ in range(3):
            partial = (odds * ways).cumsum(1)
            ways, total = F.pad(partial[:, :-1], (1, 0)), total + partial[:, -1]
        return (F.softplus(logits).sum(1) - total.log()).sum()

    yield untuned("at most 3 of 100", {"logicc": lambda: few(Y=logits), HAND: recurrence}, [logits])


def regression(options):
    net, x = mlp(8, 32, 1), torch.randn(round(256 * options.scale**0.5), 8)
    monotone = lc.logic_to_loss("forall x, y in Batch where x[0] <= y[0]: price(x) <= price(y)", {"price": net})

    def by_hand():
        prices = net(x)
        return ((prices - prices.t()).relu() * (x[:, :1] <= x[:, 0])).sum()

    yield untuned(
        "monotonicity over pairs",
        {"logicc": lambda: monotone(Batch=x), HAND: by_hand, MODELS: lambda: net(x).sum()},
        parameters(net),
    )
    y = logits_of(128 * options.scale, 41)
    bounds = lc.logic_to_loss([f"y[{i}] + 0.1 <= y[{i + 1}]" for i in range(40)] + ["-2 <= y <= 2"])
    sides = {
        "logicc": lambda: bounds(y=y),
        HAND: lambda: (y[:, :-1] + 0.1 - y[:, 1:]).relu().sum() + (y.abs() - 2).relu().sum(),
    }
    yield untuned("41 linear requirements", sides, [y])


def sparse_guard(options):
    count = round(300 * options.scale**0.5)
    rows, model, edge = torch.randn(count, 8), Pair(8), torch.rand(count, count) < 0.02
    rule = lc.logic_to_loss("forall i, j where Edge(i, j): R(E[i], E[j])", {"R": model, "E": rows}, mode="ltn")
    R = ltn and ltn.Predicate(func=lambda i, j: model(rows[i[:, 0].long()], rows[j[:, 0].long()]))

    def ltntorch():
        i, j = (ltn.Variable(name, torch.arange(count)) for name in "ij")
        return 1 - L.Forall([i, j], R(i, j), [i, j], lambda i, j: edge[i.value.long(), j.value.long()]).value

    ends = [rows[index] for index in edge.nonzero().t()]
    sides = {
        "logicc": lambda: rule(Edge=edge),
        "LTNtorch": ltn and ltntorch,
        HAND: lambda: error(1 - model(*[rows[index] for index in edge.nonzero().t()])),
        MODELS: lambda: model(*ends).sum(),
    }
    yield untuned("a sparse guard over pairs", sides, parameters(model))


WORKLOADS = [
    irregular, mixed_rules, hierarchy, sequences, batch_sizes, alternating, lambdas, combined, other_back_ends,
    labels_and_counts, regression, sparse_guard,
]  # fmt: skip
