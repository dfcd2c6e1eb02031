"""The report of a run that is already trained."""

from collections.abc import Sequence
from pathlib import Path

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.queries.run import Run
from fedcm_lightning.report import publish
from fedcm_lightning.threads import one_thread


@one_thread()
def write_report(
    run: Run, path: str | Path, effects: Sequence[Effect] = (), overwrite: bool = False, site: str | None = None
) -> None:
    """Write the run's report, with `effects` in it, as one self-contained HTML page.

    With a `site`, the page also shows that site's real pictures, if the run has images.
    """
    if Path(path).exists() and not overwrite:
        raise ConfigError(f"{path} already exists. Choose another name, or replace it with overwrite=True.")
    pages = {} if site is None else {str(site): Path(path)}
    publish(run._trained, run.warnings, effects, None if pages else Path(path), site_pages=pages)
