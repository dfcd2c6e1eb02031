import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # the test files already run side by side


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


def _seeded_noise():
    """Privacy noise is secret, so a test of its size or its answers would otherwise fail now and then by chance."""
    with pytest.MonkeyPatch.context() as patch:
        source = SimpleNamespace(token_bytes=random.Random(0).randbytes)
        patch.setattr("fedcm_lightning.privacy.noise.secrets", source)
        yield


noise_of_a_module = pytest.fixture(_seeded_noise, scope="module", autouse=True, name="noise_of_a_module")
noise_of_a_test = pytest.fixture(_seeded_noise, autouse=True, name="noise_of_a_test")
