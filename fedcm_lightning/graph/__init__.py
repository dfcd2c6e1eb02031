"""Causal graphs: reading them, their c-components, and what they can identify."""

from fedcm_lightning.graph.admg import ADMG, as_graph
from fedcm_lightning.graph.identification import Identification, identify
from fedcm_lightning.graph.partial import Orientation, PartialGraph, as_partial_graph, read_partial_graph
from fedcm_lightning.graph.sharing import agree_on_share, shared_set

__all__ = [
    "ADMG",
    "Identification",
    "Orientation",
    "PartialGraph",
    "agree_on_share",
    "as_graph",
    "as_partial_graph",
    "identify",
    "read_partial_graph",
    "shared_set",
]
