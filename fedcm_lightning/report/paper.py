"""A study's tables, figures and methods, each as an object and as a file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.figure import Figure

from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.diagnostics.cohort import attrition
from fedcm_lightning.errors import ConfigError, QueryError
from fedcm_lightning.estimands.results import SCALES, Effect
from fedcm_lightning.findings import released
from fedcm_lightning.report import style, tables
from fedcm_lightning.report.content import Picture
from fedcm_lightning.report.effect_sections import effect_sections
from fedcm_lightning.report.forest import Line, forest
from fedcm_lightning.report.methods import methods
from fedcm_lightning.report.review import Review
from fedcm_lightning.report.sections import graph_section
from fedcm_lightning.tables import write_table

if TYPE_CHECKING:
    from fedcm_lightning.run.run import Run

_FIGURES = {"effect": "sites", "diagnostics": "negative_controls", "subgroups": "modifiers"}  # by their sections


@dataclass(frozen=True)
class Manuscript:
    """What a paper needs about one effect. It rests on the sites' sums alone.

    Attributes:
        tables: DataFrames, by name.
        figures: Matplotlib figures, by name.
        methods: A paragraph that says what was done.
    """

    tables: dict[str, pd.DataFrame]
    figures: dict[str, Figure]
    methods: str

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write each table as CSV, each figure as PDF and PNG, and `methods.txt`.

        Args:
            folder: Where they go.
            overwrite: Whether files of the same names may be replaced.
        """
        drawn = {Path(folder, f"{name}.{kind}"): each for name, each in self.figures.items() for kind in ("pdf", "png")}
        written = {Path(folder, f"{name}.csv"): each for name, each in self.tables.items()}
        text = Path(folder, "methods.txt")
        for path in (each for each in (*written, *drawn, text) if each.exists() and not overwrite):
            raise ConfigError(f"{path} already exists. Choose another folder, or replace it with overwrite=True.")
        for path, table in written.items():
            write_table(table, path)
        with style.styled():
            for path, figure in drawn.items():
                figure.savefig(path, dpi=300, bbox_inches="tight")
        text.write_text(self.methods + "\n", encoding="utf-8")


@one_thread()
def manuscript(run: Run, effect: Effect, subgroups: pd.DataFrame | None = None) -> Manuscript:
    """The tables, figures and methods of a paper about an effect.

    Args:
        run: The run that gave the effect.
        effect: What `run.effect` returned.
        subgroups: What `run.subgroups` returned for the same question, to be drawn too.
    """
    if not isinstance(effect, Effect):
        raise QueryError("A manuscript is about one effect. Give it what run.effect returned.")
    if subgroups is not None and (scale := subgroups.attrs.get("scale", effect.scale)) != effect.scale:
        raise QueryError(f'The subgroups have scale="{scale}", and the effect "{effect.scale}". Ask both on one scale.')
    if (review := Review.of(run, effect)).gap:
        raise QueryError(review.gap)
    with run._federation(None) as federation:
        settings, agreement, removed = federation.settings, run._agreement, attrition(federation)
    notes = released([*run.warnings, *effect.warnings])
    found = {
        "attrition": removed and tables.attrition(removed, settings.dataset),
        "characteristics": review.cohort and tables.characteristics(review, settings.dataset),
        "cohort": review.cohort and tables.cohort(review, settings.dataset),
        "results": tables.results(effect),
        "sites": tables.estimates(effect.evidence, "site"),
        "survival": review.curves and tables.risks(review),
        "median_survival": review.curves and tables.medians(review),
        "subgroups": subgroups,
        "balance": review.compared and review.compared.balance,
        "negative_controls": tables.estimates(effect.controls, "outcome"),
        "diagnostics": tables.diagnostics(review),
        "warnings": pd.DataFrame({"warning": [*map(str, notes)]}),
    }
    with style.styled():
        figures = {
            _FIGURES.get(section.key, section.key): block.figure
            for section in (*effect_sections(agreement, settings, review, "effect"), graph_section(agreement))
            for block in section.blocks
            if isinstance(block, Picture)
        }
        if subgroups is not None:
            lines = [
                Line(f"{each.covariate}: {each.group}", Effect("", each.estimate, (each.low, each.high), True))
                for each in subgroups.dropna(subset="low").itertuples()
            ]
            axis, ratio = SCALES.get(effect.scale, effect.scale), effect.scale.endswith("ratio")
            figures["subgroups"] = forest([Line("overall", effect, overall=True), *lines], axis, ratio)
    kept = {name: each for name, each in found.items() if each is not None and (len(each) or name == "warnings")}
    return Manuscript(kept, figures, methods(agreement, settings, review))
