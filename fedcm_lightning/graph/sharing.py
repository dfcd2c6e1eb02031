"""Which mechanisms the sites train together (FeDCM, section 4.1)."""

from collections.abc import Sequence

from fedcm_lightning.errors import GraphError, SharedSetError
from fedcm_lightning.graph.admg import ADMG, Names, as_names
from fedcm_lightning.graph.sketch import quoted


def shared_set(graph: ADMG, proposed: Names) -> frozenset[str]:
    """The smallest union of c-components that holds `proposed`.

    >>> sorted(shared_set(ADMG.parse("Z -> X -> Y; Z <-> Y"), {"Y"}))
    ['Y', 'Z']
    """
    return frozenset().union(*(graph.c_component(graph.node_of(name)) for name in as_names(proposed)))


def agree_on_share(graph: ADMG, share: str | Sequence[str], accept_offer: bool) -> frozenset[str]:
    """The nodes to share. More than the sites proposed is shared only if they accept the offer.

    `share` is "all", or names of nodes and columns. Part of a group of columns is offered the whole group.
    """
    if share == "all":
        return frozenset(graph.nodes)
    names = as_names(share)
    try:
        offer = shared_set(graph, names)
    except GraphError as error:
        raise GraphError(f"federation.share: {error} List variables of the graph, or write all.") from None
    added = [node for node in graph.ordered(offer) if node not in names and not set(graph.columns(node)) <= set(names)]
    if added and not accept_offer:
        raise SharedSetError(
            f"Sharing only {quoted(names)} would split a c-component: variables that a hidden common cause or a "
            f"group of columns joins are trained together. The smallest set that works is "
            f"[{', '.join(graph.ordered(offer))}], which adds {quoted(added)}. "
            "List it in federation.share, or accept it with federation.accept_offer=true."
        )
    return offer
