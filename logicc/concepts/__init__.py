"""Trainable predicates on points of a feature space, whose regions have a prototype."""

from logicc.concepts.base import Concept
from logicc.concepts.distances import RBF, Cuboid, Prototype
from logicc.concepts.plot import plot_regions
from logicc.concepts.quadratics import Convex, NeuralTensor

__all__ = ["RBF", "Concept", "Convex", "Cuboid", "NeuralTensor", "Prototype", "plot_regions"]
