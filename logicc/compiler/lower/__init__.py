"""From tensors with named axes to a plan of operations."""
