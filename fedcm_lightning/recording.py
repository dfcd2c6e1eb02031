"""What surrounds training, wherever it runs: the run folder, the loggers, the config's query and the report."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from fedcm_lightning.errors import ConfigError, FedcmWarning
from fedcm_lightning.federation.study import Study
from fedcm_lightning.graph import identify
from fedcm_lightning.queries import questions
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.queries.diagnostics import diagnose
from fedcm_lightning.queries.run import Run
from fedcm_lightning.report import publish
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.threads import one_thread
from fedcm_lightning.training import storage
from fedcm_lightning.training.agreement import Say
from fedcm_lightning.training.folder import claim, subfolders
from fedcm_lightning.training.loggers import open_loggers, upload_model, wants_artifact
from fedcm_lightning.training.simulation import Trained
from fedcm_lightning.training.stages import Stages

Work = Callable[[Stages], tuple[Trained, list[str]]]  # trains, and gives the run's warnings too
Score = Callable[[Trained, Effect | None], Mapping[str, float]]


@one_thread()
def record(
    config: Config, settings: Settings, fingerprint: Mapping[str, str], work: Work, say: Say, score: Score | None = None
) -> tuple[Run, Effect | None]:
    """Do the `work`, write the run folder if the config names one, and answer the config's query if it has one."""
    folder = None if config["output_dir"] is None else Path(str(config["output_dir"]))
    if wants_artifact(config) and folder is None:
        raise ConfigError("logger.artifact=true uploads files of the run folder. Set output_dir too.")
    with ExitStack() as logging:
        with ExitStack() as writing:
            checkpoints = folder and writing.enter_context(claim(folder, config["overwrite"], fingerprint))
            if checkpoints and any(checkpoints.glob("*.pt")):
                say(f"Resuming the unfinished run in {folder}.")
            if settings.privacy.epsilon is not None:  # a second try has other noise, so nothing carries over
                checkpoints = None
            loggers = logging.enter_context(open_loggers(config, folder))
            trained, notes = work(Stages(settings.trainer, settings.seed, loggers, checkpoints))
            config = config | trained.settings.model_dump(include={"federation", "intervals"})
            run = Run(trained, config, list(dict.fromkeys([*notes, *diagnose(trained)])))
            if folder:
                storage.write(trained, config, run.warnings, folder)
        query = query_of(config)
        with warnings.catch_warnings(action="ignore", category=FedcmWarning):
            effect = run.effect(**query) if query else None
        if score and (scores := score(trained, effect)):
            for logger in loggers:
                logger.log_metrics(dict(scores), step=len(trained.history))
        if folder and wants_artifact(config):
            upload_model(folder, loggers)
        page = folder / "report.html" if folder and config["report"] else None
        pages = site_pages(trained, folder) if folder and page else None
        upload_real = config["logger"].get("real_images") is True
        publish(trained, run.warnings, [effect] if effect else [], page, loggers, pages, upload_real)
    return run, effect


def site_pages(trained: Trained, folder: Path) -> dict[str, Path]:
    """A page with real pictures lies with its site's rows."""
    homes = subfolders(trained.sites) if trained.images.models else {}
    return {site: folder / "sites" / home / "report.html" for site, home in homes.items()}


def query_of(config: Config) -> Config | None:
    """The arguments of the effect to report after training: the user's, or else the dataset's own."""
    query = config["query"]
    if (query["treatment"] is None) != (query["outcome"] is None):
        raise ConfigError("Set both query.treatment and query.outcome, or neither.")
    return query if query["treatment"] is not None else config["dataset"].get("question")


def check_query(config: Config, study: Study) -> None:
    if query := query_of(config):
        treatments = questions.treatment_names(study, query["treatment"])
        settings = questions.contrast(study.schema, treatments, query.get("values"))
        questions.ask(study, settings, str(query["outcome"]), None, query.get("level"), query.get("outcome_range"))
        identify(study.graph, treatments, str(query["outcome"]))


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
