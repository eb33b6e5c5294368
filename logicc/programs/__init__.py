"""Logic programs, and the neural networks and differentiable layers that compute them."""

from logicc.programs.program import Program

__all__ = ["Program"]
