"""Exact probability: expand to a ground formula, compile that to a circuit, run the circuit in layers."""
