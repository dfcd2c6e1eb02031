"""The baseline for the engine's cost: a plain FLARE job that sends an array to every site and gets it back.

`python -m benchmarks.empty_flare SITES FLOATS ROUNDS` writes each round's seconds to `empty_rounds.json`. Run it only
through `consortium.Network`.
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from nvflare.apis.controller_spec import Task
from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedcm_lightning.deployment.flare import jobs, processes
from fedcm_lightning.deployment.kits import COORDINATOR, Kit, provision

_CLASSES = ["benchmarks.empty_flare.Broadcast", "benchmarks.empty_flare.Echo"]
_PORT = 8003


class Broadcast(Controller):
    def __init__(self, floats: int, rounds: int, out: str) -> None:
        super().__init__(task_check_period=jobs.POLL_SECONDS)
        self.floats, self.rounds, self.out = floats, rounds, out

    def start_controller(self, fl_ctx: FLContext) -> None:
        pass

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        payload, clock = np.random.default_rng(0).random(self.floats, np.float32).tobytes(), [time.monotonic()]
        for _ in range(self.rounds):
            self.broadcast_and_wait(Task(jobs.TASK, Shareable({"payload": payload})), fl_ctx, min_responses=0)
            clock.append(time.monotonic())
        Path(self.out).write_text(json.dumps(np.diff(clock).tolist()))


class Echo(Executor):
    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        return Shareable({"payload": shareable["payload"]})


def allow_these_classes(workspace: Path) -> None:
    resources = workspace / "local" / "resources.json"
    processes.write_json(resources, json.loads(resources.read_text()) | {"class_allow_list": _CLASSES})


def write_job(folder: Path, sites: int, arguments: dict[str, object]) -> None:
    server = {"workflows": [{"id": "rounds", "path": _CLASSES[0], "args": arguments}]}
    client = {"executors": [{"tasks": [jobs.TASK], "executor": {"path": _CLASSES[1], "args": {}}}]}
    server["server"] = {"task_request_interval": jobs.POLL_SECONDS}
    processes.write_json(folder / "meta.json", {"name": "empty", "min_clients": sites, "deploy_map": {"app": ["@ALL"]}})
    for role, config in (("server", server), ("client", client)):
        processes.write_json(folder / "app" / "config" / f"config_fed_{role}.json", {"format_version": 2} | config)


def main(sites: int, floats: int, rounds: int) -> None:
    out = Path("empty_rounds.json").resolve()
    out.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folders = provision([f"s{each}" for each in range(sites)], "localhost", _PORT, Path(scratch) / "kits")
        kit = Kit.open(folders.pop(COORDINATOR), coordinates=True)
        processes.configure_server(kit.workspace, sites)
        allow_these_classes(kit.workspace)
        stack.enter_context(processes.server(kit.workspace))
        for site, name in kit.sites.items():
            processes.configure_client(workspace := folders[site] / "flare")
            allow_these_classes(workspace)
            stack.enter_context(processes.client(workspace, name, Path()))
        write_job(job := Path(scratch) / "job", sites, {"floats": floats, "rounds": rounds, "out": str(out)})
        while not kit.reaches_coordinator() or jobs.submit(str(kit.admin), str(job), "site-1"):
            time.sleep(1)  # until every site is there
        while not (out.exists() and out.stat().st_size):
            time.sleep(0.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
