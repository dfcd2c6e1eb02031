"""A trained run, as users hold it."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch

from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.diagnostics import subgroups
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands import questions
from fedcm_lightning.estimands.results import Effect, Mediation
from fedcm_lightning.estimands.rows import read_rows
from fedcm_lightning.findings import Finding
from fedcm_lightning.queries import counterfactuals, effects, individuals, pictures, sampling, vectors
from fedcm_lightning.queries.dispatch import Answering, Sites, warn
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.queries.medians import medians
from fedcm_lightning.queries.stated_groups import stated_groups
from fedcm_lightning.storage.folder import claim
from fedcm_lightning.storage.format import write
from fedcm_lightning.tables.representation import sources
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.visits import edges_across

MOST_CELLS = 10**9


class Run(Answering):
    """Each site's deep causal model. Wherever `site` is None, the sites are mixed by row count."""

    def __repr__(self) -> str:
        return f"Run(sites={self.sites}, columns={list(self._agreement.schema)})"

    @property
    def sites(self) -> list[str]:
        return list(self._sites)

    @property
    def types(self) -> dict[str, str]:
        """Each column's agreed type."""
        schema = self._agreement.schema
        wide = {each.of: each.described for each in schema.scores.values() if each.of not in schema}
        return {name: wide.get(name) or schema[name].describe() for name in sources(schema, schema)}

    @property
    def warnings(self) -> list[Finding]:
        """What the check of the tables and the diagnostics found."""
        return list(self._notes)

    def to(self, device: "str | torch.device") -> Self:
        """Work out effects and samples on `device` from now on. A run starts on the one that it was trained on."""
        try:
            found = torch.zeros(0, dtype=torch.float64, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise QueryError(f"The device {device} can't be used: {str(error).splitlines()[0]}") from error
        if hasattr(self, "_trained"):
            self._trained = self._trained if found == self._trained.device else replace(self._trained, device=found)
        elif found.type != "cpu":
            raise QueryError("The sites of a launched study answer on their own machines, so it takes no device.")
        return self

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
            A vector is an array of numbers.
        """
        trained = self._part(site)
        self._require_one_row_each("samples")
        schema, most = trained.agreement.schema, MOST_CELLS // len(trained.agreement.schema)
        if not isinstance(n, Integral) or not 0 <= n <= most:
            raise QueryError(f"The number of samples must be a whole number from 0 to {most:,}, not {n!r}.")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise QueryError(f"seed must be a whole number from 0 up, not {seed!r}.")
        encoded = questions.encode_setting(trained.agreement, pictures.as_kinds(trained, do), "do")
        warn(sampling.sampling_warnings(trained, encoded))
        if wide := [name for name in sources(schema, schema.scores) if name not in (*schema, *vectors.drawn(schema))]:
            warn([f"Samples leave out {some(wide)}: no text, set of codes or picture without kinds is generated."])
        undrawn = [] if trained.settings.images.generator.rounds else [*schema.images]
        warn([f"Samples leave out {some(undrawn)}, since images.generator.rounds was 0."] * bool(undrawn))
        seed = secrets.randbits(63) if seed is None else int(seed)
        if schema.images and not undrawn:
            values, cells = pictures.sample(trained, int(n), do or {}, encoded, seed)
        else:
            values, cells = sampling.sample(trained, int(n), encoded, seed), {}
        table = schema.decode(values).drop(columns=undrawn).assign(**cells, **vectors.sample(schema, values, seed))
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
                may be a rule, such as `{"if": {"cd4": {"max": 200}}, "then": 1, "else": 0}`. In a long table it holds
                in every period, and may also be `{"value": 1, "grace": 2}` or `{"shift": 0.5}`.
            given: The subgroup that the answer is for: by variable, a value, a list, or a range with "min" and "max".
                Naming the treatment gives the effect among those who had that value of it.
            level: The level of a categorical outcome whose probability is meant.
            site: The site, or the sites, whose people the answer is for.
            outcome_range: The lowest and the highest value that a continuous outcome could take, for bounds.
            scale: "difference", "ratio" or "odds_ratio"; for a time to an event also "rmst" or "hazard_ratio".
            at: For a time to an event, the time by which it has happened. In a long table, the end of a period.
            cause: Among competing causes, the one that is meant. The default is any.
            population: A table with the covariates of other people, whom the answer is then for.
            instrument: A variable that moves the treatment; the answer is for those whom it moves.
        """
        options = {"scale": scale, "at": at, "cause": cause, "population": population, "instrument": instrument}
        request = self._ask(
            site, treatment, outcome, values, given=given, level=level, outcome_range=outcome_range, **options
        )
        with self._federation(Inquiry.of(request)) as federation:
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
        with self._federation(Inquiry.of(request)) as federation:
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
        self._require_one_row_each("individual effects")
        request = self._ask(site, treatment, outcome, values, **options)
        frame, encoded = read_rows(self._agreement, rows, "rows")
        with self._federation(Inquiry.of(request, len(frame))) as federation:
            table, notes = individuals.individual_effects(self._among(federation, site), request, encoded)
        warn(notes)
        return table.set_axis(frame.index)

    @one_thread()
    def effect_modifiers(
        self, treatment: str, outcome: str, values: Any = None, site: Sites = None, **options: Any
    ) -> pd.DataFrame:
        """The difference that a treatment makes in the groups of each covariate, the clearest modifier first.

        Args:
            treatment: A discrete variable whose effect is found by adjustment.
            outcome: The variable whose mean is compared.
            values: Before and after.
            site: The site, or the sites, whose people the answer is for.
            options: `level`, `at` and `cause`, as for `effect`.

        Returns:
            The columns `covariate`, `group`, `rows`, `estimate`, `low`, `high` and `p_value`, which is that of the
            covariate's groups having one effect. Among many covariates, some have a small one by chance.
        """
        if stray := options.keys() - {"level", "at", "cause"}:
            raise QueryError(f"effect_modifiers takes no {some(stray)}.")
        request = self._ask(site, treatment, outcome, values, **options)
        with self._federation(Inquiry.of(request)) as everyone:
            federation = self._among(everyone, site)
            found = effects.adjusted(federation, request)
            if found is None or found.influence is None:
                raise QueryError("Modifiers need a doubly robust effect by adjustment. Compare subgroups with given=.")
            return subgroups.subgroups(federation, found, found.influence)

    def subgroups(self, treatment: Any, outcome: str, by: Any, values: Any = None, **options: Any) -> pd.DataFrame:
        """The effect in subgroups that you state, on any scale, with a test of interaction.

        Args:
            treatment: A variable, or several.
            outcome: The variable whose mean is compared.
            by: A covariate with labels, or a list. Numbers need the values that cut them: `{"sex": None, "age": [65]}`.
            values: Before and after.
            options: The other arguments of `effect`.

        Returns:
            The columns `covariate`, `group`, `estimate`, `low`, `high`, `p_value` and `p_interaction`, which is that of
            the covariate's groups having one effect on this scale.
        """
        given = options.pop("given", None)
        return stated_groups(
            self._agreement, by, given, lambda own: self.effect(treatment, outcome, values, own, **options)
        )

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
        self._require_one_row_each("counterfactuals")
        frame, encoded = read_rows(self._agreement, rows, "rows")
        if not (setting := questions.encode_setting(self._agreement, do, "do")):
            raise QueryError("do must set at least one variable, as in {X: 1}.")
        with self._federation(Inquiry(do=setting, rows=len(frame))) as federation:
            table, notes = counterfactuals.counterfactual(
                self._among(federation, site), frame, encoded, setting, details
            )
        warn(notes)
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
        if times is None:
            column = questions.column_of(self._agreement, str(outcome))
            times = (
                edges_across(self._agreement.schema, column.name)[1:]
                if column.kind == "survival" or period_of(self._agreement.schema)
                else [1]
            )
        table = self._curve(treatment, outcome, values, site, times=times, **options)
        return table.rename(columns={"estimate": "risk"})

    def median_survival(self, treatment: Any, outcome: str, values: Any = None, **options: Any) -> pd.DataFrame:
        """The time by which half would have had the event, under each value of the treatment.

        Args:
            treatment: A variable, or several.
            outcome: A time to an event.
            values: As for `survival`.
            options: `site`, `given`, `cause` and `population`, as for `effect`.

        Returns:
            The columns `value`, `median`, `low` and `high`. A time that the follow-up doesn't reach is NaN.
        """
        curves = self.survival(treatment, outcome, None, values, **options)
        edges = edges_across(self._agreement.schema, questions.column_of(self._agreement, str(outcome)).name)
        return medians(curves, edges[0], len(edges) - 1)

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
            write(self._trained, self._config, self._notes, Path(path))
