"""Questions and samples on a device give what they give on the CPU, and their products are made there."""

from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch

import fedcm_lightning as fedcm
from tests.queries.pretend import DEVICE, Pretend

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "C = age, sex, ward; C -> t -> m -> y; C -> y; t -> y; C -> dose -> y; C -> death; t -> death; z -> t"
GRAPH += "; t -> f -> g; t <-> g"


@pytest.fixture(scope="module")
def study():
    random = np.random.default_rng(0)
    age, dose, m, y, f, g = random.normal(size=(6, 900))
    z, sex = random.integers(2, size=(2, 900))
    t, time = (age + 2 * z + random.logistic(size=900) > 1) * 1, random.exponential(size=900)
    table = pd.DataFrame({"age": age, "sex": sex, "ward": random.choice([*"abc"], 900), "z": z, "t": t, "m": m + t})
    table = table.assign(
        dose=dose + age, y=y + m + t + dose > 1, time=time.clip(max=2), died=time < 2, f=f + t, g=g + f
    )
    table = table.assign(family=np.arange(900) // 2, age=table.age.mask(np.arange(900) % 100 == 0))
    settings = [
        "dataset.types={death:{type:survival,time:time,event:died}}",
        "dataset.cluster=family",
        "dataset.sites=3",
    ]
    brief = [
        "intervals.folds=3",
        "federation.rounds=3",
        "latents.steps=10",
        "critics.steps=10",
        "trainer.progress_bar=false",
    ]
    return table, fedcm.fit(table, GRAPH, overrides=[*settings, *brief])


def test_the_pretend_device_refuses_a_tensor_of_the_cpu():
    with Pretend(), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.parametrize(
    "ask",
    [
        lambda run, _: run.effect("t", "y", given={"sex": 1, "age": {"min": 0}}, scale="ratio"),
        lambda run, _: run.effect("dose", "y", values=(0, 1)),
        lambda run, _: run.effect("t", "m", values=(0, {"if": {"sex": 1}, "then": 1, "else": 0})),
        lambda run, _: run.effect("t", "death", scale="hazard_ratio"),
        lambda run, _: run.effect("t", "death", at=1, scale="rmst", site="site_1"),
        lambda run, _: run.effect("t", "g"),
        lambda run, _: run.effect("t", "m", instrument="z"),
        lambda run, _: run.mediation("t", "y", via="m").indirect,
        lambda run, table: run.effect("t", "y", population=table[1:50]),
    ],
)
def test_a_question_is_answered_on_the_device(study, ask):
    table, run = study
    with Pretend() as device:
        there = ask(copy(run).to(DEVICE), table)
    here = ask(run, table)
    assert (there.estimate, *there.interval) == pytest.approx((here.estimate, *here.interval), rel=1e-3, abs=1e-5)
    assert device.products["far"] > device.products["cpu"] / 4  # the checks of overlap stay on the CPU


def test_curves_modifiers_and_the_report_work_on_the_device(study, tmp_path):
    table, run = study

    def ask(run):
        fedcm.write_report(run, tmp_path / "report.html", [run.effect("t", "m")], overwrite=True)
        tables = (
            run.survival("t", "death", [1]),
            run.effect_modifiers("t", "m"),
            run.individual_effects("t", "m", table[1:9]),
        )
        return pd.concat(tables).low.tolist()

    with Pretend():
        there = ask(copy(run).to(DEVICE))
    assert there == pytest.approx(ask(run), abs=1e-3)


def test_a_million_samples_are_drawn_on_the_device_and_its_run_opens_on_the_cpu(study, tmp_path):
    run = fedcm.fit(study[0], "sex -> t -> f -> g; t <-> g", overrides=["latents.steps=10", "federation.rounds=3"])
    with Pretend() as device:
        there = (far := copy(run).to(DEVICE)).sample(10**6, {"t": 1}, seed=0)
        far.save(tmp_path / "run")
    assert device.products["far"] > 10**6 and not device.products["cpu"]
    pd.testing.assert_frame_equal(there, fedcm.load(tmp_path / "run").sample(10**6, {"t": 1}, seed=0))
    with pytest.raises(fedcm.FedcmError, match="can't be used"):
        copy(run).to("cuda:99")
