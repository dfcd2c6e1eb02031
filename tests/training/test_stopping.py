import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedcm_lightning as fedcm
from fedcm_lightning.models.pair import Schedule
from fedcm_lightning.training import callbacks

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"T": (treated := RANDOM.integers(2, size=2000)), "Y": 2 * treated + RANDOM.normal(size=2000)})
LONG = ["dataset.sites=2", "objective=likelihood", "federation.rounds=300", "stopping.patience=10"]


def rounds(run):
    return sum(record["stage"] == "proxies" for record in run._trained.history)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300))
def test_the_learning_rate_keeps_its_course_until_the_plateau_and_then_falls_to_zero(length, plateau):
    whole, cut = Schedule(length, 1, 1.0), Schedule(length, 1, 1.0, plateau=min(plateau, length))
    rates = [cut.decay(round_) for round_ in range(cut.end + 1)]
    assert rates[: cut.plateau + 1] == [whole.decay(round_) for round_ in range(cut.plateau + 1)]
    assert rates == sorted(rates, reverse=True) and rates[-1] == pytest.approx(0)


def test_a_long_schedule_ends_early_at_the_least_squares_fit_and_resumes_to_it(quick, tmp_path, monkeypatch):
    run = fedcm.fit(TABLE, "T -> Y", overrides=[*quick, *LONG])
    effect = run.effect("T", "Y").estimate
    assert rounds(run) < 100 and effect == pytest.approx(TABLE.groupby("T")["Y"].mean().diff().iloc[1], abs=0.01)

    overrides, log = (
        [*quick, *LONG, f"output_dir={tmp_path}", "trainer.checkpoint_seconds=0", "report=false"],
        callbacks.log_records,
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            callbacks,
            "log_records",
            lambda new, *to: 1 / all(each["round"] < rounds(run) - 5 for each in new) and log(new, *to),
        )
        fedcm.fit(TABLE, "T -> Y", overrides=overrides)
    assert fedcm.fit(TABLE, "T -> Y", overrides=overrides).effect("T", "Y").estimate == effect


@pytest.mark.parametrize("reason", ["stopping.patience=0", "objective=wgan", "privacy.epsilon=5"])
def test_all_rounds_run_where_the_loss_may_not_decide(quick, reason):
    eager = ["dataset.sites=2", "federation.rounds=25", "federation.local_steps=1", "stopping.tolerance=100"]
    declared = "dataset.types={T:[0,1],Y:{type:bounded,low:-5,high:7}}"
    assert rounds(fedcm.fit(TABLE, "T -> Y", overrides=[*quick, *eager, "stopping.patience=1", declared, reason])) == 25
