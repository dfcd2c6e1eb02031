"""The report of a run that is already trained."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.report import publish

if TYPE_CHECKING:
    from fedcm_lightning.run.run import Run


@one_thread()
def write_report(
    run: Run, path: str | Path, effects: Sequence[Effect] = (), overwrite: bool = False, site: str | None = None
) -> None:
    """Write a run's report as one self-contained HTML page.

    Args:
        run: The run.
        path: The page's file.
        effects: Answers to show in it.
        overwrite: Whether an existing file may be replaced.
        site: If the run has images, the page also shows this site's real pictures.
    """
    if Path(path).exists() and not overwrite:
        raise ConfigError(f"{path} already exists. Choose another name, or replace it with overwrite=True.")
    pages = {} if site is None else {str(site): Path(path)}
    publish(run, effects, None if pages else Path(path), site_pages=pages)
