import pandas as pd
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.deployment import table
from fedcm_lightning.deployment.kits import TEMPLATE
from fedcm_lightning.deployment.launching import launch
from fedcm_lightning.deployment.messages import Message
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.columns import MARK

TABLE = "columns: all\nsecure_aggregation: false\ndataset:\n  path: table.csv\n"


def read(folder, text, encoding="utf-8"):
    (folder / "table.csv").write_text("Age;id\n61,5;7\n?;8\n")
    (folder / "policy.yaml").write_text(text, encoding=encoding)
    return Policy.read(folder)


def test_without_the_extra_the_engine_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("fedcm_lightning.deployment.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[flare\]'"):
        fedcm.fit(pd.DataFrame({"A": [0, 1], "B": [0, 1]}), "A -> B", overrides=["federation.engine=flare"])


def test_a_policy_shares_nothing_until_it_says_so_and_reads_the_columns_that_it_has(tmp_path):
    policy = read(tmp_path, (TABLE + "budget: {epsilon: 3, delta: 1e-5}").replace("\n", "\r\n"), "utf-8-sig")
    assert (policy.share, policy.discovery, policy.budget.delta) == ([], False, 1e-5)
    settings = Settings.of(compose_config(["dataset=csv", "dataset.types={weight:continuous}"]))
    found, _ = table.read("north", policy, settings, ["age", "weight"], tmp_path / "pinned")
    pd.testing.assert_frame_equal(found.drop(columns=MARK), pd.DataFrame({"age": [61.5, None]}))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TEMPLATE.read_text(), "set columns"),
        (TEMPLATE.read_text().replace("columns: null", "columns: all"), "set dataset.path"),
        ("dataset: {path: table.csv}\nshare: all", "set columns.*`columns: all`.*fedcm-key.*fedcm-approve"),
        ("dataset: {path: table.csv}\ncolumns: all", "set key.*`secure_aggregation: false`.*`approval: none`"),
        (TABLE + "approval: sometimes", "approval can't be used"),
        (TABLE + "smalest_count: 20", 'no setting "smalest_count" .closest: "smallest_count"'),
        (TABLE + "smallest_count: 0", "smallest_count can't be used"),
        (TABLE + "share: X", "share can't be used"),
        (TABLE + "budget: {epsilon: 3}", "budget.delta"),
        (TABLE + "  mising: [-9]", 'takes no "mising"'),
        (TABLE + "share: [X", "isn't YAML"),
        ("table.csv", "the file can't be used"),
    ],
)
def test_a_mistake_in_the_policy_is_named(tmp_path, text, reason):
    with pytest.raises(ConfigError, match=reason):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("dataset.path=sites", "each site's own choice"),
        ("dataset.missing=[-9]", "each site's own choice"),
        ("dataset.person=id", "each site's own choice"),
        ("privacy.smallest_count=1", "Each site sets its own"),
        ("+logger.artifact=true", "logger.artifact"),
        ("seed=0", "Set deployment.kit"),
    ],
)
def test_a_launch_takes_no_setting_that_is_the_sites(override, reason):
    with pytest.raises(ConfigError, match=reason):
        launch(compose_config(["dataset=csv", "output_dir=unused", override]))


def test_other_bytes_are_no_message():
    with pytest.raises(ValueError, match="no message"):
        Message.from_bytes(b"\x80\x04pickle")
