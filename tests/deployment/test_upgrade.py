"""Run folders of format 2, a launched study and its sites' kits, as commit 610376c wrote them.

The archive is never written again. Its answers are the ones that that commit gave.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.errors import ConfigError, PolicyError, RunFolderError

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

ARCHIVE = Path(__file__).with_name("format_2.zip")
ANSWERS = json.loads(zipfile.Path(ARCHIVE, "answers.json").read_text())


@pytest.fixture
def old(tmp_path_factory):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("old"))
    return folder


@pytest.fixture
def upgraded(old, consortium):
    """The old kits, with their policies brought up to date."""
    sites = consortium({site: pd.read_csv(old / "kits" / site / "table.csv") for site in ("north", "south")})
    shutil.copytree(old / "kits", sites.folder, dirs_exist_ok=True)
    sites.study = sites.folder / "study"
    for site in sites.tables:
        sites.set_policy(site, answers=True)
        sites.restart(site)
    return sites


def assert_as_it_was(run, name):
    assert run.warnings == ANSWERS[name]["warnings"]
    for each in ANSWERS[name]["effects"]:
        effect = run.effect(**each["question"])
        (low, high), question = each["interval"], each["question"]
        # The changelog has what is now worked out otherwise: a site's line, a hazard ratio, and intervals for events.
        anew = "site" in question or question.get("scale") == "hazard_ratio"
        assert effect.estimate == pytest.approx(each["estimate"], abs=(high - low) / 50 if anew else 1e-3)
        if "site" in question:
            assert effect.interval[0] < low < high < effect.interval[1] < high + (high - low) / 4
            continue
        # That commit allowed for clusters across sites by hashing them into buckets, whose collisions show.
        assert effect.interval == pytest.approx((low, high), abs={"clusters": 0.025, "survival": 0.01}.get(name, 1e-3))


@pytest.mark.parametrize("name", ["clusters", "survival", "private"])
def test_a_run_folder_gives_its_answers_and_warnings_also_when_it_is_saved_again(old, name):
    assert_as_it_was(run := fedcm.load(old / name), name)
    run.save(old / "again")
    assert_as_it_was(fedcm.load(old / "again"), name)


def test_a_launched_study_still_answers_and_is_not_overwritten(upgraded):
    assert_as_it_was(upgraded.finished(), "launched")
    with pytest.raises(RunFolderError, match="overwrite=true"):
        upgraded.launch("W -> T -> Y\nW -> Y")
    assert_as_it_was(upgraded.finished(), "launched")


def test_what_a_site_had_spent_stays_spent_once_and_outlives_its_kit(upgraded):
    upgraded.restart("north")
    shutil.rmtree(upgraded.folder / "north" / "releases")
    upgraded.restart("north")
    upgraded.set_policy("north", budget={"epsilon": 3, "delta": 1e-4})
    with pytest.raises(PolicyError, match="has epsilon 1 left"):
        upgraded.launch("T", "privacy.epsilon=2", "dataset.types={T:binary}", folder="next")


def test_an_old_policy_is_told_the_steps(old):
    with pytest.raises(ConfigError, match=r"changelog\.md.*`columns: all`.*fedcm-key.*fedcm-approve"):
        Policy.read(old / "kits" / "north")
