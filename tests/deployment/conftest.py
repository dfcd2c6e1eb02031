"""A consortium in one process: the real sites and coordinator, with a function call in the place of FLARE."""

import json
import threading
from contextlib import closing

import pytest
import yaml

import fedcm_lightning as fedcm
from fedcm_lightning.config import compose_config
from fedcm_lightning.deployment.coordinator import Coordinator
from fedcm_lightning.deployment.roll import Roll
from fedcm_lightning.deployment.site import Site
from fedcm_lightning.settings import Settings

BRIEF = [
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


class Consortium:
    def __init__(self, folder, tables, **policy):
        self.folder, self.tables, self.said, self.consoles = folder, tables, [], {site: [] for site in tables}
        self.sites, self._one_at_a_time = {}, threading.Lock()  # the sites share torch's random state
        self.lines = {site: lambda request, site=site: self.call(site, request) for site in tables}
        for site, table in tables.items():
            (folder / site).mkdir()
            table.to_csv(folder / site / "table.csv", index=False)
            self.set_policy(site, **policy)
            self.restart(site)

    def set_policy(self, site, **policy):
        stated = {"dataset": {"path": "table.csv"}, "share": "all", "keep_payloads": True} | policy
        (self.folder / site / "policy.yaml").write_text(yaml.safe_dump(stated))

    def restart(self, site):
        self.sites[site] = Site(site, self.folder / site, compose_config(BRIEF), self.consoles[site].append)

    def call(self, site, request):
        with self._one_at_a_time:
            return self.sites[site].answer(request)

    def config(self, graph, *overrides):
        config = compose_config([*BRIEF, *["graph=discovered"] * (graph is None), *overrides])
        return config | {"graph": {"edges": graph, "path": None}} if graph else config

    def launch(self, graph, *overrides, log=lambda record: None, checkpoint="coordinator.pt"):
        config = self.config(graph, *overrides)
        with closing(Roll(self.lines, Settings.of(config).deployment, self.said.append)) as roll:
            coordinator = Coordinator(config, roll, self.folder / checkpoint, self.said.append)
            self.progress, self.roll = coordinator.progress, roll
            self.study = coordinator.agree()
            coordinator.train(log)
            return coordinator.finish()

    def run(self, site):
        return fedcm.load(self.folder / site / "runs" / self.progress.name)

    def sent(self, site):
        return [json.loads(line) for line in (self.folder / site / "sent.jsonl").read_text().splitlines()]


@pytest.fixture
def consortium(tmp_path):
    return lambda tables, **policy: Consortium(tmp_path, tables, **policy)
