"""Real studies, split over sites, beside the classical estimates from their pooled rows."""

import numpy as np
import pandas as pd
from lifelines import AalenJohansenFitter, CoxPHFitter, KaplanMeierFitter
from scipy.special import expit

import fedcm_lightning as fedcm
from benchmarks.calibration.averages import site_confounding
from benchmarks.harness import Bench, adjusted, main, show
from benchmarks.real_tables import LALONDE

FIVE_YEARS = 1826


def said(case: str, effect: fedcm.Effect, **more: object) -> None:
    show(case, estimate=effect.estimate, interval=effect.interval, **more)
    for note in effect.warnings:
        print(f"  {note[:250]}")


def event(time: str, happened: str) -> list[str]:
    return [f"dataset.types={{y:{{type:survival,time:{time},event:{happened}}}}}"]


def beside_kaplan_meier(case: str, run: fedcm.Run, rows: pd.DataFrame, time: float) -> None:
    arms = (arm for _, arm in rows.groupby("t"))
    pooled = [1 - KaplanMeierFitter().fit(arm["days"], arm["ended"]).predict(time) for arm in arms]
    show(f"{case}, risks", ours=run.survival("t", "y", times=[time])["risk"], kaplan_meier=pooled)
    cox, ratio = (
        CoxPHFitter().fit(rows[["t", "days", "ended"]], "days", "ended"),
        run.effect("t", "y", scale="hazard_ratio"),
    )
    widths = np.diff(np.log(ratio.interval)) / np.diff(cox.confidence_intervals_.loc["t"])
    said(f"{case}, hazard ratio", ratio, log_gap=np.log(ratio.estimate) - cox.params_["t"], width_ratio=widths[0])


def gbsg(bench: Bench) -> None:
    rows = pd.read_csv(bench.data / "breast/gbsg.csv").rename(
        columns={"hormon": "t", "rfstime": "days", "status": "ended"}
    )
    for seed in bench.seeds(4):
        run = bench.fit(rows, "t -> y", 3, event("days", "ended"), seed=seed)
        beside_kaplan_meier(f"GBSG, seed {seed}", run, rows, FIVE_YEARS)
        said(f"GBSG, seed {seed}, difference of risks", run.effect("t", "y", at=FIVE_YEARS))


def stroke_trial(bench: Bench) -> pd.DataFrame:
    rows = pd.read_csv(bench.data / "ist/ist.csv")
    return rows.assign(t=(rows["RXASP"] == "Y") * 1, days=rows["TD"], ended=rows["DIED"], site=rows["COUNTRY"])


def stroke_survival(bench: Bench) -> None:
    rows = stroke_trial(bench).dropna(subset="days")
    sites = {name: own[["t", "days", "ended"]] for name, own in rows.groupby("site")}
    beside_kaplan_meier("stroke trial", bench.fit(sites, "t -> y", None, event("days", "ended")), rows, 180)


def beside_site_terms(case: str, effect: fedcm.Effect, sites: dict[str, pd.DataFrame]) -> None:
    """Least squares within the sites, with its robust standard error."""
    rows = pd.concat(own - own.mean() for own in sites.values())
    x, y = rows[["t", *rows.filter(like="x")]].to_numpy(), rows["y"].to_numpy()
    solver = np.linalg.pinv(x)
    error = np.linalg.norm(solver[0] * (y - x @ (solver @ y))) * np.sqrt(len(y) / (len(y) - len(sites) - x.shape[1]))
    gap, width = (effect.estimate - solver[0] @ y) / error, np.diff(effect.interval)[0] / (2 * 1.96 * error)
    said(case, effect, standard_errors_apart=gap, width_ratio=width)


def site_terms(bench: Bench) -> None:
    for count, rows in ((5, 2000), (60, 1200)):
        for seed in bench.seeds(3):
            study = site_confounding(np.random.default_rng(seed), count, rows)
            beside_site_terms(f"{count} sites", study.fit(seed, *bench.overrides).effect("t", "y"), study.sites)
    rows = stroke_trial(bench).query("1 <= OCCODE <= 4")
    rows = rows.assign(y=(rows["OCCODE"] <= 2) * 1)
    # The largest country, whose patients fare worst, keeps only a third of its controls.
    lost = (rows["site"] == rows["site"].mode()[0]) & (rows["t"] == 0) & (np.arange(len(rows)) % 3 > 0)
    for case, kept in (("stroke trial", rows), ("stroke trial, thinned", rows[~lost])):
        sites = {name: own[["t", "y"]] for name, own in kept.groupby("site")}
        beside_site_terms(case, bench.fit(sites, "t -> y").effect("t", "y"), sites)


def rotterdam(bench: Bench) -> None:
    graph = adjusted(["age", "meno", "size", "grade", "chemo", "nodes", "pgr", "er"], "hormon", "y")
    run = bench.fit(pd.read_csv(bench.data / "breast/rotterdam.csv"), graph, 4, event("dtime", "death"))
    treated = run.effect("hormon", "y", at=FIVE_YEARS, given={"hormon": 1})
    said("Rotterdam, among the treated", treated, risks=treated.means, reference=[0.440, 0.362])
    said("Rotterdam, everyone", run.effect("hormon", "y", at=FIVE_YEARS), reference=0.216 - 0.269)


def mgus(bench: Bench) -> None:
    rows = pd.read_csv(bench.data / "mgus2/mgus2.csv")
    rows = rows.assign(months=rows["ptime"].where(rows["pstat"] == 1, rows["futime"]))
    rows["cause"] = np.where(rows["pstat"], 1, 2 * rows["death"])
    run, times = bench.fit(rows, "sex -> y", 3, event("months", "cause")), [60, 120, 240]
    for cause in (1, 2):
        ours, gaps = run.survival("sex", "y", times=times, cause=cause).set_index("value")["risk"], []
        for sex, own in rows.groupby("sex"):
            pooled = AalenJohansenFitter(calculate_variance=False, seed=0).fit(own["months"], own["cause"], cause)
            gaps += [*ours[sex].to_numpy() - pooled.predict(np.add(times, 0.5)).to_numpy().ravel()]
        show(f"MGUS2, cause {cause}, by sex at months {times}", from_aalen_johansen=gaps)


def jobs(bench: Bench) -> None:
    rows = pd.read_csv(bench.data / "jobs2/jobs.csv")
    graph = adjusted(["econ_hard", "sex", "age"], "job_seek", "depress2") + "\ntreat -> job_seek\ntreat -> depress2"
    parts = bench.fit(rows, graph, 3).mediation("treat", "depress2", via="job_seek")
    said("JOBS II, indirect", parts.indirect, reference=-0.0157)
    said("JOBS II, direct", parts.direct, reference=-0.0403)
    run = bench.fit(rows, "treat -> comply -> depress2\ncomply <-> depress2", 3)
    said("JOBS II, compliers", run.effect("comply", "depress2", instrument="treat"), reference=-0.102)


def lalonde(bench: Bench) -> None:
    rows = pd.read_csv(bench.data / "lalonde/nsw_treated_psid_controls.csv")
    for seed in bench.seeds(3):
        effect = bench.fit(rows, LALONDE, 3, seed=seed).effect("treat", "re78", given={"treat": 1})
        said("LaLonde with PSID controls, among the treated", effect, experiment=1794)


def counterfactuals(bench: Bench) -> None:
    """Not a real study: the noise is additive, with a standard deviation of 1."""
    x, to_m, to_y = np.random.default_rng(bench.first_seed).normal(size=(3, 12_000))

    def world(t: np.ndarray) -> pd.DataFrame:
        m = t + np.sin(x) + to_m
        return pd.DataFrame({"x": x, "t": t, "m": m, "y": t * x + m + np.tanh(m) + x**2 / 2 + to_y})

    rows = world(np.random.default_rng(1).binomial(1, expit(x)))
    found = bench.fit(rows, "x -> t -> m -> y\nx -> m\nx -> y\nt -> y", 3).counterfactual(rows[:2000], {"t": 0})
    errors = (found["y"] - world(np.zeros(12_000))["y"][:2000]).abs()
    show("counterfactuals", mean_error=errors[rows["t"] == 1].mean(), own_treatment=errors[rows["t"] == 0].max())


if __name__ == "__main__":
    cases = (gbsg, stroke_survival, site_terms, rotterdam, mgus, jobs, lalonde, counterfactuals)
    main(__doc__, {each.__name__: each for each in cases})
