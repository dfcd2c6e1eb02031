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
from fedcm_lightning.config import compose_config
from fedcm_lightning.deployment.launched import LaunchedRun
from fedcm_lightning.deployment.launching import launch
from fedcm_lightning.deployment.roster import Roster
from fedcm_lightning.deployment.site import Site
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


@cache
def site_config():
    return compose_config(QUICK)


def after(save, log):
    def hook(self, trainer, module):
        save(self, trainer, module)
        if hasattr(module, "received"):
            log(next(each for each in trainer.callbacks if isinstance(each, History)).records[-1])

    return hook


class Consortium:
    def __init__(self, folder, tables, **policy):
        self.folder, self.tables, self.said, self.consoles = folder, tables, [], {site: [] for site in tables}
        self.sites, self._one_at_a_time = {}, threading.Lock()  # the sites share torch's random state
        # The sites answer in any order, so each has its own seeded noise.
        self._noise = {site: SimpleNamespace(token_bytes=random.Random(site).randbytes) for site in tables}
        self.transports = {site: lambda request, site=site: self.call(site, request) for site in tables}
        for site, table in tables.items():
            (folder / site).mkdir()
            table.to_csv(folder / site / "table.csv", index=False)
            self.set_policy(site, **policy)
            self.restart(site)

    def set_policy(self, site, **policy):
        stated = {"dataset": {"path": "table.csv"}, "share": "all", "keep_payloads": True} | policy
        (self.folder / site / "policy.yaml").write_text(yaml.safe_dump(stated))

    def restart(self, site):
        self.sites[site] = Site(site, self.folder / site, deepcopy(site_config()), self.consoles[site].append)

    def call(self, site, request):
        with self._one_at_a_time, pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedcm_lightning.privacy.noise.secrets", self._noise[site])
            return self.sites[site].answer(request)

    def config(self, graph, *overrides):
        config = compose_config([*QUICK, *["graph=discovered"] * (graph is None), *overrides])
        return config | {"graph": {"edges": graph, "path": None}} if graph else config

    @contextmanager
    def connect(self, settings, say):
        with closing(Roster(self.transports, settings.deployment, self.said.append)) as self.roster:
            yield self.roster

    def launch(self, graph, *overrides, log=None, folder="study"):
        """Gives `result.json`. `log` gets each round's record."""
        config, self.study = self.config(graph, *overrides, f"output_dir={self.folder / folder}"), self.folder / folder
        with pytest.MonkeyPatch.context() as patch:
            if log:
                patch.setattr(Resumable, "on_train_epoch_end", after(Resumable.on_train_epoch_end, log))
            self.warnings, self.effect = launch(config, self.said.append, self.connect)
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
