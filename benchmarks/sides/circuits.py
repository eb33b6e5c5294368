"""The peers that compile circuits: KLay on a diagram from PySDD, and pydeeplog."""

import functools
import itertools
import re

import torch

from benchmarks.harness import peer, seconds

klay, pysdd, deeplog = peer("klay"), peer("pysdd.sdd"), peer("deeplog")
VTREES = ("right", "balanced", "balanced minimised")


def exactly_one(variables):
    return [list(variables), *[[-a, -b] for a, b in itertools.combinations(variables, 2)]]


def addition(digits):
    """Clauses over one-hot groups a, b and s (10 each) and a carry for each digit: 31 variables a digit."""
    cnf = []
    for place in range(digits):
        a, b, s = (range(31 * place + 10 * i + 1, 31 * place + 10 * i + 11) for i in range(3))
        carry_in, carry_out = 31 * place, 31 * place + 31
        cnf += exactly_one(a) + exactly_one(b) + exactly_one(s)
        for i, j, carry in itertools.product(range(10), range(10), range(1 + (place > 0))):
            unless = [-a[i], -b[j], *[-carry_in if carry else carry_in] * (place > 0)]
            cnf += [[*unless, s[(i + j + carry) % 10]], [*unless, carry_out if i + j + carry > 9 else -carry_out]]
    return cnf


def sdd_of(cnf, count, shape):
    manager = pysdd.SddManager.from_vtree(pysdd.Vtree(count, list(range(1, count + 1)), shape.split()[0]))
    root = manager.true()
    for _, group in itertools.groupby(sorted(cnf, key=lambda c: -min(map(abs, c))), lambda c: min(map(abs, c))):
        part = manager.true()
        for clause in group:
            either = manager.false()
            for literal in clause:
                either |= manager.literal(literal)
            part &= either
        root &= part
    if "minimised" in shape:
        root.ref()
        manager.minimize_limited()
    return manager, root


def klay_module(cnf, count, shape, dropped):
    (_manager, root), circuit = sdd_of(cnf, count, shape), klay.Circuit()
    circuit.add_sdd(root, true_lits=list(dropped))
    return circuit.to_torch_module("log", compile=False)


_shared_klay_module = functools.lru_cache(len(VTREES))(klay_module)  # between a workload's batch sizes


def best_klay(cnf, example, dropped=()):
    """The module that runs fastest over several vtrees."""
    count, runs = example[0].shape[1], []
    for shape in VTREES:
        module = _shared_klay_module(tuple(map(tuple, cnf)), count, shape, tuple(dropped)).to(example[0].device)
        for _ in range(2):
            taken = seconds(lambda own=module: own(*[x.detach().requires_grad_() for x in example]).sum().backward())
        runs.append((taken, module))
    return min(runs, key=lambda run: run[0])[1]


def deeplog_module(cnf, count):
    """A function from the variables' probabilities to that of the clauses."""
    text = f"p cnf {count} {len(cnf)}\n" + "\n".join(" ".join(map(str, [*clause, 0])) for clause in cnf)
    binders = tuple(deeplog.parse_symbol(f"V{i + 1}") for i in range(count))
    formula = deeplog.Aggregation("expectation", binders, (), deeplog.parse_dimacs_cnf(text))
    module = deeplog.Compiler().compile(formula)
    tests = re.findall(r"V(\d+),(true|false)", str(module.get_input_shape()))
    columns = [int(number) - 1 + count * (value == "false") for number, value in tests]
    return lambda shares: module(*torch.cat([shares, 1 - shares], 1)[:, columns].split(1, 1))[:, 0]
