"""More body mass never lowers the predicted progress of diabetes: `python examples/monotone_regression.py`.

The data is scikit-learn's diabetes set (Efron, Hastie, Johnstone and Tibshirani).
"""

import torch
from sklearn.datasets import load_diabetes
from torch import nn

from logicc import compile_logic, logic_to_loss

RULE = "forall x in Patients, d in Increases: progress(x) + margin <= progress(x + d)"
BODY_MASS = 2


def fit(features, targets, weight, steps):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    increases = torch.tensor([0.1, 0.5, 1.0])[:, None] * torch.eye(10)[BODY_MASS]
    symbols = {"progress": net, "Increases": increases}
    rule = logic_to_loss(RULE, {**symbols, "margin": 0.005})
    optimiser = torch.optim.Adam(net.parameters(), lr=0.003, weight_decay=0.01)
    for _ in range(steps):
        loss = nn.functional.mse_loss(net(features)[:, 0], targets)
        if weight:
            nearby = features + 0.7 * torch.randn_like(features)  # the rule needs no labels
            loss = loss + weight * rule(Patients=nearby) / len(features)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return net, compile_logic("forall d in Increases: progress(x) <= progress(x + d)", symbols)


def main(steps=500):
    features, targets = (torch.tensor(part, dtype=torch.float32) for part in load_diabetes(return_X_y=True))
    features, scale = features / features.std(0), targets.std()
    targets, results = (targets - targets.mean()) / scale, []
    for name, weight in (("without the rule", 0), ("with the rule", 10)):
        net, obeys = fit(features[:300], targets[:300], weight, steps)
        violations = 1 - obeys(x=features[300:], return_boolean=True).float().mean().item()
        error = (scale * (net(features[300:])[:, 0] - targets[300:]).square().mean().sqrt()).item()
        print(f"{name:17} held-out patients with a violation: {violations:5.1%}   RMSE: {error:.1f}")
        results.append((violations, error))
    return results


if __name__ == "__main__":
    main()
