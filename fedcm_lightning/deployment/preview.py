"""A study on one site's machine alone, to see what that site would send. Nothing leaves, and nothing is charged."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.logs import captured
from fedcm_lightning.config.section import Config
from fedcm_lightning.deployment import ledger, memory
from fedcm_lightning.deployment.launching import launch
from fedcm_lightning.deployment.messages import AGREE, DECRYPT, GROW, ROUND
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.roster import Roster
from fedcm_lightning.deployment.site import Site
from fedcm_lightning.deployment.state import SECRET, State
from fedcm_lightning.deployment.task import Task, heard
from fedcm_lightning.errors import FedcmError
from fedcm_lightning.gate.statistic import STATISTICS

WOULD_SEND = "would_send.jsonl"
_MEANINGS = {
    ROUND: "The shared mechanisms' weights, after a round of training.",
    DECRYPT: "A total over all the sites, which one of them decrypts. Here it stands in for them all.",
    AGREE: "The schema, which one of the sites works out from their summaries.",
    GROW: "The terms to try next, and at last those of the shared mechanisms, which one of the sites chooses.",
}


def config_of(waiting: Mapping[str, Any]) -> Config:
    """That of the launch behind a study that waits for approval."""
    defaults, query = compose_config(["dataset=csv"]), heard(waiting["query"])
    config = Task(**waiting["task"]).config(defaults)
    privacy = config["privacy"] | {"smallest_count": defaults["privacy"]["smallest_count"]}
    return config | {"privacy": privacy, "query": query.without_files.arguments if query else {}}


def rehearse(name: str, kit: Path, state: State, config: Config) -> str:
    """Write the log of the study's messages to the site's state, and sum it up. The site's real gate makes them."""
    policy = Policy.read(kit).model_copy(update={"approval": "none", "fewest_sites": 1, "keep_payloads": False})
    lines, log = list[str](), state.folder / WOULD_SEND
    with tempfile.TemporaryDirectory(dir=state.folder) as scratch, captured() as console:
        (copy := State(Path(scratch) / "state")).once(SECRET, str(state.secret).encode())
        for path in (*state.folder.glob(f"{ledger.SPENT}/*.json"), *state.folder.glob(memory.FILE)):
            copy.once(str(path.relative_to(state.folder)), path.read_bytes())
        ledger.take_over(kit, copy)
        quiet = ["dataset=csv", "report=false", "trainer.progress_bar=false"]
        site = Site(name, Path(scratch), compose_config(quiet), copy)
        site.policy = lambda: policy
        config = config | {"output_dir": str(Path(scratch) / "study"), "logger": {"name": "csv"}}
        config["trainer"] = config["trainer"] | {"progress_bar": False}
        try:
            launch(config, lambda settings: closing(Roster({name: site.answer}, settings.deployment)))
        except FedcmError as error:
            if not (Path(scratch) / ledger.SENT).exists():
                raise
            lines = [*(each for each in console if each.startswith("Error")), f"Alone, the study stops here. {error}"]
        shutil.copyfile(Path(scratch) / ledger.SENT, log)
    sent = Counter((each["kind"], each["encrypted"]) for each in map(json.loads, log.read_bytes().splitlines()))
    table = [
        f"  {count:4} x {kind}{', encrypted' * encrypted}{_meaning(kind)}" for (kind, encrypted), count in sent.items()
    ]
    return "\n".join(["As its only site, this one would send:", *table, *lines, f"Each message is a line of {log}\n"])


def _meaning(kind: str) -> str:
    said = STATISTICS[kind].__doc__ if kind in STATISTICS else _MEANINGS.get(kind)
    return f". {said.splitlines()[0]}" if said else ""
