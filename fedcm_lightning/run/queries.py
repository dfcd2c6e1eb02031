"""The keys of a config's query, put to a run."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Query
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.queries.dispatch import Sites
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage.answers import TABLES


def effect_of(run: Run, query: Query, site: Sites = None) -> Effect:
    """With `via`, it has its direct and indirect parts. With `times` alone, it is the effect by the last of them."""
    arguments = _without(query, "times", "rows")
    if query.times is not None and query.scale != "hazard_ratio":
        arguments.setdefault("at", max(np.atleast_1d(query.times).tolist()))
    if query.via is None:
        return run.effect(site=site, **arguments)
    parts = run.mediation(site=site, **arguments)
    return replace(parts.total, parts={"direct": parts.direct, "indirect": parts.indirect})


def tables_of(run: Run, query: Query) -> dict[str, pd.DataFrame]:
    """By file name, those that the query asks for beside its effect."""
    tables = {}
    if query.times is not None:
        tables[TABLES["times"]] = run.survival(**_without(query, "scale", "at", "via", "rows", "instrument"))
    if query.rows is not None:
        own = _without(query, "given", "population", "outcome_range", "via", "times", "instrument")
        tables[TABLES["rows"]] = run.individual_effects(**own)
    return tables


def _without(query: Query, *keys: str) -> Config:
    return {name: value for name, value in query.arguments.items() if name not in keys}
