"""Which columns an image's networks may read and learn from, given what the sites agreed to share."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedcm_lightning.errors import SharedSetError
from fedcm_lightning.models.structure import Conditional, conditional, proxy_conditionals
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables.agreement import Agreement


@dataclass(frozen=True)
class Wiring:
    column: str
    parents: Sequence[str]  # that the generator reads beside the kind
    taught: Sequence[str]  # the columns that the encoder learns to predict
    untaught: Sequence[str]  # those that read the image, but whose mechanism may not reach a shared encoder
    common: bool  # whether the encoder is shared, so that a kind means the same at every site


def wire(agreement: Agreement, variables: Variables, column: str) -> tuple[Wiring, list[Conditional]]:
    """Also each taught column's conditional, without the image.

    The encoder is part of every mechanism that involves the image. Once one of them is shared, so is the encoder, and
    it then learns from the shared ones alone.
    """
    graph, node, order = agreement.graph, agreement.graph.node_of(column), agreement.graph.all_columns
    involved = [each for each in proxy_conditionals(graph, variables) if column in (each.column, *each.inputs)]
    scores = {name for name, each in agreement.schema.scores.items() if each.of == column}
    involved = [each for each in involved if each.column not in scores]
    shared = [each for each in involved if each.column in agreement.shared]
    unsorted = agreement.schema.images.keys() & order[order.index(column) :]  # they have no kinds yet
    unsorted |= {name for name, each in agreement.schema.scores.items() if each.of in unsorted}
    conditionals = []
    for each in shared or involved:
        known = tuple(name for name in each.inputs if name not in unsorted)
        if each.column == column:
            conditionals += [Conditional(name, known[:index]) for index, name in enumerate(known)]
        elif each.column not in unsorted:
            conditionals.append(Conditional(each.column, known))
    taught = tuple(each.column for each in conditionals)
    untaught = tuple(each.column for each in involved if each.column not in (column, *taught))
    if not taught and (local := [name for name in untaught if name not in agreement.shared]) and shared:
        raise SharedSetError(
            f'"{column}" is a shared image, so its encoder can learn from shared mechanisms alone, and it has none. '
            f'Add "{graph.node_of(local[0])}" to federation.share, or take "{node}" out.'
        )
    # A parent that shares a latent with the image acts through the kind alone: the rest would not be its effect.
    parents = conditional(graph, variables, column, set(graph.parents(node)) - graph.c_component(node)).inputs
    return Wiring(column, parents, taught, untaught, bool(shared)), conditionals
