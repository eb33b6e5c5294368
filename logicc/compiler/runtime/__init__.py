"""What runs in a call: the description of its bindings, blocks of steps, and the steps' functions."""
