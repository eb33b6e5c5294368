"""The three kinds of node that a rule passes through: formulas, normal forms and tensors."""
