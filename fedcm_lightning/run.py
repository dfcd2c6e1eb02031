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

from fedcm_lightning.errors import FedcmWarning, QueryError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.queries import effects, pictures, questions, sampling
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.settings import Config
from fedcm_lightning.storage import format as storage
from fedcm_lightning.storage.folder import claim
from fedcm_lightning.threads import one_thread
from fedcm_lightning.training.trained import Trained

MOST_CELLS = 10**9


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
        site: str | None = None,
        outcome_range: Sequence[float] | None = None,
    ) -> Effect:
        """E[outcome | do(treatment = values[1]), given] - E[outcome | do(treatment = values[0]), given].

        Args:
            treatment: A variable, or several.
            outcome: The variable whose mean is compared.
            values: Before and after. The default is a binary treatment's two levels; several take two tuples.
            given: The subgroup that the answer is for.
            level: The level of a categorical outcome whose probability is meant.
            site: The site whose people the answer is for.
            outcome_range: The lowest and the highest value that a continuous outcome could take, for bounds.
        """
        agreement = self._agreement
        settings = questions.contrast(agreement.schema, questions.treatment_names(agreement, treatment), values)
        asked = self._ask(site, settings, outcome, given, level, outcome_range)
        with self._federation(site) as federation:
            effect = effects.effect(federation, asked)
            notes = [
                *self._left_out(federation, site),
                *pictures.question_warnings(federation, asked.question),
                *effect.warnings,
            ]
        _warn(notes)
        return replace(effect, warnings=(*notes, *self._notes))

    @one_thread()
    def dose_response(
        self,
        treatment: str,
        outcome: str,
        values: Iterable[Any] | None = None,
        given: Mapping[str, Any] | None = None,
        level: Any = None,
        site: str | None = None,
    ) -> pd.DataFrame:
        """E[outcome | do(treatment = value), given] for each value.

        Args:
            treatment: One variable.
            outcome: The variable whose mean is wanted.
            values: The default is all levels, or a grid within 1.5 standard deviations of a number's mean.
            given: The subgroup that the answer is for.
            level: The level of a categorical outcome whose probability is meant.
            site: The site whose people the answer is for.

        Returns:
            The columns `value`, `estimate`, `low` and `high`.
        """
        column = questions.column_of(self._agreement, str(treatment))
        doses = (
            questions.default_doses(column) if values is None else list(values) if isinstance(values, Iterable) else []
        )
        if not doses:
            raise QueryError(f'values must list at least one value of "{column.name}".')
        asked = self._ask(site, [{column.name: dose} for dose in doses], outcome, given, level)
        with self._federation(site) as federation:
            table, notes = effects.curve(federation, asked)
            _warn([*self._left_out(federation, site), *pictures.question_warnings(federation, asked.question), *notes])
        table.insert(0, "value", pd.Series(doses))
        return table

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

    def _as_kinds(self, site: str | None, setting: Any) -> Any:
        return pictures.as_kinds(self._part(site), setting) if self._agreement.schema.images else setting

    def _ask(
        self, site: str | None, settings: Sequence[questions.Setting], outcome: str, given: Any, *how: Any
    ) -> questions.Asked:
        settings = [self._as_kinds(site, each) for each in settings]
        return questions.ask(self._agreement, settings, str(outcome), self._as_kinds(site, given), *how)

    def _left_out(self, federation: Federation, site: str | None) -> list[str]:
        note = f"This folder holds {', '.join(self.sites)} alone: the answer leaves out the other sites' people."
        return [note] if len(federation.sites) < len(self._agreement.sites) and site is None else []


def _warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, FedcmWarning, stacklevel=4)
