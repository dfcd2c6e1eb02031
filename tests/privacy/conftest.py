import random

import pytest


@pytest.fixture
def fix_noise(monkeypatch):
    """Each call starts the same stream again."""

    def fix():
        monkeypatch.setattr("fedcm_lightning.gate.noise.secrets.token_bytes", random.Random(0).randbytes)

    fix()
    return fix
