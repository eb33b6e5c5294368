"""Taxonomies and graphs as lists of pairs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from logicc.logic.kinds import ListedValue


def is_graph(value: object) -> bool:
    """Whether it is a networkx graph."""
    return hasattr(value, "adj") and hasattr(value, "is_directed")


def is_graph_data(value: object) -> bool:
    """A view of a graph's edges or nodes, or a graph of torch_geometric. They can be called, but are no models."""
    return any(cls.__module__.startswith(("networkx.classes.", "torch_geometric.data.")) for cls in type(value).__mro__)


def pairs_of(source: Any) -> list[tuple[ListedValue, ListedValue]] | None:
    """The pairs in a dict from child to parent or parents, a graph, or a graph's edges. None for anything else."""
    if is_graph(source):
        edges = list(source.edges())
        return edges if source.is_directed() else edges + [(b, a) for a, b in edges if a != b]
    if type(source).__module__.startswith("networkx.") and "Edge" in type(source).__name__:
        return list(source) if "Data" in type(source).__name__ else list(source())
    if not isinstance(source, Mapping):
        return None
    return [(child, parent) for child, parents in source.items() for parent in _several(parents)]


def _several(parents: object) -> list[object]:
    if isinstance(parents, set | frozenset):
        return sorted(parents, key=str)
    if isinstance(parents, Iterable) and not isinstance(parents, str):
        return list(parents)
    return [] if parents is None or parents != parents else [parents]  # a root has no parent
