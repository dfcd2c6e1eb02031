"""A derived column must not carry a few chosen people's cells out in a sum over everyone."""

import numpy as np
import pandas as pd

from fedcm_lightning.config.settings import Dataset
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.tables.labels import name_key
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.protocol import derivations, persons_in, value_of, with_derived

MOST_CARRIED = 0.9  # of a column's spread, by fewer people than the smallest count


def require_no_probe(site: str, table: pd.DataFrame, dataset: Dataset, fewest: int) -> None:
    """A column of stated labels is exempt unless another reads it, since the gate withholds rare labels."""
    if not dataset.derive or fewest == 1:
        return
    from sqlglot import exp  # slow to import

    who = persons_in(table, dataset)
    people = People(np.arange(len(table)) if who is None else pd.factorize(who, use_na_sentinel=False)[0], fewest)
    trees, table = derivations(dataset), with_derived(site, table, dataset)
    read = {name_key(each.name) for tree in trees.values() for each in tree.find_all(exp.Column)}
    tests = (exp.Predicate, exp.Connector, exp.Not)
    for name, tree in trees.items():
        results = [*(each.args["true"] for each in tree.args.get("ifs", ())), tree.args.get("default")]
        stated = isinstance(tree, exp.Case) and not any(each and each.find(exp.Column) for each in results)
        if (stated or isinstance(tree.unnest(), tests)) and name_key(name) not in read:
            continue
        conditions = (each for each in tree.walk() if isinstance(each, tests) and not isinstance(each, exp.Is))
        met = (value_of(each, table, site, "dataset.derive").fillna(False).to_numpy(bool) for each in conditions)
        if any(people[each].are_few or people[~each].are_few for each in met) or _is_carried(table[name], people):
            raise PolicyError(
                f'dataset.derive for "{name}" sets fewer than {fewest} of its people apart (`smallest_count`), whose '
                "cells would then show in the column's sums"
            )


def _is_carried(cells: pd.Series, people: People) -> bool:
    if cells.dtype.kind != "f" or people.count < 4 * people.fewest:
        return False
    squares = np.sort(np.bincount(people.numbers, np.square(cells - cells.median()).fillna(0.0)))
    return bool(squares[1 - people.fewest :].sum() > MOST_CARRIED * squares.sum())
