"""A trained run, as users hold it."""

import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd

from fedcm_lightning.errors import FedcmWarning, QueryError, closest, some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.queries import counterfactuals, doubts, effects, individuals, pictures, questions, review, sampling
from fedcm_lightning.queries.answers import Effect, Mediation
from fedcm_lightning.settings import Config, Query
from fedcm_lightning.storage import format as storage
from fedcm_lightning.storage.folder import claim
from fedcm_lightning.threads import one_thread
from fedcm_lightning.training.trained import Trained

MOST_CELLS = 10**9

Sites = str | Sequence[str] | None


class Run:
    """Each site's deep causal model. Wherever `site` is None, the sites are mixed by row count."""

    def __init__(self, trained: Trained, config: Config, notes: Sequence[str]) -> None:
        self._trained, self._config, self._notes = trained, config, list(notes)
        self._agreement, self._history, self._sites = trained.agreement, trained.history, trained.sites

    def __repr__(self) -> str:
        return f"Run(sites={self.sites}, columns={list(self._agreement.schema)})"

    @property
    def sites(self) -> list[str]:
        return list(self._sites)

    @property
    def types(self) -> dict[str, str]:
        """Each column's agreed type."""
        return {name: column.describe() for name, column in self._agreement.schema.items()}

    @property
    def warnings(self) -> list[str]:
        """What the check of the tables and the diagnostics found."""
        return list(self._notes)

    @one_thread()
    def sample(
        self, n: int = 1000, do: Mapping[str, Any] | None = None, site: str | None = None, seed: int | None = None
    ) -> pd.DataFrame:
        """Generated rows, in the user's own labels and units.

        Args:
            n: The number of rows.
            do: The value to set each of some variables to.
            site: The site whose model draws them.
            seed: The same seed gives the same rows.

        Returns:
            A column for each variable. A picture is an array of bytes: (size, size) if grey, or else (size, size, 3).
        """
        trained = self._part(site)
        schema, most = trained.agreement.schema, MOST_CELLS // len(trained.agreement.schema)
        if not isinstance(n, Integral) or not 0 <= n <= most:
            raise QueryError(f"The number of samples must be a whole number from 0 to {most:,}, not {n!r}.")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise QueryError(f"seed must be a whole number from 0 up, not {seed!r}.")
        encoded = questions.encode_setting(trained.agreement, pictures.as_kinds(trained, do), "do")
        _warn(sampling.sampling_warnings(trained, encoded))
        seed = secrets.randbits(63) if seed is None else int(seed)
        if schema.images:
            table = pictures.sample(trained, int(n), do or {}, encoded, seed)
        else:
            table = schema.decode(sampling.sample(trained, int(n), encoded, seed))
        for name, value in (do or {}).items():
            if schema[str(name)].kind == "continuous":  # as it was given, not rounded by its encoding
                table[str(name)] = pd.Series(float(value), table.index, table[str(name)].dtype)
        return table

    @one_thread()
    def effect(
        self,
        treatment: str | Sequence[str],
        outcome: str,
        values: Any = None,
        given: Mapping[str, Any] | None = None,
        level: Any = None,
        site: Sites = None,
        outcome_range: Sequence[float] | None = None,
        *,
        scale: str = "difference",
        at: float | None = None,
        cause: Any = None,
        population: Any = None,
        instrument: str | None = None,
    ) -> Effect:
        """The outcome's mean if the treatment were `values[1]`, against its mean if it were `values[0]`.

        Args:
            treatment: A variable, or several.
            outcome: The variable whose mean is compared.
            values: Before and after. The default is a binary treatment's two levels; several take two tuples. A value
                may be a rule, such as `{"if": {"cd4": {"max": 200}}, "then": 1, "else": 0}`.
            given: The subgroup that the answer is for: by variable, a value, a list, or a range with "min" and "max".
                Naming the treatment gives the effect among those who had that value of it.
            level: The level of a categorical outcome whose probability is meant.
            site: The site, or the sites, whose people the answer is for.
            outcome_range: The lowest and the highest value that a continuous outcome could take, for bounds.
            scale: "difference", "ratio" or "odds_ratio"; for a time to an event also "rmst" or "hazard_ratio".
            at: For a time to an event, the time by which it has happened.
            cause: Among competing causes, the one that is meant. The default is any.
            population: A table with the covariates of other people, whom the answer is then for.
            instrument: A variable that moves the treatment; the answer is for those whom it moves.
        """
        options = {"scale": scale, "at": at, "cause": cause, "population": population, "instrument": instrument}
        request = self._ask(
            site, treatment, outcome, values, given=given, level=level, outcome_range=outcome_range, **options
        )
        with self._federation() as federation:
            effect = effects.for_sites(federation, request, self._among(federation, site))
            return self._with_warnings(federation, site, request, effect)

    @one_thread()
    def mediation(
        self,
        treatment: str,
        outcome: str,
        via: str | Sequence[str],
        values: Any = None,
        site: Sites = None,
        **options: Any,
    ) -> Mediation:
        """The natural direct and indirect effects.

        Args:
            treatment: One variable.
            outcome: The variable whose mean is compared.
            via: The mediator, or several, which then count as one.
            values: Before and after.
            site: The site, or the sites, whose people the answer is for.
            options: `given`, `level`, `scale`, `at`, `cause` and `population`, as for `effect`.
        """
        request = self._ask(site, treatment, outcome, values, via=via, **options)
        with self._federation() as federation:
            parts = effects.mediation(self._among(federation, site), request)
            total = self._with_warnings(federation, site, request, parts.total)
        return Mediation(*(replace(each, warnings=total.warnings) for each in (parts.direct, parts.indirect, total)))

    @one_thread()
    def individual_effects(
        self,
        treatment: str | Sequence[str],
        outcome: str,
        rows: Any,
        values: Any = None,
        site: Sites = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The effect for people with the covariates of each row.

        Args:
            treatment: A variable, or several.
            outcome: The variable whose mean is compared.
            rows: A table, or its path. Columns that the treatment may change are not read.
            values: Before and after.
            site: The site, or the sites, at which these people are.
            options: `level`, `scale`, `at` and `cause`, as for `effect`.

        Returns:
            A line for each row, with the columns `estimate`, `low` and `high`.
        """
        if stray := options.keys() - {"level", "scale", "at", "cause"}:
            raise QueryError(f"individual_effects takes no {some(stray)}.")
        request = self._ask(site, treatment, outcome, values, **options)
        frame, encoded = questions.read_rows(self._agreement, rows, "rows")
        with self._federation() as federation:
            table, notes = individuals.individual_effects(self._among(federation, site), request, encoded)
        _warn(notes)
        return table.set_axis(frame.index)

    @one_thread()
    def effect_modifiers(self, treatment: str, outcome: str, values: Any = None, **options: Any) -> pd.DataFrame:
        """The difference that a treatment makes in the groups of each covariate, the clearest modifier first.

        Args:
            treatment: A discrete variable whose effect is found by adjustment.
            outcome: The variable whose mean is compared.
            values: Before and after.
            options: `level`, `at` and `cause`, as for `effect`.

        Returns:
            The columns `covariate`, `group`, `rows`, `estimate`, `low`, `high` and `p_value`, which is that of the
            covariate's groups having one effect. Among many covariates, some have a small one by chance.
        """
        if stray := options.keys() - {"level", "at", "cause"}:
            raise QueryError(f"effect_modifiers takes no {some(stray)}.")
        with self._federation() as federation:
            found = effects.adjusted(federation, self._ask(None, treatment, outcome, values, **options))
            if found is None or found.influence is None:
                raise QueryError("Modifiers need a doubly robust effect by adjustment. Compare subgroups with given=.")
            return review.subgroups(federation, found, found.influence)

    @one_thread()
    def counterfactual(
        self, rows: Any, do: Mapping[str, Any], site: Sites = None, details: bool = False
    ) -> pd.DataFrame:
        """What each row would have been, had some of its variables been set to other values.

        Args:
            rows: A table of what was observed, or its path. Cells may be missing.
            do: The value to set each of some variables to.
            site: The site, or the sites, that the rows may be from.
            details: Whether to add an interval for each number that changes, and the chance of each label.

        Returns:
            A line for each row, with each number's expected value and the likeliest of each column's labels.
        """
        frame, encoded = questions.read_rows(self._agreement, rows, "rows")
        if not (setting := questions.encode_setting(self._agreement, do, "do")):
            raise QueryError("do must set at least one variable, as in {X: 1}.")
        with self._federation() as federation:
            table, notes = counterfactuals.counterfactual(
                self._among(federation, site), frame, encoded, setting, details
            )
        _warn(notes)
        return table.assign(**{str(name): value for name, value in do.items()})

    @one_thread()
    def survival(
        self,
        treatment: str | Sequence[str],
        outcome: str,
        times: Any = None,
        values: Iterable[Any] | None = None,
        site: Sites = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The risk of an event by each time, under each value of the treatment.

        Args:
            treatment: A variable, or several.
            outcome: A time to an event.
            times: The default is the ends of the intervals that the sites agreed on.
            values: The default is all levels, or a grid within 1.5 standard deviations of a number's mean.
            site: The site, or the sites, whose people the answer is for.
            options: `given`, `cause` and `population`, as for `effect`.

        Returns:
            The columns `value`, `time`, `risk`, `low` and `high`.
        """
        times = (
            getattr(questions.column_of(self._agreement, str(outcome)), "edges", [0, 1])[1:] if times is None else times
        )
        return self._curve(treatment, outcome, values, site, times=times, **options).rename(
            columns={"estimate": "risk"}
        )

    @one_thread()
    def dose_response(
        self,
        treatment: str,
        outcome: str,
        values: Iterable[Any] | None = None,
        given: Mapping[str, Any] | None = None,
        level: Any = None,
        site: Sites = None,
        **options: Any,
    ) -> pd.DataFrame:
        """E[outcome | do(treatment = value), given] for each value.

        Args:
            treatment: One variable.
            outcome: The variable whose mean is wanted.
            values: The default is all levels, or a grid within 1.5 standard deviations of a number's mean.
            given: The subgroup that the answer is for.
            level: The level of a categorical outcome whose probability is meant.
            site: The site, or the sites, whose people the answer is for.
            options: `at`, `cause` and `population`, as for `effect`.

        Returns:
            The columns `value`, `estimate`, `low` and `high`.
        """
        return self._curve(treatment, outcome, values, site, given=given, level=level, **options)

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the run folder.

        Args:
            path: The folder.
            overwrite: Whether a run that it holds may be replaced.
        """
        with claim(Path(path), overwrite):
            storage.write(self._trained, self._config, self._notes, Path(path))

    def _part(self, site: str | None) -> Trained:
        return self._trained if site is None else self._trained.site(str(site))

    def _federation(self, site: str | None = None, consent: str = "answers") -> AbstractContextManager[Federation]:
        return nullcontext(Batched.of(self._part(site)))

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

    def _as_kinds(self, site: Sites, setting: Any) -> Any:
        part = site if isinstance(site, str) else None
        return pictures.as_kinds(self._part(part), setting) if self._agreement.schema.images else setting

    def _ask(
        self, site: Sites, treatment: Any, outcome: str, values: Any, settings: Any = None, **options: Any
    ) -> questions.Request:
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
        request = self._ask(site, treatment, outcome, None, settings, **options)
        with self._federation() as federation:
            table, notes = effects.curve(self._among(federation, site), request)
            _warn(
                [*self._left_out(federation, site), *pictures.question_warnings(federation, request.question), *notes],
                5,
            )
        if "times" in options:
            table.insert(0, "time", list(request.times) * len(doses))
        table.insert(0, "value", pd.Series([dose for dose in doses for _ in range(len(table) // len(doses))]))
        return table

    def _with_warnings(self, federation: Federation, site: Sites, request: questions.Request, effect: Effect) -> Effect:
        notes = [
            *self._left_out(federation, site),
            *pictures.question_warnings(federation, request.question),
            *effect.warnings,
        ]
        _warn(notes, 5)
        return replace(effect, warnings=(*notes, *doubts.bearing_on(self._agreement, request, self._notes)))

    def _left_out(self, federation: Federation, site: Sites) -> list[str]:
        note = f"This folder holds {', '.join(self.sites)} alone: the answer leaves out the other sites' people."
        return [note] if len(federation.sites) < len(self._agreement.sites) and site is None else []


def _warn(notes: Iterable[str], depth: int = 4) -> None:
    for note in notes:
        warnings.warn(note, FedcmWarning, stacklevel=depth)
