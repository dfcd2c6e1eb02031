"""What surrounds training, wherever it runs: the run folder, the loggers, the config's query and the report."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lightning.pytorch.loggers import Logger

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.errors import ConfigError, FedcmWarning
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.findings import Finding
from fedcm_lightning.report import publish
from fedcm_lightning.run.loggers import open_loggers, upload_model, user_callbacks, wants
from fedcm_lightning.run.queries import effect_of, tables_of
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage import answers
from fedcm_lightning.storage.folder import MANIFEST, claim, has_checkpoints, subfolders
from fedcm_lightning.storage.format import write
from fedcm_lightning.tables import write_table
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Trained

log = logging.getLogger(__name__)

Work = Callable[[Stages], tuple[Trained, list[Finding]]]  # trains, and gives the run's warnings too
Score = Callable[[Trained, Effect | None], Mapping[str, float]]


@one_thread()
def record(
    config: Config,
    settings: Settings,
    fingerprint: Mapping[str, str],
    work: Work,
    score: Score | None = None,
    released: Callable[[], Effect | None] = lambda: None,
) -> tuple[Run, Effect | None]:
    """Do the `work`, write the run folder if the settings name one, and answer their query if they have one.

    A private study has `released` its answer by then, if its budget covers it.
    """
    folder = None if settings.output_dir is None else Path(settings.output_dir)
    if wants(settings, "artifact") and folder is None:
        raise ConfigError("logger.artifact=true uploads files of the run folder. Set output_dir too.")
    # A second try of a private study has other noise. The user's own networks may have been edited since the first.
    resumes = not (settings.private or (settings.overwrite and settings.model.networks))
    with ExitStack() as stack:
        unfinished = folder and stack.enter_context(claim(folder, settings.overwrite, fingerprint, resumes))
        if folder and settings.question:
            answers.require_room(folder, answers.tables_for(settings.question.arguments))
        if unfinished and has_checkpoints(unfinished):
            log.info("Resuming the unfinished run in %s.", folder)
        aside = unfinished if folder and (folder / MANIFEST).exists() else None
        loggers = stack.enter_context(open_loggers(settings, config, folder, aside, unfinished))
        trained, notes = work(stages_for(settings, loggers, None if settings.private else unfinished))
        config = config | trained.settings.model_dump(include={"federation", "intervals"})
        run = Run(trained, config, list(dict.fromkeys(notes)))
        if folder:
            write(trained, config, run.warnings, folder)
        effect = released() or answer(run, settings)
        scores = {
            **(score(trained, effect) if score else {}),
            "warnings": len({*run.warnings, *(effect.warnings if effect else ())}),
        }
        for logger in loggers:
            logger.log_metrics(scores, step=len(trained.history))
        if folder and wants(settings, "artifact"):
            upload_model(
                folder, loggers, scores | {"sites": len(run.sites), "graph": trained.agreement.partial.to_text()}
            )
        report(run, settings, effect, loggers)
    return run, effect


def stages_for(settings: Settings, loggers: Sequence[Logger], checkpoints: Path | None) -> Stages:
    folder = None if settings.output_dir is None else Path(settings.output_dir)
    return Stages(settings.trainer, settings.seed, loggers, checkpoints, partial(user_callbacks, settings), folder)


def answer(run: Run, settings: Settings, manifest: str = MANIFEST) -> Effect | None:
    """Its tables take the place of those of an earlier question."""
    with warnings.catch_warnings(action="ignore", category=FedcmWarning):
        if not settings.question:
            return None
        if settings.output_dir:
            folder, tables = Path(settings.output_dir), tables_of(run, settings.question)
            answers.remove(folder, manifest, ".csv")
            for name, table in tables.items():
                answers.add(folder / name, partial(write_table, table), manifest)
        return effect_of(run, settings.question)


def report(run: Run, settings: Settings, effect: Effect | None, loggers: Sequence[Logger] = ()) -> None:
    """A page with real pictures lies with its site's rows."""
    page = Path(settings.output_dir) / "report.html" if settings.output_dir and settings.report else None
    homes = subfolders(run.sites) if run._agreement.schema.images and hasattr(run, "_trained") else {}
    pages = {site: page.parent / "sites" / home / page.name for site, home in homes.items()} if page else None
    publish(run, [effect] if effect else [], page, loggers, pages, wants(settings, "real_images"))
