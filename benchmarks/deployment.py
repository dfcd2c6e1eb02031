"""A consortium of real processes against the simulation: its answer, its cost, and what faults do to it."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from benchmarks.accuracy import NHEFS
from benchmarks.consortium import Consortium, Network, until
from benchmarks.harness import Bench, main, show
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.graph import ADMG

SITES = ("north", "south", "west")
GRAPH = "W -> T\nW -> Y\nT -> Y"
QUICK = ["objective=likelihood", "federation.tuning_rounds=0"]
MARKER = 47.1234567


@contextmanager
def consortium_of(table: pd.DataFrame, seed: int) -> Iterator[tuple[Consortium, dict[str, pd.DataFrame]]]:
    """The rows are dealt at random, unless a column `site` says where each belongs."""
    shuffled = table.sample(frac=1, random_state=seed)
    tables = {
        site: table[table["site"] == site].drop(columns="site") if "site" in table else shuffled[index :: len(SITES)]
        for index, site in enumerate(SITES)
    }
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        network.run("fedcm_lightning.cli.key")
        policy = {"share": "all", "answers": True, "keep_payloads": True, "key": f"{folder}/sites.key"}
        yield Consortium(network, tables, **policy), tables


def synthetic(rows: int) -> pd.DataFrame:
    return LinearSCM.random(ADMG.parse(GRAPH), seed=0, binary=["T"]).sample(rows, seed=0)


def site_run(consortium: Consortium, site: str, result: dict) -> fedcm.Run:
    return fedcm.load(consortium.kits / site / "runs" / result["study"])


def nhefs(bench: Bench) -> None:
    """The effect of quitting on weight, in the clear and under secure aggregation, with a marker planted in one row."""
    table = pd.read_csv(bench.data / "nhefs/NHEFS.csv")
    table.loc[0, ["wt71", "exercise"]] = MARKER, 77
    asked = ["query.treatment=qsmk", "query.outcome=wt82_71", *bench.overrides]
    with consortium_of(table, bench.first_seed) as (consortium, tables):
        simulated = bench.fit(tables, NHEFS).effect("qsmk", "wt82_71")
        show("simulated", estimate=simulated.estimate, interval=simulated.interval)
        (home,) = (site for site in SITES if 0 in tables[site].index)
        markers = [str(MARKER).encode(), np.float64(MARKER).tobytes(), b", 77]"]
        markers += [
            each[-40:].encode() for each in json.loads((consortium.network.folder / "sites.key").read_text()).values()
        ]
        for case in ("plain", "secure"):
            started, before = time.monotonic(), consortium.network.cpu_seconds()
            consortium.launch(NHEFS, case, f"privacy.secure_aggregation={case == 'secure'}", *asked)
            effect = consortium.effect(case)
            show(
                case,
                estimate=effect["estimate"],
                interval=effect["interval"],
                seconds=time.monotonic() - started,
                cpu_seconds=consortium.network.cpu_seconds() - before,
                files_with_marker_or_key=len(consortium.files_that_hold(markers, home, case)),
            )


def odd_site(bench: Bench) -> None:
    """The study's answer against the simulation's, where one site's outcome has another slope in the confounder."""
    random, site = np.random.default_rng(bench.first_seed), np.repeat(SITES, 800)
    w = random.normal(size=len(site))
    t = (w + random.logistic(size=len(site)) > 0) * 1
    y = t + np.where(site == "south", 2.0, 1.0) * w + random.normal(size=len(site))
    with consortium_of(pd.DataFrame({"site": site, "W": w, "T": t, "Y": y}), 0) as (consortium, tables):
        consortium.launch(GRAPH, "study", "query.treatment=T", "query.outcome=Y", *bench.overrides)
        deployed, simulated = consortium.effect("study"), bench.fit(tables, GRAPH).effect("T", "Y")
    show("effect", deployed=deployed["estimate"], simulated=simulated.estimate)
    show("width of the interval", deployed=np.ptp(deployed["interval"]), simulated=np.ptp(simulated.interval))
    print(*deployed["warnings"], sep="\n")


def time_to_event(bench: Bench) -> None:
    """The risk by a time, asked at the launch, and a hazard ratio, asked of the finished study."""
    random, rows = np.random.default_rng(bench.first_seed), 2400
    w = random.normal(size=rows)
    t = (w + random.logistic(size=rows) > 0) * 1
    event, lost = random.exponential(3 * np.exp(t / 2 - w / 2)), random.uniform(1, 8, rows)
    table = pd.DataFrame({"W": w, "T": t, "years": np.minimum(event, lost), "died": (event < lost) * 1})
    settings = ["dataset.types={Y:{type:survival,time:years,event:died}}", *bench.overrides]
    with consortium_of(table, bench.first_seed) as (consortium, tables):
        consortium.launch(GRAPH, "study", "query.treatment=T", "query.outcome=Y", "query.at=2", *settings)
        risk, run = consortium.effect("study"), bench.fit(tables, GRAPH, overrides=settings)
        asked = ["run=study", "treatment=T", "outcome=Y", "scale=hazard_ratio", "out=ratio.json"]
        code, output = consortium.network.run("evaluate", *asked)
        assert code == 0, output
        ratio = json.loads((consortium.network.folder / "ratio.json").read_text())
    for name, deployed, options in (("risk", risk, {"at": 2}), ("hazard ratio", ratio, {"scale": "hazard_ratio"})):
        simulated = run.effect("T", "Y", **options)
        show(
            name,
            deployed=[deployed["estimate"], *deployed["interval"]],
            simulated=[simulated.estimate, *simulated.interval],
        )


def cost(bench: Bench) -> None:
    """A whole round of one step on few rows, with its checks, average, logs and checkpoint, against an empty one."""
    rounds, ours, empty = 40, [], []
    tiny = [*QUICK, f"federation.rounds={rounds}", "federation.local_steps=1", "intervals.replicas=0"]
    with consortium_of(synthetic(120), bench.first_seed) as (consortium, _):
        folder = consortium.network.folder
        for site in SITES:
            (consortium.kits / site / "policy.yaml").write_text("dataset: {path: table.csv}\nshare: all")
        for repeat in bench.seeds(2):
            consortium.launch("T -> Y", f"study{repeat}", *tiny, "model.hidden=[220,220]")
            consortium.result(f"study{repeat}")
            metrics = pd.read_csv(folder / f"study{repeat}" / "metrics.csv")
            floats = int(metrics["proxies/bytes_sent"].max()) // 4
            consortium.network.run("benchmarks.empty_flare", str(len(SITES)), str(floats), str(rounds))
            ours += metrics["proxies/seconds"].tolist()[1:]
            empty += json.loads((folder / "empty_rounds.json").read_text())[1:]
    show(
        "seconds a round",
        floats=floats,
        ours=np.median(ours),
        empty=np.median(empty),
        ratio=np.median(ours) / np.median(empty),
    )


def faults(bench: Bench) -> None:
    """First a site is killed and stays away for a while. Then the coordinator is killed, and the launcher with it."""
    rounds, network_settings = 120, ["deployment.patience=20"]
    settings = [*QUICK, f"federation.rounds={rounds}", "federation.share=[Y]"]
    with consortium_of(synthetic(1500), bench.first_seed) as (consortium, tables):
        network, simulated = consortium.network, bench.fit(tables, GRAPH, overrides=settings).effect("T", "Y")

        def report(case: str, folder: str) -> None:
            result = consortium.result(folder)
            effect = site_run(consortium, "south", result).effect("T", "Y").estimate
            show(
                case,
                rounds=len(result["rounds"]),
                without_south=sum("south" in each["missing"] for each in result["rounds"]),
                sent_twice=len(consortium.rounds_sent("north", result["study"])) - rounds,
                sites_finished=len(result["finished"]),
                effect_gap=abs(effect - simulated.sites["south"].estimate),
            )

        consortium.launch(GRAPH, "site", *settings, *network_settings)
        consortium.after_rounds("south", 5)
        network.kill("south")
        until(lambda: "goes on without it" in network.output("launch"))
        consortium.start("south")
        report("site killed", "site")

        consortium.launch(GRAPH, "coordinator", *settings)
        consortium.after_rounds("north", rounds // 2)
        network.kill("coordinator", "launch")
        consortium.start("coordinator")
        consortium.launch(GRAPH, "coordinator", *settings)
        report("coordinator killed", "coordinator")


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (nhefs, odd_site, time_to_event, cost, faults)})
