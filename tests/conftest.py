import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # the test files already run side by side


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """A site that a test starts keeps its state apart from the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def quick():
    """Overrides for tests that need a trained run but not an accurate one."""
    steps = ["federation.tuning_rounds=2", "federation.rounds=4", "latents.steps=20", "critics.steps=10"]
    return [*steps, "intervals.replicas=2", "trainer.progress_bar=false"]


@pytest.fixture(scope="session")
def summaries():
    """From tables by site to what the gate lets out of their summaries."""
    from fedcm_lightning.config.composing import compose_config
    from fedcm_lightning.config.settings import Settings
    from fedcm_lightning.federation.batched import Batched
    from fedcm_lightning.federation.sites import Sites
    from fedcm_lightning.federation.withheld import summarised

    config = compose_config(["dataset=csv"])

    def released(tables, types=None):
        settings = Settings.of(config | {"dataset": config["dataset"] | {"types": types}})
        return summarised(Batched(Sites(tables, settings)))

    return released


def _seeded_noise():
    """Privacy noise is secret, so a test of its size or its answers would otherwise fail now and then by chance."""
    with pytest.MonkeyPatch.context() as patch:
        source = SimpleNamespace(token_bytes=random.Random(0).randbytes)
        patch.setattr("fedcm_lightning.gate.noise.secrets", source)
        yield


noise_of_a_module = pytest.fixture(_seeded_noise, scope="module", autouse=True, name="noise_of_a_module")
noise_of_a_test = pytest.fixture(_seeded_noise, autouse=True, name="noise_of_a_test")
