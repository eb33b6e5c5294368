"""Rules over the pixels of a segmentation, and over labels with gaps, in the default back end."""

import math

import torch
from torch.nn import functional as F

import logicc as lc
from benchmarks.interfaces import workload
from benchmarks.untuned import SIGMOID, logits_of


def segmentation(options):
    logits = logits_of(8 * options.scale, 5, 128, 128)
    real, labels = torch.rand(len(logits), 128, 128) < 0.9, torch.randint(5, (len(logits), 128, 128))
    symbols = {"Seg": lc.Predicate(activation="softmax", classes=["road", "sky", "car", "tree", "other"])}

    def neighbours():
        shares = logits.softmax(1)
        return -(torch.log1p(-shares[:, 0, :-1] * shares[:, 1, 1:]) * (real[:, :-1] & real[:, 1:])).sum()

    def somewhere():
        return -(logits.softmax(1)[:, 2] * real).amax((1, 2)).log().sum()

    rules = {
        "no road above sky": (
            "forall h, w where M(h, w) & M(h + 1, w): ~(Seg(h, w, road) & Seg(h + 1, w, sky))", {}, neighbours,
        ),
        "a car somewhere": ("exists h, w where M(h, w): Seg(h, w, car)", {"exists": lc.Max()}, somewhere),
        "labelled pixels": (
            "forall h, w where M(h, w): Seg(h, w, y[h, w])", {},
            lambda: F.cross_entropy(logits, labels.masked_fill(~real, -100), reduction="sum"),
        ),
    }  # fmt: skip
    for name, (text, settings, by_hand) in rules.items():
        rule = lc.logic_to_loss(text, symbols, **settings)
        ours = {"logicc": lambda rule=rule: rule(Seg=logits.movedim(1, -1), M=real, y=labels)}
        yield workload(f"segmentation, {name}", None, ours, [logits], by_hand)


def missing_labels(options):
    logits = logits_of(4096 * options.scale, 12)
    known = torch.rand(logits.shape) < 0.7
    labels = torch.randint(2, logits.shape).float().masked_fill(~known, math.nan)
    targets = torch.randn(logits.shape).masked_fill(~known, math.nan)
    agrees = lc.logic_to_loss("forall k where Known(k): Label(k) <-> Y(k)", {"Y": SIGMOID})
    near = lc.logic_to_loss("forall k where Known(k): y[k] == target[k]")
    yield workload(
        "binary labels, NaN where missing", None,
        {"logicc": lambda: agrees(Y=logits, Label=labels, Known=known)}, [logits],
        lambda: F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), known.float(), reduction="sum"),
    )  # fmt: skip
    yield workload(
        "real targets, NaN where missing", None,
        {"logicc": lambda: near(y=logits, target=targets, Known=known)}, [logits],
        lambda: ((logits - targets.nan_to_num()).abs() * known).sum(),
    )  # fmt: skip


WORKLOADS = [segmentation, missing_labels]
