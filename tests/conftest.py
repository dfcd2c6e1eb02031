import os
from pathlib import Path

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
