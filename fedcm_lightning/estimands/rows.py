"""The table in a question: a population, or the rows whose own effects are asked for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError, QueryError, some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.files import as_frame
from fedcm_lightning.tables.limits import enforce
from fedcm_lightning.tables.representation import sources

MOST_ROWS = 10**6


def read_rows(agreement: Agreement, table: Any, what: str) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """A table in a question, and its encoded columns, NaN where a cell is missing."""
    schema = agreement.schema
    read = (name for name, each in schema.items() if each.kind != "survival" and each.source not in schema.images)
    names = sources(schema, read)
    types = {each.of: each.declared[each.of] for each in schema.scores.values() if each.of in names}
    try:
        frame = as_frame(table, names, what, types)
        enforce(len(frame), MOST_ROWS, "rows", what, "Ask about them in parts.")
        if frame.empty:
            raise QueryError(f"{what} has no rows, or none of the columns {some(names)}.")
        plain = {name: _encoded(agreement, name, frame[name]) for name in map(str, frame) if name in schema}
        return frame[[*plain]], plain | {
            name: each.encode_table(frame) for name, each in schema.scores.items() if each.of in frame
        }
    except DataError as error:
        raise QueryError(str(error)) from error


def _encoded(agreement: Agreement, name: str, cells: pd.Series) -> np.ndarray:
    """Where the study's rows had labels too rare to name, any unknown label may be one of those.

    If the model has no level for them, they count as the commonest.
    """
    if not getattr(column := agreement.schema[name], "coarse", False):
        return column.encode(cells)
    found = column.encode(column.admitted(cells))
    return np.where(np.isnan(found) & cells.notna(), np.argmax(agreement.shares[name]), found).astype(found.dtype)


def covariates_in(agreement: Agreement, encoded: Mapping[str, np.ndarray], estimand: Estimand) -> dict[str, np.ndarray]:
    """The columns that the treatments don't change, and that bear on the outcome or the condition."""
    graph = agreement.graph
    treated = [graph.node_of(name) for name in estimand.treatments]
    named = [estimand.outcome.column, *estimand.treatments, *(each.column for each in estimand.given)]
    kept = graph.ancestors(map(graph.node_of, named)) - graph.descendants(treated) - {graph.node_of(named[0])}
    kept |= {graph.node_of(each.column) for each in estimand.given}
    return {name: values for name, values in encoded.items() if graph.node_of(name) in kept}
