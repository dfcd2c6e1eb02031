"""A consortium in one process: the real sites and coordinator, with a function call in the place of FLARE."""

import json
import random
import threading
from contextlib import closing, contextmanager
from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import pytest
import yaml

import fedcm_lightning as fedcm
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.logs import routed
from fedcm_lightning.deployment.approvals import Approvals
from fedcm_lightning.deployment.launched import LaunchedRun
from fedcm_lightning.deployment.launching import launch
from fedcm_lightning.deployment.messages import Message
from fedcm_lightning.deployment.roster import Roster
from fedcm_lightning.deployment.site import Site
from fedcm_lightning.deployment.state import State
from fedcm_lightning.privacy.encryption import write_key
from fedcm_lightning.training.callbacks import History, Resumable

QUICK = [
    "dataset=csv",
    "objective=likelihood",
    "federation.tuning_rounds=2",
    "federation.rounds=4",
    "federation.local_steps=2",
    "latents.steps=10",
    "intervals.replicas=2",
    "trainer.progress_bar=false",
    "report=false",
]


_answering, _coordinating = threading.local(), SimpleNamespace(console=[])


@pytest.fixture(scope="module", autouse=True)
def consoles_apart():
    """What a thread logs while a site answers in it is that site's. All else is the coordinator's."""
    with routed(lambda text: getattr(_answering, "console", _coordinating.console).append(text)):
        yield


@cache
def site_config():
    return compose_config(QUICK)


def after(save, log):
    def hook(self, trainer, module):
        save(self, trainer, module)
        if hasattr(module.pair, "received"):
            log(next(each for each in trainer.callbacks if isinstance(each, History)).records[-1])

    return hook


class Consortium:
    """Unless it is `secure`, its sites admit plain studies, which are quicker, and its launches ask for those."""

    def __init__(self, folder, tables, secure=False, **policy):
        self.secure = secure
        with pytest.MonkeyPatch.context() as patch:  # the key decides the sites' sketches, and all they draw alike
            patch.setattr("secrets.token_hex", lambda size: random.Random("key").randbytes(size).hex())
            write_key(folder / "sites.key")
        self.folder, self.tables, self.said, self.consoles = folder, tables, [], {site: [] for site in tables}
        self.sites, self.one_at_a_time = {}, threading.Lock()  # the sites share torch's random state
        # The sites answer in any order, so each has its own seeded noise, and its own seeded secret.
        self._noise = {site: SimpleNamespace(token_bytes=random.Random(site).randbytes) for site in tables}
        self._secrets = {site: SimpleNamespace(randbits=random.Random(f"of {site}").getrandbits) for site in tables}
        self.transports = {site: lambda request, site=site: self.call(site, request) for site in tables}
        for site, table in tables.items():
            (folder / site).mkdir()
            self.set_table(site, table)
            self.set_policy(site, **policy)
            self.restart(site)

    def set_policy(self, site, **policy):
        stated = {
            "dataset": {"path": "table.csv"},
            "columns": "all",
            "share": "all",
            "keep_payloads": True,
            "approval": "none",
        }
        stated |= {"key": str(self.folder / "sites.key")} if self.secure else {"secure_aggregation": False}
        stated = {key: each for key, each in (stated | policy).items() if each is not None}
        (self.folder / site / "policy.yaml").write_text(yaml.safe_dump(stated))

    def restart(self, site):
        self.sites[site] = Site(site, self.folder / site, deepcopy(site_config()), self.state(site))

    def state(self, site):
        return State.of(site, self.folder / site, self.folder / "state" / site)

    def select_as_simulated(self, seed=0):
        """With the seed for their secret, the sites' folds and batches are the simulation's."""
        for site in self.tables:
            self.state(site).once("secret", str(seed).encode())
        return self

    def approvals(self, site):
        return Approvals(self.state(site))

    def set_table(self, site, table):
        table.to_csv(self.folder / site / "table.csv", index=False)

    def record(self):
        """Every request and reply from now on, by site."""
        transcript = {site: [] for site in self.tables}

        def recording(site, request):
            reply = self.call(site, request)
            transcript[site].append((Message.from_bytes(request), Message.from_bytes(reply)))
            return reply

        self.transports |= {site: lambda request, site=site: recording(site, request) for site in self.tables}
        return transcript

    def call(self, site, request):
        with self.one_at_a_time, pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedcm_lightning.gate.noise.secrets", self._noise[site])
            patch.setattr("fedcm_lightning.deployment.state.secrets", self._secrets[site])
            patch.setattr(_answering, "console", self.consoles[site], raising=False)
            return self.sites[site].answer(request)

    def config(self, graph, *overrides):
        plain = ["privacy.secure_aggregation=false"] * (not self.secure)
        config = compose_config([*QUICK, *plain, *["graph=discovered"] * (graph is None), *overrides])
        return config | {"graph": {"edges": graph, "path": None}} if graph else config

    @contextmanager
    def connect(self, settings):
        _coordinating.console = self.said
        with closing(Roster(self.transports, settings.deployment)) as self.roster:
            yield self.roster

    def launch(self, graph, *overrides, log=None, folder="study"):
        """Gives `result.json`. `log` gets each round's record."""
        config, self.study = self.config(graph, *overrides, f"output_dir={self.folder / folder}"), self.folder / folder
        with pytest.MonkeyPatch.context() as patch:
            if log:
                patch.setattr(Resumable, "on_train_epoch_end", after(Resumable.on_train_epoch_end, log))
            self.warnings, self.effect = launch(config, self.connect)
        self.result = None if config["check_only"] else json.loads((self.study / "result.json").read_text())
        return self.result

    def finished(self):
        return LaunchedRun(self.study, self.connect)

    def run(self, site):
        return fedcm.load(self.folder / site / "runs" / self.result["study"])

    def sent(self, site):
        return [json.loads(line) for line in (self.folder / site / "sent.jsonl").read_text().splitlines()]


@pytest.fixture
def consortium(tmp_path):
    return lambda tables, **policy: Consortium(tmp_path, tables, **policy)
