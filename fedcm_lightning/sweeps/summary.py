"""A sweep's jobs as tables."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedcm_lightning.config.settings import HELD_OUT_LOSS
from fedcm_lightning.errors import ConfigError, RunFolderError, closest
from fedcm_lightning.storage.checksums import MANIFEST
from fedcm_lightning.sweeps.jobs import FigureSpec, Job, read_jobs

REPEATS = ("seed", "dataset.replicate")  # jobs that differ in these alone are averaged
UNSET = "default"
_PLACES = ("output_dir", "overwrite")
_RESULTS = ("holdout/", "truth/", "counting/", "effect/", "fit/")
_HEADLINES = (HELD_OUT_LOSS, "truth/error", "truth/tvd", "effect/estimate", "effect/bounds_low", "effect/bounds_high")
_FITS = ("fit/tvd", "fit/wasserstein")
_SITE_BOUND = re.compile(r"effect/sites/(.*)/bounds_low")


@dataclass(frozen=True)
class SweepSummary:
    jobs: pd.DataFrame  # one row each: its folder, status, the settings that vary, its results and its warnings
    settings: list[str]  # those that vary, but for the repeats
    figure: FigureSpec

    @classmethod
    def of(cls, sweep: Path, metric: str | None = None) -> "SweepSummary":
        """The figure is the experiment's own, unless there is none or another `metric` is asked for."""
        jobs = read_jobs(sweep)
        stated = pd.DataFrame([job.settings for job in jobs.values()], index=range(len(jobs))).fillna(UNSET)
        results = pd.DataFrame([_results(folder, job) for folder, job in jobs.items()])
        if "seconds" not in results:
            reason = next((f" The first error: {job.error}" for job in jobs.values() if job.error), "")
            raise RunFolderError(f"No job in {sweep} has finished.{reason}")
        figure = _figure([job.figure for job in jobs.values() if job.status == "finished"], results, metric)
        varied = [key for key in stated if key not in _PLACES and (stated[key].nunique() > 1 or key == figure.axis)]
        about = pd.DataFrame(
            {"job": folder.relative_to(sweep).as_posix(), **job.model_dump(include={"status", "error", "federated"})}
            for folder, job in jobs.items()
        )
        table = pd.concat([about, stated[varied], results], axis=1)
        table["warnings"] = ["\n".join(_warnings(folder, job)) for folder, job in jobs.items()]
        return cls(table, [key for key in varied if key not in REPEATS], figure)

    @property
    def finished(self) -> pd.DataFrame:
        return self.jobs[self.jobs["status"] == "finished"]

    def warnings(self) -> dict[str, list[str]]:
        """Each warning, with the finished jobs that gave it."""
        notes = self.finished.set_index("job")["warnings"].str.split("\n").explode()
        return {str(note): list(each.index) for note, each in notes.groupby(notes.to_numpy(), sort=False) if note}

    def table(self) -> pd.DataFrame:
        """One row for each combination of settings: the mean of its repeats, and the figure's metric's spread."""
        figure, done = self.figure, self.finished
        wanted = dict.fromkeys([figure.metric, figure.floor, *_HEADLINES, "effect/site_bounds_width", "seconds"])
        groups = done.groupby(self.settings or (lambda row: 0), sort=False)
        table = groups[[name for name in wanted if name in done]].mean()
        table.insert(0, "jobs", groups.size())
        table.insert(2, "sd", groups[figure.metric].std())
        table["warned"] = groups["warnings"].agg(lambda notes: notes.ne("").sum()).astype(int)
        table = table.reset_index(drop=not self.settings)
        if figure.paper and figure.axis in table:
            table.insert(len(self.settings) + 3, "paper", table[figure.axis].map(figure.paper))
        return table.sort_values(figure.metric) if figure.metric == HELD_OUT_LOSS else table

    def bounds(self) -> pd.DataFrame:
        """One row for each site of each job whose effect has only bounds."""
        kept = ["job", *(name for name in (*self.settings, *REPEATS, "truth/effect") if name in self.jobs)]
        sites = [match[1] for name in self.jobs if (match := _SITE_BOUND.fullmatch(str(name)))]
        rows = [
            {**job[kept], "site": site, **{end: job[f"effect/sites/{site}/bounds_{end}"] for end in ("low", "high")}}
            for _, job in self.finished.iterrows()
            for site in sites
        ]
        return pd.DataFrame(rows, columns=[*kept, "site", "low", "high"]).dropna(subset="low")


def logged_results(folder: Path) -> dict[str, float]:
    logged = pd.read_csv(folder / "metrics.csv", usecols=lambda name: name.startswith(_RESULTS))
    return {str(name): float(value) for name, value in logged.ffill().iloc[-1].items()}


def _warnings(folder: Path, job: Job) -> list[str]:
    """The record of a job of format 1 has none, but its manifest has the run's."""
    notes = job.warnings
    with suppress(OSError, ValueError, KeyError, TypeError):
        notes = [*json.loads((folder / MANIFEST).read_bytes())["warnings"], *notes]
    return [" ".join(note.split()) for note in dict.fromkeys(notes)]


def _results(folder: Path, job: Job) -> dict[str, float | None]:
    if job.status != "finished":
        return {}
    try:
        return {"seconds": job.seconds, **logged_results(folder)}
    except (OSError, ValueError, IndexError):
        job.status, job.error = "failed", f"{folder / 'metrics.csv'} is missing or damaged."
        return {}


def _figure(figures: list[FigureSpec | None], results: pd.DataFrame, metric: str | None) -> FigureSpec:
    own = figures[0]
    if any(each != own for each in figures):
        raise RunFolderError("This folder holds jobs of several experiments. Summarise one sweep at a time.")
    if own and own.metric in results and metric in (None, own.metric):
        return own
    metric = metric or next(name for name in (*_HEADLINES, *_FITS, "seconds") if name in results)
    if metric not in results:
        raise ConfigError(f'No job logged the metric "{metric}"{closest(metric, results)}.')
    return FigureSpec(title=metric, metric=metric, label=metric, axis=own.axis if own else None)
