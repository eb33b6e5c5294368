"""Smokers, friends and cancer, with learned individuals: `python examples/smokers.py`."""

import torch
from torch import nn

from logicc import Constant, Exists, ForAll, Implies, Predicate, Variable, logic_to_loss

FRIENDS = ["ab", "ae", "af", "ag", "bc", "cd", "ef", "gh", "ij", "jm", "kl", "mn"]
FIRST_GROUP, SECOND_GROUP, SMOKERS, ILL = "abcdefgh", "ijklmn", "aefgjn", "ae"


class Relation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 16), nn.ELU(), nn.Linear(16, 16), nn.ELU(), nn.Linear(16, 1))

    def forward(self, *people):
        return self.net(torch.cat(people, -1))


def main(steps=600):
    torch.manual_seed(0)
    person = {name: Constant(torch.randn(5), trainable=True) for name in FIRST_GROUP + SECOND_GROUP}
    Smokes, Cancer, Friends = (Predicate(Relation(5 * n), activation="sigmoid", inputs=n) for n in (1, 1, 2))

    def among(variable, names):
        return Variable.from_constants(variable, [person[name] for name in names])

    x, y = among("x", person), among("y", person)
    knowledge = logic_to_loss(
        {
            # A free variable is closed with forall. Nothing is known of cancer in the second group.
            "smokers": Smokes(among("s", SMOKERS)),
            "others": ~Smokes(among("o", sorted(person.keys() - SMOKERS))),
            "ill": Cancer(among("i", ILL)),
            "well": ~Cancer(among("w", sorted(set(FIRST_GROUP) - set(ILL)))),
            "known friends": [Friends(person[a], person[b]) for a, b in FRIENDS],
            "irreflexive": ~Friends(x, x),
            "symmetric": Friends(x, y) >> Friends(y, x),
            "nobody is alone": Exists(y, Friends(x, y), p=6),
            "smoking spreads": Implies(Friends(x, y) & Smokes(x), Smokes(y)),
            "smoking harms": Smokes(x) >> Cancer(x),
            "only smoking harms": Cancer(x) >> Smokes(x),
        },
        mode="ltn",
    )
    optimiser = torch.optim.Adam(knowledge.trainable_parameters, lr=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        knowledge().backward()
        optimiser.step()

    with torch.no_grad():
        answers = {
            "the knowledge base": knowledge.satisfaction(),
            "j, a smoker, has cancer": Cancer(person["j"]).value,
            "k, no smoker, has cancer": Cancer(person["k"]).value,
            "b is a's friend, said the other way round": Friends(person["b"], person["a"]).value,
            "everyone with cancer smokes": ForAll(x, Cancer(x) >> Smokes(x), p=5).value,
        }
    for question, truth in answers.items():
        print(f"{truth:.2f}  {question}")
    return [truth.item() for truth in answers.values()]


if __name__ == "__main__":
    main()
