"""A run's report: metrics for the loggers, and figures and tables for one HTML page and for W&B."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch.loggers import Logger, WandbLogger

from fedcm_lightning.diagnostics.cohort import attrition
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.report.fit import GoodnessOfFit
from fedcm_lightning.report.review import Review

if TYPE_CHECKING:
    from fedcm_lightning.run.run import Run

__all__ = ["publish"]


def publish(
    run: Run,
    effects: Sequence[Effect],
    path: Path | None,
    loggers: Sequence[Logger] = (),
    site_pages: Mapping[str, Path] | None = None,
    upload_real: bool = False,
) -> None:
    """Log the fit and the effects, and write the page to `path`. No row goes to either.

    Each of `site_pages` also shows that site's real pictures, and W&B gets all sites' if `upload_real` is set.
    """
    if path is None and not loggers and not site_pages:
        return
    trackers = [logger for logger in loggers if isinstance(logger, WandbLogger)]
    is_shown = path is not None or trackers or site_pages
    with run._federation(None) as federation:
        fit, settings = GoodnessOfFit.of(federation), federation.settings
        removed = attrition(federation) if is_shown else None
    keyed = {f"effect_{index + 1}" if index else "effect": effect for index, effect in enumerate(effects)}
    metrics = fit.metrics()
    for key, effect in keyed.items():
        metrics |= _numbers(effect, key)
    for logger in loggers:
        logger.log_metrics(metrics, step=len(run._history))
    if not is_shown:
        return
    from fedcm_lightning.report import outlets, pictures, sections, style  # only these need matplotlib

    reviews = {key: Review.of(run, effect) for key, effect in keyed.items()}
    with style.styled():
        content = sections.sections(settings, run._history, run.warnings, reviews, fit, removed)
        write = outlets.page_writer(settings.title, sections.overview(fit.agreement, settings))
        trained = getattr(run, "_trained", None)
        generated = pictures.generated_pictures(trained) if trained else []
        if path is not None:
            write([*content, *generated], path)
        for site, page in (site_pages or {}).items():
            own = run._part(site)
            write([*content, *pictures.real_pictures(own), *pictures.generated_pictures(own)], page)
        uploaded = run.sites if upload_real and trained else []
        for tracker in trackers:
            real = (each for site in uploaded for each in pictures.real_pictures(run._part(site)))
            outlets.send_to_wandb([*content, *generated, *real], tracker)


def _numbers(effect: Effect, prefix: str) -> dict[str, float]:
    numbers = {} if effect.estimate is None else {f"{prefix}/estimate": effect.estimate}
    for name, ends in (("interval", effect.interval), ("bounds", effect.bounds)):
        if ends:
            numbers |= {f"{prefix}/{name}_low": ends[0], f"{prefix}/{name}_high": ends[1]}
    for site, each in effect.sites.items():
        numbers |= _numbers(each, f"{prefix}/sites/{site}")
    return numbers
