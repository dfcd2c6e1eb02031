"""The periods of a long table that no mechanism reads. The graph says that nothing depends on them."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.diagnostics.residuals import GROUPS
from fedcm_lightning.diagnostics.subsample import Subsample
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph.lags import history_of, lagged, split
from fedcm_lightning.models.basis import terms
from fedcm_lightning.tables import Schema
from fedcm_lightning.tables.types.period import period_of

VIEWS = 2  # of each term: in the first period that isn't read, and its mean from there back


def unread_lags(schema: Schema, column: str | None = None) -> list[str]:
    """The nearest lag that the graph lacks, of each column that changes. None are for a `column` of the past."""
    if (period := period_of(schema)) is None or column in period.past:
        return []
    furthest = dict(sorted(period.lags.values()))
    nearest = {name: furthest.get(name, 0) + 1 for name in schema if name not in (*period.past, period.event)}
    return [lagged(name, back) for name, back in nearest.items() if back < period.count]


def history(subsample: Subsample, lag: str) -> Tensor:
    """The `VIEWS` of a column's terms from `lag` back, `(sites, terms, rows)`. They are zero before that period."""
    (name, back), trained, found = split(lag), subsample.source.trained, []
    period, rows = period_of(subsample.agreement.schema), trained.rows.main()
    assert period is not None
    every = terms(subsample.variables[name], rows[name], GROUPS)
    for own, times, units, count in zip(every, rows[period.name], trained.design, rows.counts, strict=True):
        table = pd.DataFrame(own[:, :count].T.numpy()).iloc[times[0, :count].argsort().numpy()]
        unit = pd.Series(units[0, :count].numpy())[table.index]
        nearest = table.groupby(unit).shift(back)
        mean = nearest.groupby(unit).cumsum().div(unit.groupby(unit).cumcount() + 1 - back, axis=0)
        views = pd.concat([nearest, mean], axis=1).fillna(0).sort_index()[: len(subsample.rows)]
        found.append(pad(torch.tensor(views.to_numpy().T, dtype=torch.float32), (0, len(subsample.rows) - len(views))))
    return torch.stack(found)


def missing_lags(schema: Schema, pairs: Sequence[tuple[str, str]]) -> list[Finding]:
    """From columns, each with the lag on which it depends."""
    if (period := period_of(schema)) is None or not pairs:
        return []
    edges = ", ".join(f"{lag if period.histories else history_of(split(lag)[0])} -> {name}" for name, lag in pairs)
    text = (
        "Earlier periods tell more than the graph allows, as they do where an effect builds up or a lasting trait "
        f"wasn't measured. Answers may then be off by more than their intervals. Add {edges}."
    )
    return [Finding("missing_lag", text, dict.fromkeys(name for name, _ in pairs))]
