"""A consortium of real processes against the simulation: its answer, its cost, and what faults do to it."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from benchmarks.accuracy import NHEFS
from benchmarks.consortium import Consortium, Network, until
from benchmarks.harness import Bench, adjusted, main, show
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.graph import ADMG

SITES = ("north", "south", "west")
GRAPH = "W -> T\nW -> Y\nT -> Y"
QUICK = ["objective=likelihood", "federation.tuning_rounds=0"]
MARKER = 47.1234567
WILLING = {"share": "all", "answers": True, "keep_payloads": True}  # and otherwise the default policy
PLAIN = {"approval": "none", "secure_aggregation": False}


@contextmanager
def consortium_of(
    table: pd.DataFrame, seed: int, **policy: Any
) -> Iterator[tuple[Consortium, dict[str, pd.DataFrame]]]:
    """The rows are dealt at random, unless a column `site` says where each belongs."""
    shuffled = table.sample(frac=1, random_state=seed)
    tables = {
        site: table[table["site"] == site].drop(columns="site") if "site" in table else shuffled[index :: len(SITES)]
        for index, site in enumerate(SITES)
    }
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        yield Consortium(network, tables, **WILLING | policy), tables


def synthetic(rows: int) -> pd.DataFrame:
    return LinearSCM.random(ADMG.parse(GRAPH), seed=0, binary=["T"]).sample(rows, seed=0)


def site_run(consortium: Consortium, site: str, result: dict) -> fedcm.Run:
    return fedcm.load(consortium.kits / site / "runs" / result["study"])


def against_simulation(bench: Bench, table: pd.DataFrame, graph: str, settings: list[str], **query: Any) -> None:
    """Under the default policy, with its approvals, and then as a plain study that needs none. Row 0 has a marker."""
    asked = [*settings, *bench.overrides, *(f"query.{key}={each}" for key, each in query.items())]
    with consortium_of(table, bench.first_seed) as (consortium, tables):
        network, simulated = consortium.network, bench.fit(tables, graph, overrides=settings).effect(**query)
        show("simulated", estimate=simulated.estimate, interval=simulated.interval, warnings=len(simulated.warnings))
        (home,) = (site for site in SITES if 0 in tables[site].index)
        markers = [str(MARKER).encode(), np.float64(MARKER).tobytes(), b", 77]"]
        markers += [each[-40:].encode() for each in json.loads((network.folder / "sites.key").read_text()).values()]
        for case in ("default", "plain"):
            started, before = time.monotonic(), network.cpu_seconds()
            consortium.launch(graph, case, *asked, *["privacy.secure_aggregation=false"] * (case == "plain"))
            approvals = "".join(consortium.approve()).count("Approved") if case == "default" else 0
            effect = consortium.effect(case)
            show(
                case,
                estimate=effect["estimate"],
                interval=effect["interval"],
                warnings=len(effect["warnings"]),
                approvals=approvals,
                seconds=time.monotonic() - started,
                cpu_seconds=network.cpu_seconds() - before,
                files_with_marker_or_key=len(consortium.files_that_hold(markers, home, case)),
            )
            for warning in sorted({*effect["warnings"]} ^ {*simulated.warnings}):
                print(f"  only {'simulated' if warning in simulated.warnings else case}: {warning}")
            for site in SITES:
                consortium.set_policy(site, **WILLING | PLAIN)


def nhefs(bench: Bench) -> None:
    """The effect of quitting on weight."""
    table = pd.read_csv(bench.data / "nhefs/NHEFS.csv")
    table.loc[0, ["wt71", "exercise"]] = MARKER, 77
    against_simulation(bench, table, NHEFS, [], treatment="qsmk", outcome="wt82_71")


def rotterdam(bench: Bench) -> None:
    """The effect of hormonal therapy on the risk of death by five years."""
    table = pd.read_csv(bench.data / "breast/rotterdam.csv").astype({"age": float})
    table.loc[0, "age"] = MARKER
    graph = adjusted(["age", "meno", "size", "grade", "nodes", "pgr", "er", "chemo"], "hormon", "died")
    types = ["dataset.types={died:{type:survival,time:dtime,event:death}}"]
    against_simulation(bench, table, graph, types, treatment="hormon", outcome="died", at=1826)


def odd_site(bench: Bench) -> None:
    """The study's answer against the simulation's, where one site's outcome has another slope in the confounder."""
    random, site = np.random.default_rng(bench.first_seed), np.repeat(SITES, 800)
    w = random.normal(size=len(site))
    t = (w + random.logistic(size=len(site)) > 0) * 1
    y = t + np.where(site == "south", 2.0, 1.0) * w + random.normal(size=len(site))
    with consortium_of(pd.DataFrame({"site": site, "W": w, "T": t, "Y": y}), 0, approval="none") as (
        consortium,
        tables,
    ):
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
    with consortium_of(table, bench.first_seed, approval="none") as (consortium, tables):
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
    tiny += ["privacy.secure_aggregation=false"]
    with consortium_of(synthetic(120), bench.first_seed, **PLAIN, keep_payloads=False) as (consortium, _):
        folder = consortium.network.folder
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
    with consortium_of(synthetic(1500), bench.first_seed, approval="none") as (consortium, tables):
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
    main(__doc__, {each.__name__: each for each in (nhefs, rotterdam, odd_site, time_to_event, cost, faults)})
