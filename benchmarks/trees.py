"""Random formulas as nested (connective, operands), with label numbers as leaves."""

import functools


def node(kind, operands):
    """With like connectives merged and no operand twice, as SymPy would leave it for pysignet."""
    if kind == "Not" and not isinstance(operands[0], int) and operands[0][0] == "Not":
        return operands[0][1][0]
    if kind in ("And", "Or"):
        operands = [x for part in operands for x in (part[1] if type(part) is tuple and part[0] == kind else [part])]
    operands = tuple(dict.fromkeys(operands))
    return (kind, operands) if len(operands) > 1 or kind == "Not" else operands[0]


def random_tree(chance, depth, labels):
    if depth == 0 or chance.random() < 0.1:
        return chance.randrange(labels)
    kind = chance.choice(["And", "Or", "Or", "Implies", "Not"])
    count = {"Not": 1, "Implies": 2}.get(kind) or chance.randint(2, 3)
    return node(kind, [random_tree(chance, depth - 1, labels) for _ in range(count)])


def built(tree, leaf, connectives, refuted=False):
    """`connectives` may have an implication of its own, `Refuted`, for those inside a negation or a premise."""
    if isinstance(tree, int):
        return leaf(tree)
    kind, operands = tree
    flips = [kind == "Not" or kind == "Implies" and i == 0 for i in range(len(operands))]
    parts = [built(part, leaf, connectives, refuted or flip) for part, flip in zip(operands, flips)]
    return getattr(
        connectives, "Refuted" if refuted and kind == "Implies" and hasattr(connectives, "Refuted") else kind
    )(*parts)


def as_formulas(trees, library, Y=None, X=None):
    """Over `Y(X, i)`, with logicc's operators or pysignet's, which have the same names."""
    if Y is None:
        Y, X = library.Symbol("Y"), library.Variable("X")
    return [built(tree, functools.partial(Y, X), library) for tree in trees]
