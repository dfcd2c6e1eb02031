"""The way from a user's question to the sites that answer it, and back with its warnings."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Query
from fedcm_lightning.diagnostics.questions import bearing_on
from fedcm_lightning.errors import FedcmWarning, QueryError, closest, some
from fedcm_lightning.estimands import questions
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.findings import Finding
from fedcm_lightning.queries import effects, pictures
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.training.trained import Trained

Sites = str | Sequence[str] | None


class Answering:
    """What all of a run's questions have in common."""

    def __init__(self, trained: Trained, config: Config, notes: Sequence[Finding]) -> None:
        self._trained, self._config, self._notes = trained, config, list(notes)
        self._agreement, self._history, self._sites = trained.agreement, trained.history, trained.sites

    def _part(self, site: str | None) -> Trained:
        return self._trained if site is None else self._trained.site(str(site))

    def _federation(self, inquiry: Inquiry | None) -> AbstractContextManager[Federation]:
        """The sites that answer this question; without one, those that send the checks."""
        return nullcontext(Batched.of(self._trained))

    def _among(self, federation: Federation, site: Sites) -> Federation:
        names = (
            federation.sites if site is None else [*map(str, site)] if isinstance(site, list | tuple) else [str(site)]
        )
        for name in (each for each in names if each not in federation.sites):
            known = f"It has: {', '.join(federation.sites)}."
            raise QueryError(f'The run has no site "{name}" that answers{closest(name, federation.sites)}. {known}')
        if not names:
            raise QueryError("site must name at least one site.")
        return federation.among([each for each in federation.sites if each in names])

    def _require_one_row_each(self, what: str) -> None:
        if period_of(self._agreement.schema):
            raise QueryError(f"A long table answers effects of plans and curves of risk. It gives no {what}.")

    def _as_kinds(self, site: Sites, setting: Any) -> Any:
        part = site if isinstance(site, str) else None
        return pictures.as_kinds(self._part(part), setting) if self._agreement.schema.images else setting

    def _ask(
        self, site: Sites, treatment: Any, outcome: str, values: Any, settings: Any = None, **options: Any
    ) -> questions.Estimand:
        if stray := options.keys() - Query.model_fields.keys():
            raise QueryError(f"No question takes {some(stray)}{closest(min(stray), Query.model_fields)}.")
        options["given"] = self._as_kinds(site, options.get("given"))
        query = Query.model_construct(treatment=treatment, outcome=str(outcome), values=values, **options)
        settings = [self._as_kinds(site, each) for each in settings or questions.compared(self._agreement, query)]
        return questions.ask(self._agreement, settings, query)

    def _curve(self, treatment: Any, outcome: str, values: Any, site: Sites, **options: Any) -> pd.DataFrame:
        if stray := options.keys() & {"scale", "instrument", "via", "rows", "outcome_range"}:
            raise QueryError(f"A curve takes no {some(stray)}.")
        names = questions.treatment_names(self._agreement, treatment)
        default = questions.default_doses(self._agreement.schema[names[0]]) if not names[1:] else []
        if not (doses := default if values is None else list(values) if isinstance(values, Iterable) else []):
            raise QueryError(f"values must list at least one value of {some(names)}.")
        settings = [questions.contrast(self._agreement.schema, names, [dose, dose])[0] for dose in doses]
        estimand = self._ask(site, treatment, outcome, None, settings, **options)
        with self._federation(Inquiry.of(estimand)) as federation:
            table, notes = effects.curve(self._among(federation, site), estimand)
            warn(
                [*self._left_out(federation, site), *pictures.question_warnings(federation, estimand), *notes],
                5,
            )
        if "times" in options:
            table.insert(0, "time", list(estimand.times) * len(doses))
        table.insert(0, "value", pd.Series([dose for dose in doses for _ in range(len(table) // len(doses))]))
        return table

    def _with_warnings(
        self, federation: Federation, site: Sites, estimand: questions.Estimand, effect: Effect
    ) -> Effect:
        notes = [
            *self._left_out(federation, site),
            *pictures.question_warnings(federation, estimand),
            *effect.warnings,
        ]
        warn(notes, 5)
        notes += bearing_on(self._agreement, estimand, self._notes)
        answered_by = self._agreement, self._among(federation, site).sites
        return replace(effect, warnings=tuple(notes), _estimand=estimand, _answered_by=answered_by)

    def _left_out(self, federation: Federation, site: Sites) -> list[Finding]:
        note = Finding(
            "sites_left_out",
            f"This folder holds {', '.join(self._sites)} alone: the answer leaves out the other sites' people.",
        )
        return [note] if len(federation.sites) < len(self._agreement.sites) and site is None else []


def warn(notes: Iterable[str], depth: int = 4) -> None:
    for note in notes:
        warnings.warn(note, FedcmWarning, stacklevel=depth)
