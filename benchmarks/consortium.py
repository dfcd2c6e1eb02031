"""A consortium of real processes, run through the users' commands inside a network namespace that has only loopback.

FLARE finds its own address by pointing a socket at an outside one, so it is never started anywhere else.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import pandas as pd
import yaml

ROOT = Path(__file__).parents[1]
PORT = 8002
_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_HOLD_NAMESPACE = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
print("ready", flush=True)
sys.stdin.read()
"""


class NoNamespaceError(Exception):
    pass


class Network:
    """Runs Python modules in the namespace, from `folder`, and kills them all at the end."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.processes = folder, dict[str, subprocess.Popen[bytes]]()
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        hold = ["unshare", "--net", *as_root, sys.executable, "-c", _HOLD_NAMESPACE]
        try:
            self._holder = subprocess.Popen(
                hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise NoNamespaceError(str(error)) from error
        if (said := self._holder.stdout.readline().decode().strip()) != "ready":
            raise NoNamespaceError(said)
        self._enter = ["nsenter", f"--target={self._holder.pid}", "--net"]
        self._enter += ["--user", "--preserve-credentials"] if as_root else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill(*self.processes)
        self._holder.communicate()

    def start(self, name: str, module: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [*self._enter, sys.executable, "-m", module, *arguments],
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | _ENVIRONMENT | {"XDG_STATE_HOME": str(self.folder / "state")},
            )
        return self.processes[name]

    def wait(self, name: str) -> tuple[int, str]:
        """The exit code and the output."""
        return self.processes[name].wait(900), self.output(name)

    def run(self, module: str, *arguments: str) -> tuple[int, str]:
        self.start("command", module, *arguments)
        return self.wait("command")

    def kill(self, *names: str) -> None:
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()

    def cpu_seconds(self) -> float:
        """Of all that was started and all that those started, whether it has ended or not."""
        import psutil  # it comes with the flare extra, without which the tests that use this module skip

        times = [each.cpu_times() for each in psutil.Process().children(recursive=True)]
        return sum(sum(each[:4]) for each in times) + sum(psutil.Process().cpu_times()[2:4])

    def output(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()


class Consortium:
    """Provisions the kits, gives each site its own table and a policy, and starts everyone."""

    def __init__(self, network: Network, tables: Mapping[str, pd.DataFrame], **policy: Any) -> None:
        self.network, self.sites, self.kits = network, list(tables), network.folder / "kits"
        network.run("fedcm_lightning.cli.provision", f"sites=[{','.join(tables)}]", "host=localhost", f"port={PORT}")
        network.run("fedcm_lightning.cli.key")
        for site, table in tables.items():
            table.to_csv(self.kits / site / "table.csv", index=False)
            self.set_policy(site, **policy)
        self.start("coordinator", *tables)
        until(lambda: all("Waiting for a study" in network.output(site) for site in tables))

    def set_policy(self, site: str, **policy: Any) -> None:
        """The default policy, with the settings that have no default."""
        stated = {"dataset": {"path": "table.csv"}, "columns": "all", "key": str(self.network.folder / "sites.key")}
        (self.kits / site / "policy.yaml").write_text(yaml.safe_dump(stated | policy))

    def approve(self, process: str = "launch") -> list[str]:
        """Run fedcm-approve once at each site, when that process says it waits for them all. Gives what they read."""
        until(lambda: all(f'"{site}" to approve' in self.network.output(process) for site in self.sites))
        return [
            self.network.run("fedcm_lightning.cli.approve", f"kit=kits/{site}", "yes=true")[1] for site in self.sites
        ]

    def start(self, *parties: str) -> None:
        for party in parties:
            command = "coordinator" if party == "coordinator" else "site"
            self.network.start(party, f"fedcm_lightning.cli.{command}", f"kit=kits/{party}")

    def launch(self, graph: str, folder: str, *overrides: str) -> None:
        (self.network.folder / "graph.txt").write_text(graph)
        arguments = ["deployment.kit=kits/coordinator", "graph.path=graph.txt", f"output_dir={folder}", *overrides]
        self.network.start("launch", "fedcm_lightning.cli.launch", *arguments)

    def result(self, folder: str) -> dict[str, Any]:
        """Wait for the study to end."""
        code, output = self.network.wait("launch")
        if code:
            raise RuntimeError(output)
        return json.loads((self.network.folder / folder / "result.json").read_text())

    def effect(self, folder: str) -> dict[str, Any]:
        """Wait for the study's answer."""
        self.result(folder)
        return json.loads((self.network.folder / folder / "effect.json").read_text())

    def rounds_sent(self, site: str, study: str | None = None) -> list[tuple[str, int]]:
        log = self.kits / site / "sent.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []  # the last may be half written
        sent = (each for each in map(json.loads, lines) if each["kind"] == "round" and study in (None, each["study"]))
        return [(each["content"]["stage"], each["content"]["round"]) for each in sent]

    def after_rounds(self, site: str, count: int) -> None:
        """Wait until the site has sent this many more."""
        goal = len(self.rounds_sent(site)) + count
        until(lambda: len(self.rounds_sent(site)) >= goal or self.network.processes["launch"].poll() is not None)

    def files_that_hold(self, markers: list[bytes], site: str, folder: str) -> list[Path]:
        """Among all that the coordinator wrote and all that the site sent."""
        places = [self.kits / "coordinator", self.kits / site / "sent", self.network.folder / folder]
        files = [each for place in places for each in place.rglob("*") if each.is_file()]
        files += [
            self.kits / site / "sent.jsonl",
            *(self.network.folder / f"{n}.log" for n in ("coordinator", "launch")),
        ]
        return [each for each in files if any(marker in each.read_bytes() for marker in markers)]


def until(condition: Callable[[], bool], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.05)
