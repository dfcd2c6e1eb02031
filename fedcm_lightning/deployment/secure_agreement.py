"""Under secure aggregation one site works out the agreement, by the study's own code, from the sealed summaries."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedcm_lightning import errors, planning
from fedcm_lightning.config.logs import captured
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.data.sources import configured_graph
from fedcm_lightning.deployment.messages import Message, joined
from fedcm_lightning.deployment.task import heard
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import BySite, Statistic, Sums, Tallied
from fedcm_lightning.privacy.secure import require_hideable
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.study import Study

if TYPE_CHECKING:
    from fedcm_lightning.deployment.site_gate import SiteGate

log = logging.getLogger(__name__)

Groups = Sequence[Sequence[Message]]  # for each statistic: each site's description, or what a site opened of it


class _NotAskedError(Exception):
    pass


class _Answered(Batched):
    """The sites, as far as they have answered. The study runs again for each statistic that it finds missing."""

    def __init__(self, settings: Settings, groups: Groups) -> None:
        self.settings, self.groups = settings, {opened[0].body["subject"]: opened for opened in groups}

    def by_site(self, statistic: Statistic) -> BySite:
        opened = self._opened(statistic, "by_site")
        for each in opened:
            statistic.vet(each.body["body"])
        return joined({each.body["site"]: Message(each.kind, each.body["body"], each.tensors) for each in opened})

    def total(self, statistic: Statistic) -> Sums:
        return total_of(self._opened(statistic, "total"))

    def tally(self, statistic: Statistic) -> dict[str, Tallied]:
        (opened,) = self._opened(statistic, "tally")
        return {name: Tallied(dict(counts), others) for name, (counts, others) in opened.body["body"].items()}

    def _opened(self, statistic: Statistic, form: str) -> Sequence[Message]:
        request = [statistic.name, statistic.model_dump(mode="json")]
        if (opened := self.groups.get(digest(request))) is None:
            raise _NotAskedError([form, *request])
        return opened


def total_of(opened: Sequence[Message]) -> Sums:
    steps = {each.body["step"]: each.tensors for each in opened}
    pools = steps.pop("pool", {})
    return {name: each + pools.get(name, 0.0) for name, each in steps.popitem()[1].items()}


def agree(gate: SiteGate, launched: Config | None, groups: Groups, fewest: int) -> dict[str, Any]:
    """What the coordinator is told: the statistic that is `needed` next, a `mistake`, or what is `agreed`.

    What compares the sites' summaries is told only of sites whose policies send checks.
    """
    settings = gate.settings.model_copy(update={"query": heard(launched) or Query()})
    silent = {each.body["site"] for opened in groups for each in opened if not each.body.get("comparable", True)}
    graph = configured_graph(settings)
    where = f'It names single sites, so it is only on the console of "{gate.site}".'
    try:
        with captured(planning.__name__) as said:  # nothing else in the site's log may leave
            agreement, notes = Study(_Answered(settings, groups), settings, graph).settle()
        require_hideable(settings, agreement, fewest)
    except _NotAskedError as missing:
        return {"needed": missing.args[0]}
    except errors.FedcmError as error:
        log.error("Error: %s", error)
        told = not (silent and isinstance(error, errors.DataError))
        return {"mistake": [type(error).__name__, str(error) if told else f"The sites' tables disagree. {where}"]}
    if kept := [each for each in notes if not silent.isdisjoint(each.sites)]:
        log.warning("\n".join(f"Warning: {each}" for each in kept))
        columns = [name for each in kept for name in each.variables]
        about = f" in {errors.some(columns)}" * bool(columns)
        text = f"The check of the sites' tables found something amiss{about}, which can bias the answers. {where}"
        notes = [*(each for each in notes if each not in kept), Finding("tables_disagree", text, columns)]
    return {
        "agreed": Agreed.on(agreement).model_dump(mode="json"),
        "notes": [each.to_dict() for each in notes],
        "said": [str(agreement.schema)] if silent else said,
    }
