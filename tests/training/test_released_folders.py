"""Run folders as release 0.1.0 wrote them, against the answers that it gave. The archive is never written again."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

ARCHIVE = Path(__file__).with_name("release_0_1_0.zip")
ANSWERS = json.loads(zipfile.Path(ARCHIVE, "answers.json").read_text())
TRAINED_WHEN_ASKED = {"unidentified": 0.02}  # the search for bounds trains, so it repeats less exactly


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"))
    return folder


def assert_same(run, question, estimate, interval, bounds, tolerance=1e-3):
    effect = run.effect(**question)
    assert (effect.estimate, *effect.interval, *(effect.bounds or ())) == pytest.approx(
        (estimate, *interval, *(bounds or ())), abs=tolerance
    )


@pytest.mark.parametrize("name", ANSWERS)
def test_effects_intervals_and_bounds_are_as_they_were(folders, name):
    run = fedcm.load(folders / name)
    for expected in ANSWERS[name]["effects"]:
        assert_same(run, **expected, tolerance=TRAINED_WHEN_ASKED.get(name, 1e-3))


@pytest.mark.parametrize("name", ANSWERS)
def test_samples_have_the_distribution_that_they_had(folders, name):
    expected = ANSWERS[name]
    rows = fedcm.load(folders / name).sample(expected["rows"], do=expected["do"], seed=0)
    if "scan" in rows:
        rows["scan"] = [each.mean() for each in rows["scan"]]
    rows, means, spreads = pd.get_dummies(rows).astype(float), *map(pd.Series, (expected["means"], expected["spreads"]))
    assert ((rows.mean() - means).abs() <= 4 * spreads * (2 / len(rows)) ** 0.5 + 1e-6).all()
    assert rows.std().to_dict() == pytest.approx(expected["spreads"], rel=0.1)


def test_a_dose_response_curve_is_as_it_was(folders):
    expected = np.array(ANSWERS["confounded"]["curve"])
    curve = fedcm.load(folders / "confounded").dose_response("X", "Y", values=expected[:, 0].tolist())
    assert curve[["value", "estimate", "low", "high"]].to_numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["numeric", "confounded"])
def test_saving_an_old_run_again_keeps_its_answers(folders, name, tmp_path):
    fedcm.load(folders / name).save(tmp_path)
    assert_same(fedcm.load(tmp_path), **ANSWERS[name]["effects"][0])
