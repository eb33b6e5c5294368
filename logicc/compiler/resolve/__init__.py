"""From a syntax tree to a formula: names become tensors, and variables become axes."""
