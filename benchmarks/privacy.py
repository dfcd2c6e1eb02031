"""What differential privacy costs in accuracy, and whether its intervals hold. The noise is secret, so runs differ."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.accuracy import FRONT_DOOR, front_door_model, generated_conditional
from benchmarks.harness import Bench, conditional, main, show, tvd
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.graph import ADMG

EPSILONS = (0.1, 0.3, 1, 3, 10)
LEVELS = 20
MEDIATOR = f"X:{{type:categorical,levels:{list(range(LEVELS))}}}"
TYPES = f"dataset.types={{Z:binary,Y:binary,{MEDIATOR}}}"
PLOT = Path("privacy.svg")


def mediator(bench: Bench) -> None:
    """The TVD of P(X | Z) on the front door, with X shared. It also draws the plot of the docs."""

    def error(share: list[str], *overrides: str) -> float:
        distances = []
        for seed in bench.seeds(5):
            model, table = front_door_model(LEVELS, seed)
            run = bench.fit(table, FRONT_DOOR, 5, [TYPES, *overrides], share=share, seed=seed)
            truth = conditional(model.marginal(["Z", "X"]))
            distances += [tvd(generated_conditional(run, site, LEVELS), truth, axis=1) for site in run.sites]
        return float(np.mean(distances))

    limits = {"no federation": error([]), "federated, no privacy": error(["X"])}
    private = [error(["X"], f"privacy.epsilon={epsilon}") for epsilon in EPSILONS]
    show("TVD", nofl=limits["no federation"], exact=limits["federated, no privacy"], epsilons=EPSILONS, private=private)
    draw(private, limits)


def draw(private: list[float], limits: dict[str, float]) -> None:
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(EPSILONS, private, "o-", label="federated, private")
    for (label, error), style in zip(limits.items(), ("--", ":"), strict=True):
        axes.axhline(error, color="grey", linestyle=style, label=label)
    axes.set(xscale="log", xlabel="epsilon of each site (delta 1e-5)", ylabel="TVD of P(X | Z)", ylim=(0, None))
    axes.set_xticks(EPSILONS, map(str, EPSILONS))
    axes.minorticks_off()
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(PLOT, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))


def coverage(bench: Bench) -> None:
    """How often the 95% interval of P(X = x | do(Z = 1)) - P(X = x | do(Z = 0)) holds the truth, over all levels x."""
    for epsilon in (1, 3):
        held, private = (
            [],
            ["objective=likelihood", f"dataset.types={{Z:binary,{MEDIATOR}}}", f"privacy.epsilon={epsilon}"],
        )
        for seed in bench.seeds(20):
            model, table = front_door_model(LEVELS, seed)
            run = bench.fit(
                table[["Z", "X"]],
                "Z -> X",
                5,
                private,
                share=["X"],
                seed=seed,
            )
            before, after = conditional(model.marginal(["Z", "X"]))
            for level, truth in enumerate(after - before):
                if interval := run.effect("Z", "X", level=level).interval:
                    held.append(interval[0] <= truth <= interval[1])
        show(f"epsilon {epsilon}", intervals=len(held), coverage=np.mean(held))


def by_rows(bench: Bench) -> None:
    """A linear back door whose continuous outcome is shared, and so learned by DP-SGD: 5 sites of 1,000 rows."""
    graph = "W -> T\nW -> Y\nT -> Y"
    types = "dataset.types={T:binary,W:{type:bounded,low:-8,high:8},Y:{type:bounded,low:-15,high:15}}"
    cases = {"no federation": ([], []), "no privacy": (["Y"], [])}
    cases |= {f"epsilon {epsilon}": (["Y"], [f"privacy.epsilon={epsilon}"]) for epsilon in (1, 3)}
    for case, (share, overrides) in cases.items():
        errors = []
        for seed in bench.seeds(5):
            model = LinearSCM.random(ADMG.parse(graph), seed, binary=["T"])
            settings = [types, "objective=likelihood", "intervals.replicas=0", *overrides]
            effect = bench.fit(model.sample(5000, seed), graph, 5, settings, share=share, seed=seed).effect("T", "Y")
            errors += [abs(each.estimate - model.effect("T", "Y")) for each in effect.sites.values()]
        show(case, effect_error=np.mean(errors))


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (mediator, coverage, by_rows)})
