"""A trained run, as users hold it."""

import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd

from fedcm_lightning.errors import FedcmWarning, QueryError
from fedcm_lightning.queries import effects, pictures, questions, sampling
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.settings import Config
from fedcm_lightning.threads import one_thread
from fedcm_lightning.training import storage
from fedcm_lightning.training.folder import claim
from fedcm_lightning.training.simulation import Trained

MOST_CELLS = 10**9


class Run:
    """Each site's deep causal model. Wherever `site` is None, the sites are mixed by row count."""

    def __init__(self, trained: Trained, config: Config, notes: Sequence[str]) -> None:
        self._trained, self._config, self._notes = trained, config, list(notes)

    def __repr__(self) -> str:
        return f"Run(sites={self.sites}, columns={list(self._trained.study.schema)})"

    @property
    def sites(self) -> list[str]:
        return list(self._trained.sites)

    @property
    def types(self) -> dict[str, str]:
        """Each column's agreed type."""
        return {name: column.describe() for name, column in self._trained.study.schema.items()}

    @property
    def warnings(self) -> list[str]:
        """What the check of the tables and the diagnostics found."""
        return list(self._notes)

    @one_thread()
    def sample(
        self, n: int = 1000, do: Mapping[str, Any] | None = None, site: str | None = None, seed: int | None = None
    ) -> pd.DataFrame:
        """`n` generated rows under the interventions `do`, in the user's own labels and units.

        A picture is an array of bytes: (size, size) if grey, and otherwise (size, size, 3).
        """
        trained = self._part(site)
        schema, most = trained.study.schema, MOST_CELLS // len(trained.study.schema)
        if not isinstance(n, Integral) or not 0 <= n <= most:
            raise QueryError(f"The number of samples must be a whole number from 0 to {most:,}, not {n!r}.")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise QueryError(f"seed must be a whole number from 0 up, not {seed!r}.")
        encoded = questions.encode_setting(trained.study, pictures.as_kinds(trained, do), "do")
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

        `values` defaults to a binary treatment's two levels; several treatments take two tuples. `level` asks for the
        probability of one level of the outcome. Bounds on a continuous outcome need its `outcome_range`.
        """
        trained = self._part(site)
        study = trained.study
        settings = questions.contrast(study.schema, questions.treatment_names(study, treatment), values)
        asked = _ask(trained, settings, outcome, given, level, outcome_range)
        effect = effects.effect(trained, asked)
        notes = [*self._left_out(site), *pictures.question_warnings(trained, asked.question), *effect.warnings]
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
        """E[outcome | do(treatment = value), given] for each value: columns `value`, `estimate`, `low` and `high`.

        `values` defaults to all levels, or to a grid within 1.5 standard deviations of a numeric treatment's mean.
        """
        trained = self._part(site)
        column = questions.column_of(trained.study, str(treatment))
        doses = (
            questions.default_doses(column) if values is None else list(values) if isinstance(values, Iterable) else []
        )
        if not doses:
            raise QueryError(f'values must list at least one value of "{column.name}".')
        asked = _ask(trained, [{column.name: dose} for dose in doses], outcome, given, level)
        table, notes = effects.curve(trained, asked)
        _warn([*self._left_out(site), *pictures.question_warnings(trained, asked.question), *notes])
        table.insert(0, "value", pd.Series(doses))
        return table

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the run folder. An existing run is replaced only with `overwrite`."""
        with claim(Path(path), overwrite):
            storage.write(self._trained, self._config, self._notes, Path(path))

    def _part(self, site: str | None) -> Trained:
        return self._trained if site is None else self._trained.site(str(site))

    def _left_out(self, site: str | None) -> list[str]:
        others = len(self._trained.study.sites) - len(self.sites)
        note = f"This folder holds {', '.join(self.sites)} alone: the answer leaves out the other sites' people."
        return [note] if others and site is None else []


def load(path: str | Path) -> Run:
    """Open a run folder, on the CPU."""
    return Run(*storage.read(Path(path)))


def _ask(
    trained: Trained, settings: Sequence[questions.Setting], outcome: str, given: Any, *how: Any
) -> questions.Asked:
    settings = [pictures.as_kinds(trained, each) for each in settings]
    return questions.ask(trained.study, settings, str(outcome), pictures.as_kinds(trained, given), *how)


def _warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, FedcmWarning, stacklevel=4)
