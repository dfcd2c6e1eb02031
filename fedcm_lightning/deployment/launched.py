"""Reaching the sites from the coordinator's machine, and putting questions to a study that they finished."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import yaml

from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.deployment.flare.transport import FlareTransport
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.deployment.roster import Roster
from fedcm_lightning.deployment.secure_remote import remote_for
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.errors import ConfigError, DeploymentError, QueryError, RunFolderError, some
from fedcm_lightning.estimands.private import request_of
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.queries.dispatch import Sites
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage import checksums, migrations
from fedcm_lightning.storage.folder import RESULT
from fedcm_lightning.storage.format import findings_in, read_agreement, read_json
from fedcm_lightning.training.trained import Trained

Connect = Callable[[Settings], AbstractContextManager[Roster]]

NO_ANSWERS = Finding(
    "no_answers",
    "No site adds its sums to an answer. That takes `answers: true` in a site's policy.yaml, and under secure "
    "aggregation in as many as a sum must be over. Each site can still ask its own run folder.",
)


@contextmanager
def over_flare(settings: Settings) -> Iterator[Roster]:
    if settings.deployment.kit is None:
        raise ConfigError("Set deployment.kit to the coordinator's kit, the folder that fedcm-coordinator runs on.")
    require_flare()
    kit = Kit.open(settings.deployment.kit, coordinates=True)
    with kit.used_by("fedcm-launch"), flare_roster(kit, settings) as roster:
        kit.warn_of_expiry()
        if not kit.reaches_coordinator():
            raise DeploymentError(f"Nothing answers at {kit.address}. Start fedcm-coordinator kit={kit.folder}")
        yield roster


@contextmanager
def flare_roster(kit: Kit, settings: Settings, watch: Callable[[], None] = lambda: None) -> Iterator[Roster]:
    with ExitStack() as stack:
        transports = {
            site: stack.enter_context(closing(FlareTransport(kit.admin, name))) for site, name in kit.sites.items()
        }
        yield stack.enter_context(closing(Roster(transports, settings.deployment, watch)))


class LaunchedRun(Run):
    """A finished study, at its coordinator. The models stay at the sites, which answer each question with sums."""

    def __init__(self, folder: Path, connect: Connect = over_flare, launching: bool = False) -> None:
        """While it is `launching`, all that is asked of it is the launch's query, which the sites approved with it."""
        try:
            checksums.verify(folder, result := read_json(folder / RESULT), RESULT)
            self._history = read_json(folder / "history.json")
            self._agreement, format_ = read_agreement(folder), result.get("format", 2)
            stored = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
            self._config = migrations.config(stored, format_)
            self._sites, self._notes, self._task = result["finished"], findings_in(result), result["task"]
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise RunFolderError(
                f"{folder} is the record of a launched study that can't be asked ({error}). Ask a site's run folder."
            ) from error
        self._connect, self._settings, self._launching = connect, Settings.of(self._config), launching
        if format_ < 3:  # its task didn't name the sites, and had the graph's columns alone
            graph = None if self._settings.graph.discover else self._agreement.partial
            self._task = Task.of(self._task["name"], [*self._agreement.sites], self._settings, graph).model_dump()

    @contextmanager
    def _federation(self, inquiry: Inquiry | None) -> Iterator[Federation]:
        consent = "answers" if inquiry else "checks"
        if consent == "answers" and self._settings.private:
            raise QueryError(
                "A private study's budget covers the query that it was launched with, whose answer is in effect.json, "
                "and no other. Each site can still ask its own run folder."
            )
        with self._connect(self._settings) as roster:
            remote = remote_for(self._settings).of_finished(
                self._settings, self._agreement, self._task, roster, self._sites, inquiry and self._asked(inquiry)
            )
            willing = remote.consenting(consent)
            if consent == "answers" and not willing.sites:
                raise QueryError(NO_ANSWERS)
            yield willing

    def _asked(self, inquiry: Inquiry) -> Query | Inquiry:
        """The launch's own query needs no second approval."""
        query = self._settings.question
        if query and (self._launching or inquiry == Inquiry(request_of(self._agreement, query.without_files))):
            return query
        return inquiry

    def _among(self, federation: Federation, site: Sites) -> Federation:
        named = [] if site is None else [*map(str, site)] if isinstance(site, list | tuple) else [str(site)]
        if named[1:] and self._settings.privacy.secure_aggregation:
            raise QueryError(f"privacy.secure_aggregation hides the sums of {some(named)}. Name one site, or none.")
        for name in (each for each in named if each in self._sites and each not in federation.sites):
            raise QueryError(f'Site "{name}" adds no sums to answers (`answers`).')
        return super()._among(federation, site)

    def _part(self, site: str | None) -> Trained:
        raise QueryError("A launched study's models stay at its sites. Draw samples from a site's own run folder.")

    def _as_kinds(self, site: Sites, setting: Any) -> Any:
        return setting

    def _left_out(self, federation: Federation, site: Sites) -> list[Finding]:
        others = [name for name in self._agreement.sites if name not in federation.sites]
        note = Finding(
            "sites_left_out",
            f"The answer leaves out the people of {some(others)}: a site adds its sums only with `answers: true`, and "
            "while it is reachable.",
        )
        return [note] if others and site is None else []
