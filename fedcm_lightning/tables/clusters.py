"""Whether clusters with the same number at two sites are one cluster, or the numbers start again at each site."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.sketches import hashed, sketch
from fedcm_lightning.tables.summary import SiteSummary

MANY_CLUSTERS = 50  # merging more than these widens an interval by a few percent at most
FEW_CLUSTERS = 10  # fewer can't fill the folds
_LOW, SOME_LOW = 5, 1  # a site with too few people says only that its numbers are at most 5, as a last number of 1
_NUMBERED = re.compile(r"(\D*)(\d{1,9})(?:\.0)?|()([a-z])")


def cluster_traces(clusters: pd.Series, table: pd.DataFrame, people: People, key: str) -> dict[str, Any]:
    """The fields of a site's summary that say how its clusters are numbered, if they count up from the start.

    A column that is constant within each cluster tells clusters apart, so its pairs of number and value are sketched.
    """
    codes, labels = pd.factorize(clusters)
    found = [_NUMBERED.fullmatch(each) for each in labels]
    if not all(found) or len({each[1] for each in found if each}) > 1:
        return {}
    numbers = [int(each[2]) if each[2] else ord(each[4]) - ord("a") + 1 for each in found if each]
    if not people.are_enough:
        return {"last_cluster": SOME_LOW} if max(numbers) <= _LOW else {}
    last, count = max(*numbers, people.fewest, SOME_LOW + 1), len(numbers)
    if count < 2 or min(numbers) > 1 or max(numbers) > 1.25 * count:
        return {}
    sketches, first = {}, np.unique(codes, return_index=True)[1]
    if count >= last and len(codes) >= 2 * count:
        for name, cells in table.items():
            values = hashed(cells, f"{key} {name}")
            unusual = count - np.unique(values[first], return_counts=True)[1].max()
            if (values == values[first][codes]).all() and unusual >= people.fewest:
                items = pd.util.hash_array(values[first] + hashed(pd.Series(labels), key))
                sketches[str(name)] = sketch(items, count // max(2, people.fewest))
    return {"last_cluster": last, "cluster_sketches": sketches}


def are_nested(summaries: Mapping[str, SiteSummary], column: str) -> tuple[bool, list[Finding]]:
    """Merging different clusters only widens an interval, so they are taken apart only on evidence."""
    numbered = {site: each for site, each in summaries.items() if each.last_cluster}
    clear = sum(each.last_cluster > SOME_LOW for each in numbered.values())
    if len(numbered) < 2 or (clear < 2 and 2 * len(numbered) <= len(summaries)):  # the first few of one numbering
        return False, []
    first: dict[tuple[int, str], list[int]] = {}
    differing = []  # shares of the clusters
    for each in numbered.values():
        for name, own in each.cluster_sketches.items():
            if (other := first.setdefault((each.last_cluster, name), own)) is not own and len(other) == len(own):
                differing.append(np.square(np.subtract(own, other)).mean() / 2 / each.last_cluster)
    if differing and np.mean(np.array(differing) > 0.1) > 0.6:
        return True, []
    lasts = [each.last_cluster for each in numbered.values()]
    if max(lasts) >= MANY_CLUSTERS or (differing and not any(differing) and max(lasts) >= FEW_CLUSTERS):
        return False, []
    doubt = (
        f'The clusters in "{column}" seem to be numbered from the start at each of {listing(numbered)}. If equal '
        "numbers at two sites are different clusters, set dataset.nested=true. If they are one cluster, set "
        "dataset.nested=false."
    )
    recur = sum(each > SOME_LOW for each in lasts) > 1 or len(lasts) > _LOW + 1
    if recur and (max(lasts) < FEW_CLUSTERS or max(lasts) - min(lasts) > 1):
        raise DataError(doubt)
    return False, [
        Finding("cluster_numbers", f"{doubt} They are taken as one, which can widen intervals.", (), numbered)
    ]
