"""A two-input model with dict inputs and `output="logits"`: `python examples/text_pairs.py` (needs the `hf` extra)."""

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from logicc import Predicate, logic_to_loss

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTIONS = ["How tall is the Eiffel Tower?", "Who wrote Emma?"]
PARAPHRASES = ["Eiffel Tower: what altitude does its top reach?", "Name the novelist behind Emma."]
PASSAGES = ["The Eiffel Tower is 330 metres tall.", "Jane Austen wrote Emma in 1815."]


class CrossEncoder(nn.Module):
    """Joins two tokenised texts into one BERT input."""

    def __init__(self):
        super().__init__()
        self.bert = AutoModelForSequenceClassification.from_pretrained(MODEL)

    def forward(self, query, passage):
        ids, mask = (torch.cat([query[key], passage[key][:, 1:]], 1) for key in ("input_ids", "attention_mask"))
        second = (torch.arange(ids.shape[1], device=ids.device) >= query["input_ids"].shape[1]).long().expand_as(ids)
        return self.bert(ids, mask, token_type_ids=second, position_ids=(mask.cumsum(1) - 1))


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    q, same, passages = (
        tokenizer(texts, padding=True, return_tensors="pt") for texts in (QUESTIONS, PARAPHRASES, PASSAGES)
    )
    answers = Predicate(CrossEncoder(), activation="sigmoid", output="logits")
    rule = logic_to_loss("consistent: forall p in Passages: Answers(q, p) <-> Answers(same, p)", {"Answers": answers})
    loss = rule(q=q, same=same, Passages=passages)
    loss.backward()
    print(f"loss {loss:.3f}\n{rule.report(q=q, same=same, Passages=passages)}")
    return loss.item(), [parameter.grad for parameter in rule.trainable_parameters]


if __name__ == "__main__":
    main()
