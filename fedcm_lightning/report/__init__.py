"""A run's report: metrics for the loggers, and figures and tables for one HTML page and for W&B."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch.loggers import Logger, WandbLogger

from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.report.fit import Fit
from fedcm_lightning.training.simulation import Trained

__all__ = ["publish"]


def publish(
    trained: Trained, notes: Sequence[str], effects: Sequence[Effect], path: Path | None, loggers: Sequence[Logger] = ()
) -> None:
    """Log the fit and the effects, and write the page to `path`. No row goes to either."""
    if path is None and not loggers:
        return
    fit = Fit.of(trained)
    keyed = {f"effect_{index + 1}" if index else "effect": effect for index, effect in enumerate(effects)}
    metrics = fit.metrics()
    for key, effect in keyed.items():
        metrics |= _numbers(effect, key)
    for logger in loggers:
        logger.log_metrics(metrics, step=len(trained.history))
    trackers = [logger for logger in loggers if isinstance(logger, WandbLogger)]
    if path is None and not trackers:
        return
    from fedcm_lightning.report import outlets, sections, style  # only these need matplotlib

    with style.styled():
        content = sections.sections(trained, notes, keyed, fit)
        if path is not None:
            outlets.write_page(sections.overview(trained), content, path)
        for tracker in trackers:
            outlets.send_to_wandb(content, tracker)


def _numbers(effect: Effect, prefix: str) -> dict[str, float]:
    numbers = {} if effect.estimate is None else {f"{prefix}/estimate": effect.estimate}
    for name, ends in (("interval", effect.interval), ("bounds", effect.bounds)):
        if ends:
            numbers |= {f"{prefix}/{name}_low": ends[0], f"{prefix}/{name}_high": ends[1]}
    for site, each in effect.sites.items():
        numbers |= _numbers(each, f"{prefix}/sites/{site}")
    return numbers
