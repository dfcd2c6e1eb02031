"""Causal graphs: reading them, their c-components, and what they can identify."""

from fedcm_lightning.graph.admg import ADMG, read_graph
from fedcm_lightning.graph.sharing import agree_on_share, shared_set

__all__ = ["ADMG", "agree_on_share", "read_graph", "shared_set"]
