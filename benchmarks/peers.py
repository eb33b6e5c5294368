"""The peers' settings that match logicc's product logic."""

import torch

from benchmarks.harness import peer

pysignet, ltn = peer("pysignet"), peer("ltn")


def signet(build, predicates, tnorm="RProductTNorm", options=None, **bindings):
    """A side that runs the formula `build(pysignet)`. A binding that is a function is called in each step."""
    if not pysignet:
        return None
    loss = pysignet.logic_to_loss(build(pysignet), predicates, tnorm=getattr(pysignet, tnorm)())
    options = options or {"quantify": "none", "reduction": "sum"}
    return lambda: loss.loss(
        **options, **{name: value() if callable(value) else value for name, value in bindings.items()}
    )


# pysignet misreads a module with several sigmoid outputs, so it gets the truths, computed once in each step.
COLUMN = {"Y": lambda truths, i: truths[:, i]}


class RealLogic:
    """LTNtorch's product operators and p-means, without its epsilon."""

    def __init__(self):
        ops = ltn.fuzzy_ops
        self.Not = ltn.Connective(ops.NotStandard())
        self.And = ltn.Connective(ops.AndProd(stable=False))
        self.Or = ltn.Connective(ops.OrProbSum(stable=False))
        self.Implies = ltn.Connective(ops.ImpliesReichenbach(stable=False))
        self.Goguen = ltn.Connective(ops.ImpliesGoguen(stable=False))
        self.Equiv = ltn.Connective(ops.Equiv(ops.AndProd(stable=False), ops.ImpliesReichenbach(stable=False)))
        self.Forall = ltn.Quantifier(ops.AggregPMeanError(p=2, stable=False), quantifier="f")
        self.Exists = ltn.Quantifier(ops.AggregPMean(p=2, stable=False), quantifier="e")
        self.all_of = ops.SatAgg(ops.AggregPMeanError(p=2, stable=False))


L = RealLogic() if ltn else None


def picked(probabilities, index):
    return torch.gather(probabilities, 1, index.long())
