"""Start and stop rows: a person's follow-up, cut into several rows."""

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError

LONG = 10  # time units. Rows longer than this may start on the day after the last one stopped.


def as_people(table: pd.DataFrame, name: str, who: pd.Series, state: pd.DataFrame, site: str) -> pd.DataFrame:
    """A person's consecutive rows become one while their `state` stays the same, and later rows are marked.

    The rows of a cluster are one person's if most start where the one before stops. A family's or a village's don't.
    """
    cells = table[name].dropna()
    rows = pd.DataFrame([*cells], cells.index, ["time", "cause", "entry", "continues"]).assign(who=who)
    rows = rows.assign(ended=rows.cause.notna()).sort_values(["who", "entry", "time"])
    later, gap = rows.who.eq(rows.who.shift()), rows.entry - rows.time.shift()
    slack = 1e-6 * rows.time.abs()
    follows = later & gap.between(-slack, slack + ((rows.time - rows.entry).median() > LONG)) & (rows.entry > 0)
    if not follows.sum() > later.sum() / 2:
        return table
    faults = {
        "start before their person's previous row stops. Correct them": later & (gap < -slack),
        "come after their person's event. A time to an event ends at the first one, so leave them out": (
            later & rows.ended.shift(fill_value=False)
        ),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            raise DataError(f'Site "{site}" has start and stop rows for "{name}", and {wrong.sum():,} of them {fault}.')
    keys = pd.util.hash_pandas_object(state.loc[rows.index], index=False).to_numpy()
    opens = ~(follows.to_numpy() & (keys == np.roll(keys, 1)))
    first, last = rows.index[opens], rows.index[np.roll(opens, -1)]
    joined = [
        cells[end]._replace(entry=cells[start].entry, continues=bool(later[start]))
        for start, end in zip(first, last, strict=True)
    ]
    table = table.drop(index=rows.index[~opens])
    return table.assign(**{name: pd.Series(joined, first, object)}).reset_index(drop=True)
