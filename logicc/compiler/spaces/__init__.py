"""From a normal form to tensors: truths, logarithms or Booleans, and how each quantifier walks its cases."""
