"""Reading a site's table for a study, such that the study's declarations neither pick its rows nor probe its cells."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.sources import causes_in
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.probes import require_no_probe
from fedcm_lightning.deployment.state import write
from fedcm_lightning.findings import Finding
from fedcm_lightning.privacy.reading import conform, part_types
from fedcm_lightning.tables import TableSettings
from fedcm_lightning.tables.cleaning import reading_notes
from fedcm_lightning.tables.columns import MARK
from fedcm_lightning.tables.declared import entry_for
from fedcm_lightning.tables.design import assemble, columns_to_read, for_protocol, plain_types, types_to_read
from fedcm_lightning.tables.gathering import gathered
from fedcm_lightning.tables.layout import read_table, select
from fedcm_lightning.tables.readers.databases import read_database
from fedcm_lightning.tables.settings import validate
from fedcm_lightning.tables.sites import clean_sites


def read(
    site: str, policy: Policy, settings: Settings, columns: Sequence[str] | None, pinned: Path
) -> tuple[pd.DataFrame, list[Finding]]:
    """Those of the study's `columns` that the table has, and what reading them did. None is all that may be read.

    A database's rows are `pinned` in that file when the study first reads them, so that it never sees two versions.
    """
    dataset, own = settings.dataset, TableSettings(**policy.reading)
    validate(own)
    allowed = None if policy.columns == "all" else [*policy.columns, *([dataset.person] if dataset.person else [])]
    if database := policy.dataset.get("database"):
        if not pinned.exists():
            write(pinned, read_database(database, policy.dataset["query"]).to_parquet(index=False))
        raw = replace(read_table(pinned, own, allowed), origin="dataset.query")
    else:
        raw = read_table(Path(str(own.path)), own, allowed)  # a study's names could make another row the header
    wanted = columns_to_read(dataset, columns) or allowed
    whole, raw = raw.cells, gathered(raw, replace(own, types=dataset.types), wanted or (), allowed)
    chosen = select(raw, own, wanted)
    types = plain_types(part_types(dataset.types)) if settings.private else types_to_read(dataset)
    if settings.private:
        table, notes = conform(chosen, replace(own, types=types))
    else:
        present = list(chosen.cells.columns) or list(wanted or ())
        declared = {name: entry for name in present if (entry := entry_for(name, types)) is not None}
        reading = for_protocol(replace(own, types=declared, cluster=dataset.cluster, lenient=True), dataset, columns)
        (table,) = clean_sites({site: raw}, reading, present).values()
        table = table.assign(**{MARK: _marks(whole)})
        require_no_probe(site, table, dataset, policy.smallest_count)
    table = assemble(site, table, settings, columns, causes_in(settings), policy.smallest_count)
    return table, [each.at(site) for each in (notes if settings.private else reading_notes({site: table}))]


def _marks(cells: pd.DataFrame) -> np.ndarray:
    """From all of a row's cells, so that it keeps its mark when others are added or sorted. Equal rows are numbered."""
    plain = pd.DataFrame(
        {at: each if each.dtype.kind in "fiub" else each.astype(str) for at, (_, each) in enumerate(cells.items())}
    )
    hashes = pd.util.hash_pandas_object(plain.reset_index(drop=True), index=False)
    return (hashes + hashes.groupby(hashes).cumcount().astype(np.uint64)).to_numpy().view(np.int64)
