"""Under secure aggregation one site works out the agreement, by the study's own code, from the sealed summaries."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedcm_lightning.agreement import Agreement, SiteCounts
from fedcm_lightning.deployment.messages import Message, joined
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.errors import ConfigError, GraphError, QueryError, some
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed, Decision
from fedcm_lightning.federation.statistic import BySite, Statistic
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.privacy.secure import require_hideable
from fedcm_lightning.recording import digest
from fedcm_lightning.settings import Config, Query
from fedcm_lightning.study import Study

Replies = Mapping[str, Mapping[str, Message]]  # by the digest of the request, then by site


class _NotAskedError(Exception):
    pass


class _Answered(Batched):
    """The sites, as far as they have answered. The study runs again for each statistic that it finds missing."""

    def __init__(self, part: Participation, replies: Replies) -> None:
        self.settings, self.replies = part.settings, replies
        self.sites = tuple(next(iter(replies.values()), ()))

    def announce(self, decision: Decision) -> None:
        pass

    def by_site(self, statistic: Statistic) -> BySite:
        request = [statistic.name, statistic.model_dump(mode="json")]
        if (replies := self.replies.get(digest(request))) is None:
            raise _NotAskedError(request)
        for each in replies.values():
            statistic.vet(each.body)
        return joined(replies)


def agree(part: Participation, asked: Config, replies: Replies, fewest: int) -> dict[str, Any]:
    """What the coordinator is told: the statistic that is `needed` next, a mistake of its own, or what is `agreed`."""
    if {"population", "rows"} & asked["query"].keys():  # they name files, which a site never opens for a study
        return {"mistake": "A private study under secure aggregation takes no query.population or query.rows."}
    graph = asked["graph"]
    settings = part.settings.model_copy(update={"anchored": asked["anchored"], "query": Query(**asked["query"])})
    study = Study(_Answered(part, replies), settings, PartialGraph.parse(graph) if graph else None, lambda text: None)
    try:
        require_hideable(settings, agreement := study.agree(), fewest)
    except _NotAskedError as missing:
        return {"needed": missing.args[0]}
    except (ConfigError, GraphError, QueryError) as error:
        return {"mistake": str(error)}
    naming = re.compile("|".join(rf"(?<!\w){re.escape(site)}(?!\w)" for site in agreement.sites))
    notes, kept = ([each for each in study.notes if bool(naming.search(each)) == named] for named in (False, True))
    if kept:
        part.say("\n".join(f"Warning: {each}" for each in kept))
        columns = [name for name in agreement.schema if any(name in each for each in kept)]
        notes.append(
            f"The check of the sites' tables found something amiss{f' in {some(columns)}' if columns else ''}, which "
            f'can bias the answers. It names single sites, so it is only on the console of "{part.site}".'
        )
    return {"agreed": Agreed.on(_with_pooled_gaps(agreement)).model_dump(mode="json"), "notes": notes}


def _with_pooled_gaps(agreement: Agreement) -> Agreement:
    """Each site that records a column is said to miss the same share of its cells."""

    def observed(site: SiteCounts, name: str) -> int:
        recording = [each for each in agreement.sites.values() if each.observed[name]]
        cells, rows = sum(each.observed[name] for each in recording), sum(each.rows for each in recording)
        return site.observed[name] and max(1, site.rows * cells // rows)

    sites = {
        label: replace(site, observed={name: observed(site, name) for name in site.observed})
        for label, site in agreement.sites.items()
    }
    return replace(agreement, sites=sites)
